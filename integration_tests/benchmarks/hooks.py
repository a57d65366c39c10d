"""`fit` with the callbacks of real scripts, against stock Keras with the same ones.

python -m integration_tests.benchmarks.hooks
"""

import statistics
import time

import dist_facade as dist
import keras

from .models import SUITES

ROUNDS, EPOCHS = 5, 2


def hooks():
    seen = []
    return {
        "none": [],
        "TerminateOnNaN": [keras.callbacks.TerminateOnNaN()],
        "does nothing": [
            keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
        ],
        "reads the logs": [
            keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(logs))
        ],
    }


def main():
    work = next(suite["tabular"] for suite in SUITES.values() if "tabular" in suite)
    x, y = work.data()
    for name, callbacks in hooks().items():
        models = {"stock": work.compiled()}
        with dist.scope():
            models["ours"] = work.compiled()
        times = {contender: [] for contender in models}
        for _ in range(ROUNDS + 2):  # The first two compile and tune.
            for contender, model in models.items():
                started = time.perf_counter()
                options = {"epochs": EPOCHS, "verbose": 0, "callbacks": callbacks}
                steps = model.fit(x, y, work.batch_size, **options).params["steps"] * EPOCHS
                times[contender].append(1000 * (time.perf_counter() - started) / steps)
        stock, ours = (statistics.median(times[contender][2:]) for contender in models)
        print(
            f"{name:16}stock {stock:.3f} ms | ours {ours:.3f} ms | {stock / ours:.1f}x", flush=True
        )


if __name__ == "__main__":
    main()
