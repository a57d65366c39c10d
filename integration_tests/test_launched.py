"""The parity suite as a plain script under the launcher, with the boldest tuning forced."""

import pickle

import pytest

from .cases import CASES
from .harness import ON_TENSORFLOW, assert_close, run_python
from .own_code import OWN_CODE
from .programs import PROGRAMS
from .test_jobs import JOBS, LAUNCH

pytestmark = [pytest.mark.fresh_process, pytest.mark.timeout(0)]
TOPOLOGIES = {"4 devices": (["--devices", 4], 1), "2 processes": (["-n", 2], 2)}
SHORT = ["metrics_made_first", "two_towers", "0"]
SHORT += ["state_held_outside_the_model", "quantized"] * ON_TENSORFLOW


@pytest.fixture(scope="module")
def results_of(request, tmp_path_factory):
    names = request.config.getoption("programs").split(",")
    if names == ["all"]:
        names = [*CASES, *OWN_CODE, *PROGRAMS, *range(request.config.getoption("examples"))]

    def run(*launcher):
        folder = tmp_path_factory.mktemp("results")
        script = JOBS / "parity.py", folder, *(SHORT if names == [""] else names)
        run_python(*launcher, *script, timeout=300 + 60 * len(names))
        return [pickle.loads(file.read_bytes()) for file in sorted(folder.iterdir())]

    return run


def test_same_numbers_under_the_launcher(results_of):
    (expected,), faults = results_of(), []
    for topology, (options, processes) in TOPOLOGIES.items():
        ranks = results_of(*LAUNCH, "--device", "cpu", *options)
        assert len(ranks) == processes
        assert any(searches for _, searches in ranks[0].values())
        for name, (numbers, searches) in (item for found in ranks for item in found.items()):
            try:
                assert_close(numbers, expected[name][0])
                assert "after a refusal" not in searches, "a right recipe was refused"
            except AssertionError as fault:
                faults.append(f"{name} on {topology}: {fault}")
    assert not faults, "\n".join(faults)


@pytest.mark.backend("tensorflow")
def test_a_scripts_own_mirrored_strategy_spans_the_job(tmp_path):
    (tmp_path / "job.py").write_text(
        "import keras, numpy as np, tensorflow as tf\n"
        "strategy = tf.distribute.MirroredStrategy()\n"
        "with strategy.scope():\n"
        "    model = keras.Sequential([keras.layers.Dense(1, kernel_initializer='zeros')])\n"
        "    model.compile(keras.optimizers.SGD(0.25), 'mse')\n"
        "    model.fit(np.zeros((5, 1)), np.arange(5), verbose=0)\n"
        "print(strategy.num_replicas_in_sync, round(float(model.get_weights()[1][0]), 5))\n"
    )
    assert run_python(*LAUNCH, "-n", 2, "job.py", cwd=tmp_path).stdout.split() == ["2", "1.0"]
