"""Times whole scripts in fresh processes: stock Keras, and the product's first and second run."""

import argparse
import contextlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

# Epochs that keep stock Keras training for a few seconds.
EPOCHS = {"tabular": 6, "mlp": 6, "lstm": 4, "transformer": 4, "convnet": 3}


def script(name, scale, product):
    import dist_facade as dist
    import keras

    from .models import CPU_MODELS

    workload, ends = CPU_MODELS[name], []
    x, y = workload.data(scale)
    started = time.perf_counter()
    with dist.scope() if product else contextlib.nullcontext():
        model = workload.compiled()
        # A batch hook would change how the steps run, so the first is timed by whole epochs.
        note = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: ends.append(time.perf_counter() - started)
        )
        epochs = max(2, EPOCHS[name] // scale)
        model.fit(x, y, batch_size=workload.batch_size, epochs=epochs, verbose=0, callbacks=[note])
    first_step = ends[0] - (ends[-1] - ends[-2])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"first step": first_step, "peak MB": peak}))


def run(name, scale, product, cache):
    code = f"from {__spec__.name} import script; script({name!r}, {scale}, {product})"
    started = time.perf_counter()
    environment = os.environ | {"KERAS_DIST_CACHE_DIR": cache}
    finished = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, check=True
    )
    return {"whole": time.perf_counter() - started} | json.loads(finished.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=EPOCHS, default=list(EPOCHS))
    parser.add_argument("--scale", type=int, default=1, help="times the usual number of rows")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.models:
        results = {"stock": [], "first run": [], "second run": []}
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as cache:
                for who, found in results.items():
                    found.append(run(name, options.scale, who != "stock", cache))
        for who, found in results.items():
            cells = [f"{key} {statistics.median(f[key] for f in found):.2f}" for key in found[0]]
            print(f"{name:12} {who:11}", " | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
