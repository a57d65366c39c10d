"""Times the product and stock Keras side by side, in turns, and prints the medians."""

import argparse
import statistics
import time

import dist_facade as dist
import keras

from .models import WORKLOADS

WARM_UP_EPOCHS = 30


class StopEarly(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.stop_training = True


def measure(workload, rounds):
    """Milliseconds per step of each contender, once compiled and tuned as for a long job."""
    x, y = workload.data()
    models = {"stock": workload.compiled()}
    with dist.scope():
        models["product"] = workload.compiled()
    options = {"batch_size": workload.batch_size, "verbose": 0}
    for model in models.values():
        model.fit(x, y, epochs=WARM_UP_EPOCHS, callbacks=[StopEarly()], **options)
    timings = {name: [] for name in models}
    for _ in range(rounds):
        for name, model in models.items():
            started = time.perf_counter()
            model.fit(x, y, epochs=2, **options)
            timings[name].append(1000 * (time.perf_counter() - started) / (2 * workload.steps))
    return timings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(f"{dist.runtime()}; fit, ms per step")
    for name in options.models:
        timings = measure(WORKLOADS[name], options.rounds)
        stock, product = (statistics.median(timings[who]) for who in ("stock", "product"))
        print(f"{name:12} stock {stock:8.3f}  product {product:8.3f}  {stock / product:5.2f}x")


if __name__ == "__main__":
    main()
