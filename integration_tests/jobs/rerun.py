"""Runs every parity program on a folder of its own, and prints what goes wrong.

Arguments: a folder and a number of devices. On a used folder, nothing may be trained again.
"""

import logging
import pickle
import sys
from pathlib import Path

import dist_facade as dist

root, devices = Path(sys.argv[1]), int(sys.argv[2])
with dist.scope("cpu", num_devices=devices):
    from integration_tests.cases import CASES
    from integration_tests.harness import assert_close, seeded
    from integration_tests.own_code import OWN_CODE
    from integration_tests.programs import PROGRAMS

logging.getLogger("keras_dist").setLevel("WARNING")
for name, program in (CASES | OWN_CODE | PROGRAMS).items():
    if sys.argv[3:] and name not in sys.argv[3:]:
        continue
    expected, before = root / f"{name}.pickle", set(root.glob(f"{name}/*.ckpt"))
    if not expected.exists():
        with dist.scope("cpu", num_devices=devices):
            expected.write_bytes(pickle.dumps(seeded(program)))
    try:
        with dist.scope("cpu", num_devices=devices, checkpoint_dir=root / name):
            results = [seeded(program), pickle.loads(expected.read_bytes())]
        if before and isinstance(results[0], dict):  # A finished fit calls no hook of an epoch.
            results = [result | {"callbacks": None} for result in results]
        assert_close(*results)
        assert not before or before == set(root.glob(f"{name}/*.ckpt")), "it was trained again"
    except Exception as error:
        print("FAILED", name, repr(error)[:400], flush=True)
