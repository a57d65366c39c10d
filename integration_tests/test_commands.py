"""`keras-dist doctor` and `keras-dist check`, on a real backend."""

import json
import re
import shutil

import keras
import pytest

from .harness import ON_TENSORFLOW, run_python
from .test_jobs import JOBS, LAUNCH

pytestmark = pytest.mark.fresh_process
COMMAND = ["-m", "dist_facade"]
on_tensorflow = pytest.mark.backend("tensorflow")


def test_a_deep_check_runs_on_every_rank():
    doctor = ["doctor", "--deep", "--json", "--device", " CPU ", "--devices", 2]
    found = json.loads(run_python(*LAUNCH, "-n", 2, *COMMAND, *doctor).stdout)
    assert found["backend"] == keras.backend.backend()
    assert [rank["rank"] for rank in found["ranks"]] == [0, 1]
    assert all(rank["all_reduce_is_right"] for rank in found["ranks"])
    assert all(rank["devices"] == ["CPU", "CPU"] for rank in found["ranks"])
    for rank in found["ranks"]:
        assert rank["all_reduce_bytes_per_second"] > 0
        assert list(rank["parity_errors"]) == ["convnet", "LSTM", "transformer"]
        assert max(rank["parity_errors"].values()) < 1e-4


@pytest.mark.exhaustive
@pytest.mark.backend("jax")
def test_a_deep_check_names_a_kernel_that_computes_something_else(tmp_path):
    (tmp_path / "faulty.py").write_text(
        "import functools, keras, dist_facade._cli\n"
        "stock = keras.layers.MultiHeadAttention.call\n"
        "keras.layers.MultiHeadAttention.call = functools.wraps(stock)(\n"
        "    lambda *args, **kwargs: stock(*args, **kwargs | dict(use_causal_mask=True)))\n"
        "dist_facade._cli.main()"
    )
    done = run_python(tmp_path / "faulty.py", "doctor", "--deep", "--json", check=False)
    (problem,) = json.loads(done.stdout)["problems"]
    assert done.returncode == 1
    assert problem.startswith("A small transformer trains otherwise")


@pytest.mark.backend("jax")
def test_check_tells_how_a_large_batch_fits_without_allocating_it(tmp_path):
    (tmp_path / "train.py").write_text(
        "import keras, numpy as np\n"
        "dense = [keras.layers.Dense(512, 'tanh') for _ in range(3)]\n"
        "body = [keras.layers.RepeatVector(4096), *dense]\n"
        "model = keras.Sequential([*body, keras.layers.GlobalAveragePooling1D()])\n"
        "model.compile('adam', 'mse')\n"
        "model.fit(np.ones((1 << 15, 4)), np.ones((1 << 15, 512)), batch_size=1 << 15)"
    )
    options = "--devices", 8, "--memory-limit", "16 gb"
    output = run_python(*COMMAND, "check", *options, tmp_path / "train.py").stdout
    way = r"A batch of 32768 rows is computed in pieces of \d+ rows\. Each device needs"
    assert re.search(rf"It fits\. {way} [\d.]+ GB of its 16\.0 GB", output)


@pytest.fixture
def check(tmp_path):
    """Checks the script in a folder of precious files, and returns the exit code and the output."""
    (tmp_path / "out").mkdir()
    for name in ("out/best.keras", "model.weights.h5", "parts_00000.weights.h5"):
        (tmp_path / name).write_text("precious")
    shutil.copy(JOBS / "checked.py", tmp_path)

    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def run_check(*arguments):
        before = files()
        finished = run_python(*COMMAND, "check", *arguments, cwd=tmp_path, check=False)
        assert files() == before
        return finished.returncode, finished.stdout + finished.stderr

    return run_check


def test_random_layers_are_no_fault(check):
    code, output = check("-n", 2, *["--shard"] * (not ON_TENSORFLOW), "checked.py", "none")
    assert "Same numbers. Every layer" in output
    assert "held still to compare: drop, noise" in output
    assert "Rows in each step: 32, 32, 7" in output
    weights = re.search(r"weights +(\d+) bytes +(\d+) bytes", output).groups()
    assert weights == ("840", "840" if ON_TENSORFLOW else "420")
    assert code == 0


@pytest.mark.parametrize(
    ("oddity", "verdict", "expected_code"),
    [
        ("contrastive", "Same numbers", 0),
        pytest.param("centring", "Same numbers", 0, marks=on_tensorflow),
        ("counts devices", "The layer odd (Lambda) is the first", 1),
        pytest.param("native noise", "The layer odd (Lambda) is random", 0, marks=on_tensorflow),
    ],
)
def test_code_that_may_differ_between_replicas(oddity, verdict, expected_code, check):
    code, output = check("--devices", 2, "--steps", 1, "checked.py", oddity)
    assert verdict in output
    assert code == expected_code


@pytest.mark.parametrize(
    ("script", "message"),
    [("1 / 0", "ZeroDivisionError"), ("", "ended without calling fit")],
)
def test_a_script_that_does_not_train(script, message, check, tmp_path):
    (tmp_path / "short.py").write_text(script)
    code, output = check("short.py")
    assert message in output
    assert code == 1
