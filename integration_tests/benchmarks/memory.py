"""How much larger a batch fits in the memory that stock Keras takes, and at what cost in time.

python -m integration_tests.benchmarks.memory --models transformer resnet
"""

import argparse
import json
import resource
import subprocess
import sys
import time

#: Stock Keras's batch size, and how many times larger ours is.
BATCHES = {"transformer": (32, 16), "convnet": (32, 16), "resnet": (48, 3)}
STEPS = 3


def transformer(keras, layers):
    x = inputs = keras.Input((256, 32))
    for _ in range(3):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 8)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(32)(layers.Dense(128, "gelu")(x)))
    return inputs, layers.GlobalAveragePooling1D()(layers.Dropout(0.1)(x))


def convnet(keras, layers):
    x = inputs = keras.Input((128, 128, 1))
    for _ in range(8):
        x = layers.Conv2D(16, 3, padding="same", activation="relu")(x)
    return inputs, layers.GlobalAveragePooling2D()(x)


def resnet(keras, layers):
    def unit(x):
        return layers.BatchNormalization()(layers.Conv2D(16, 3, padding="same")(x))

    inputs = keras.Input((48, 48, 3))
    x = layers.ReLU()(unit(inputs))
    for _ in range(16):
        x = layers.ReLU()(x + unit(layers.ReLU()(unit(x))))
    return inputs, layers.GlobalAveragePooling2D()(x)


def train(name, rows, limit):
    """In a fresh process. A limit of "stock" leaves the model unbound, and "none" sets none."""
    import dist_facade as dist
    import keras
    import numpy as np

    def build():
        inputs, features = globals()[name](keras, keras.layers)
        model = keras.Model(inputs, keras.layers.Dense(10, "softmax")(features))
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    if limit == "stock":
        model = build()
    else:
        with dist.scope(memory_limit=None if limit == "none" else limit):
            model = build()
    x = np.random.default_rng(0).standard_normal((rows, *model.input_shape[1:]), "float32")
    before, ends = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    epochs = STEPS if rows <= BATCHES[name][0] else STEPS - 1
    model.fit(x, np.arange(rows) % 10, batch_size=rows, epochs=epochs, verbose=0, callbacks=[clock])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    way = dist.runtime().report.choices["fit"] if limit != "stock" else ""
    found = {"peak": peak * 1024, "before": before * 1024, "way": way}
    print(json.dumps(found | {"seconds": min(np.diff(ends)) / rows}))


def measure(*arguments):
    command = [sys.executable, "-m", __spec__.name, "--train", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=BATCHES, default=list(BATCHES))
    parser.add_argument("--share", type=float, default=0.6, help="of stock's growth, as the limit")
    parser.add_argument("--train", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train(options.train[0], int(options.train[1]), options.train[2])
        return
    for name in options.models:
        rows, factor = BATCHES[name]
        stock, fitting = (measure(name, rows, limit) for limit in ("stock", "none"))
        # Compiling takes memory too, which the limit does not cover.
        limit = round(options.share * (stock["peak"] - stock["before"]))
        large = measure(name, factor * rows, limit)
        runs = {f"stock, {rows} rows": stock, f"ours, {rows} rows": fitting}
        print(f"{name}, with memory_limit={limit / 1e6:.0f}MB for the large batch")
        for label, run in (runs | {f"ours, {factor * rows} rows": large}).items():
            cells = f"{run['peak'] / 1e6:6.0f} MB {1000 * run['seconds']:7.2f} ms a row"
            print(f"  {label:16}{cells}  {run['way']}", flush=True)


if __name__ == "__main__":
    main()
