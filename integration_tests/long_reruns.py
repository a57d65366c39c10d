"""Whole scripts, run again in new processes. `nox -s reruns` runs this."""

import random

import pytest

from .harness import run_python
from .test_jobs import JOBS, LAUNCH


@pytest.mark.timeout(0)
@pytest.mark.parametrize("kind", ["keras_tuner", "optuna", "folds"])
def test_a_search_that_is_killed_ends_as_an_unbroken_one(kind, tmp_path):
    def search(folder, *options, **environment):
        (tmp_path / folder).mkdir(exist_ok=True)
        command = *LAUNCH, "--device", "cpu", *options, JOBS / "searches.py", kind
        finished = run_python(*command, cwd=tmp_path / folder, env=environment, check=False)
        outcome = [line for line in finished.stdout.splitlines() if line.startswith("outcome ")]
        return outcome, finished.stderr

    expected, log = search("unbroken")
    assert expected, log
    assert kind != "optuna" or "PRUNED" in expected[0]
    draw, logs = random.Random(kind), []
    saving = "--checkpoint-dir", "run", "--checkpoint-every", 0
    for fault in ("SIGKILL", "SIGTERM", "SIGKILL", "SIGUSR1"):
        steps = str(draw.randrange(8, 38))
        outcome, log = search("broken", *saving, FAULT=fault, STEPS_UNTIL_FAULT=steps)
        assert not outcome
        logs.append(log)
    outcome, log = search("broken", *saving)
    assert outcome == expected, log
    assert "Resuming from" in "".join([*logs, log])


@pytest.mark.timeout(0)
def test_every_parity_program_is_unchanged_by_a_folder_and_known_on_other_devices(tmp_path):
    for devices in (1, 2):
        finished = run_python("-m", "integration_tests.jobs.rerun", tmp_path, devices, timeout=None)
        assert "FAILED" not in finished.stdout
