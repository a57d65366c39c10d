"""Two ranks on two cores against one rank on one core, beside stock Keras and PyTorch DDP.

python -m integration_tests.benchmarks.scaling --models mlp convnet --rounds 3
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

JOBS = Path(__file__).parent / "scaling_jobs"
MODELS = ["mlp", "convnet", "transformer", "input_bound"]


def milliseconds(script, model, ranks, *arguments):
    """Per step, from fresh processes. The launcher gives each rank its own core."""
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:ranks]))
    launcher = [sys.executable, "-m", "dist_facade", "launch", "-n", str(ranks)]
    command = ["taskset", "-c", cores, *launcher, JOBS / script, model, *arguments]
    if arguments == ("stock",):
        command[3 : 3 + len(launcher)] = [sys.executable]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"KERAS_DIST_CACHE_DIR": cache}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("Median ms per step, with the same global batch")
    for model in options.models:
        runs = {
            "stock": ("with_keras.py", model, 1, "stock"),
            "1 rank": ("with_keras.py", model, 1),
            "2 ranks": ("with_keras.py", model, 2),
        }
        if model == "mlp":
            runs |= {f"DDP {n}": ("with_torch.py", model, n) for n in (1, 2)}
        times = defaultdict(list)
        for _ in range(options.rounds):
            for name, run in runs.items():
                times[name] += milliseconds(*run)
        found = {name: statistics.median(values) for name, values in times.items()}
        cells = [f"{name} {value:.1f}" for name, value in found.items()]
        cells.append(f"{found['1 rank'] / found['2 ranks']:.2f}x 1 rank")
        if model == "mlp":
            cells.append(f"DDP's own ratio {found['DDP 1'] / found['DDP 2']:.2f}")
            cells.append(f"{found['DDP 2'] / found['2 ranks']:.2f}x DDP 2")
        print(f"  {model:12}" + " | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
