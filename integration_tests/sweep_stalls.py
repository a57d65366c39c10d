"""Signals during stalled input, for each kind of input and each place. It takes minutes:

pytest integration_tests/sweep_stalls.py
"""

import signal

import pytest

from .harness import ON_TENSORFLOW
from .stalls import SAVED, finish, interrupt

# Ranks, the job's options, and the stalls of one run after the other.
CASES = {
    "generator": (0, "", ["train:11:0", "train:16:0", "test:19:0"]),
    "blocks": (0, "--steps 200", ["train:733:0"]),
    "groups": (0, "--steps-per-execution 4 --watched", ["train:14:0", "train:24:0"]),
    "py_dataset": (0, "--input py_dataset --watched", ["train:19:0", "train-end:3:0"]),
    "threads": (0, "--input threads", ["train:21:0", "test:27:0"]),
    "validation_end": (2, "--input py_dataset", ["test-end:2:1", "test-end:3:0"]),
    "processes": (0, "--input processes", ["train:21:0"]),
    "first_validation": (0, "", ["test:0:0"]),
    "chief": (2, "", ["train:16:0", "test:19:0"]),
    "part": (2, "--per-process --steps-per-execution 4 --watched", ["train:14:1", "test:19:1"]),
    "epoch_end": (2, "--input py_dataset", ["train-end:2:1"]),
}
if ON_TENSORFLOW:
    CASES["tf_data"] = 0, "--input tf_data", ["train:21:0", "test:4:0"]
else:
    CASES["shards"] = 2, "--shard", ["train:13:0"]


@pytest.mark.parametrize("name", CASES)
def test_the_resume_is_exact(name, tmp_path):
    ranks, options, stalls = CASES[name]
    for stall in stalls:
        assert SAVED in interrupt(tmp_path, stall, ranks, options)
    assert "Resuming" in finish(tmp_path, ranks, options)


@pytest.mark.parametrize("ranks", [0, 2])
def test_a_stall_while_catching_up_leaves_the_checkpoint(ranks, tmp_path):
    assert SAVED in interrupt(tmp_path, "train:21:0", ranks)
    for stall in ("train:5:0", "train:18:0"):
        assert "nothing was saved" in interrupt(tmp_path, stall, ranks)
    assert "epoch 3, after step 5" in finish(tmp_path, ranks)


def test_a_stall_before_the_first_step(tmp_path):
    output = interrupt(tmp_path, "train:3:0", options="--steps-per-execution 8")
    assert "nothing was saved" in output


def test_a_stall_in_a_nested_fit(tmp_path):
    output = interrupt(tmp_path, "inner:5:0", options="--nested")
    assert "The outer fit is inside a callback, and could not be saved" in output


def test_a_signal_that_reaches_the_workers_too(tmp_path):
    options = "--input processes"
    assert SAVED in interrupt(tmp_path, "train:21:0", 0, options, signal.SIGUSR1, to_all=True)
    assert "Resuming" in finish(tmp_path, 0, options)


@pytest.mark.parametrize("kind", ["pool", "threads", "processes", *["tf_data"] * ON_TENSORFLOW])
def test_a_reader_that_is_stuck_ahead_does_not_hold_up_the_exit(kind, tmp_path):
    options = f"--input {kind} --linger 9"
    # Keras ends a PyDataset's epoch once before the first.
    stall = "train:19:0" if kind in ("threads", "processes") else "train:10:0"
    assert SAVED in interrupt(tmp_path, stall, options=options, limit=15)
    assert "epoch 2, after step 2" in finish(tmp_path, options=options)
