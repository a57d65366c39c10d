"""Runs a scenario under stock Keras and under the product, and compares all that it returns."""

import os
import subprocess
import sys
import textwrap

import keras
import numpy as np
from keras import layers

TOLERANCE = 1e-5
ON_TENSORFLOW = keras.backend.backend() == "tensorflow"


class Registry(dict):
    def add(self, function):
        self[function.__name__] = function
        return function


def table(rows=103, features=6, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, features)).astype("float32")
    y = (x[:, :1] + rng.normal(size=(rows, 1)) > 0).astype("float32")
    return x, y


def row_weights(rows=103):
    return np.random.default_rng(1).uniform(0.1, 2, rows).astype("float32")


def tokens(rows=103, length=5):
    """Ids padded with zeros, so that each replica has another number of real ones."""
    rng = np.random.default_rng(2)
    ids = rng.integers(1, 12, (rows, length))
    ids[np.arange(length) >= rng.integers(1, length + 1, (rows, 1))] = 0
    return ids.astype("int32"), rng.integers(0, 3, (rows, length)).astype("int32")


def network(*middle, **dense):
    hidden = layers.Dense(8, activation="tanh", **dense)
    return keras.Sequential([keras.Input((6,)), hidden, *middle, layers.Dense(1, "sigmoid")])


def compiled(model=None, optimizer=None, loss="binary_crossentropy", **options):
    model = network() if model is None else model
    model.compile(optimizer or keras.optimizers.SGD(0.1), loss, **options)
    return model


def state(model):
    return {
        "weights": model.get_weights(),
        "optimizer": [v.numpy() for v in model.optimizer.variables],
    }


def fit(model, *data, **options):
    options = {"batch_size": 32, "epochs": 2, "shuffle": False, "verbose": 0} | options
    return {"history": model.fit(*(data or table()), **options).history, **state(model)}


def seeded(scenario):
    keras.utils.set_random_seed(7)
    return scenario()


def assert_same_as_stock(scenario, scope, tolerance=TOLERANCE):
    expected = seeded(scenario)
    with scope():
        actual = seeded(scenario)
    assert_close(actual, expected, tolerance)


def assert_close(actual, expected, tolerance=TOLERANCE, where="result"):
    if isinstance(expected, dict):
        assert sorted(actual) == sorted(expected), where
        for key in expected:
            assert_close(actual[key], expected[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            assert_close(ours, theirs, tolerance, f"{where}[{index}]")
    elif expected is None or isinstance(expected, str):
        assert actual == expected, where
    else:
        np.testing.assert_allclose(
            actual,
            expected,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=False,
            err_msg=where,
            strict=True,
        )


class Trace(keras.callbacks.Callback):
    """Records the named hooks with their arguments; all of them by default."""

    def __init__(self, *names):
        super().__init__()
        self.calls = []
        every = [name for name in dir(self) if name.startswith("on_") and "on_batch" not in name]
        for name in names or every:
            setattr(self, name, self._recorder(name))

    def _recorder(self, name):
        def record(*args, **kwargs):
            values = [*args, *kwargs.values()]
            self.calls.append([name, *(dict(v) if isinstance(v, dict) else v for v in values)])

        return record


def run_python(*arguments, env=None, check=True, timeout=300, **options):
    """A fresh interpreter, for what a process can only do once."""
    finished = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={
            name: value for name, value in (os.environ | (env or {})).items() if value is not None
        },
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert not check or finished.returncode == 0, finished.stdout + finished.stderr
    return finished


def run_code(code, **options):
    return run_python("-c", textwrap.dedent(code), **options)


def devices_of(variable):
    """How many replicas, in all processes, hold a variable or a part of it."""
    if not ON_TENSORFLOW:
        return len(variable.value.sharding.device_set)
    strategy = getattr(variable.value, "distribute_strategy", None)
    return strategy.num_replicas_in_sync if strategy else 1
