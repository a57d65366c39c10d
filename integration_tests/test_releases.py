"""What differs between Keras releases. Each test also runs the older way on the newest release."""

import contextlib

import keras
import numpy as np
import pytest
import scipy.sparse
from dist_common.inspection import bytecode
from dist_common.keras_api import shuffle

from .harness import ON_TENSORFLOW, compiled, fit
from .reruns import assert_preempted, terminate

pytestmark = pytest.mark.one_topology
ROWS = np.eye(22, dtype="float32")
INPUTS = {
    "dense": lambda: ROWS,
    "sparse": lambda: scipy.sparse.csr_matrix(ROWS),
}


@pytest.fixture
def older_shuffle(monkeypatch):
    @contextlib.contextmanager
    def entered(is_older):
        with monkeypatch.context() as patch:
            if is_older:
                patch.setattr(shuffle, "since", lambda *_: False)
            yield

    return entered


def row_counter():
    """Each weight counts how often its row was trained on."""
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    loss = keras.losses.MeanAbsoluteError(reduction="sum")
    return compiled(keras.Sequential([layer]), keras.optimizers.SGD(1.0), loss)


@pytest.mark.parametrize(
    ("kind", "older"),
    [("dense", (True, False)), ("dense", (False, True)), ("sparse", (True, True))],
)
def test_an_unseeded_resume_trains_on_each_row_once(kind, older, older_shuffle, run, caplog):
    def script(*extra):
        data = INPUTS[kind](), np.full(22, 99, "float32")
        return fit(row_counter(), *data, batch_size=4, epochs=3, shuffle=True, callbacks=extra)

    def unseeded(script):
        return run(script, seed=None)

    with older_shuffle(older[0]):
        assert_preempted(unseeded, lambda: script(terminate("on_train_batch_end", 8)))
    with older_shuffle(older[1]):
        (counts,) = unseeded(script)["weights"]
    assert "in epoch 2" in caplog.text
    assert counts.ravel().tolist() == [3] * 22


def test_an_unseeded_older_shuffle_differs_from_epoch_to_epoch(older_shuffle, run):
    def script():
        model, first = row_counter(), []

        def note(batch, logs):
            if batch == 0:
                counts = callback.model.get_weights()[0].ravel()
                first.append(tuple(np.flatnonzero(counts > len(first))))

        callback = keras.callbacks.LambdaCallback(on_train_batch_end=note)
        data = ROWS, np.full(22, 99, "float32")
        fit(model, *data, batch_size=11, epochs=3, shuffle=True, callbacks=[callback])
        return first

    if ON_TENSORFLOW:
        import tensorflow as tf

        tf.random.set_seed(None)  # An earlier test's outlasts `clear_session`.
    with older_shuffle(True):
        assert len(set(run(script, seed=None))) == 3


def test_a_functions_stored_words_do_not_depend_on_the_python():
    class Derived(dict):
        def call(self, x):
            class Inner:
                pass

            return super().helper(x[:, 3:7] * x[0])

    found = bytecode.read(Derived.call.__code__)
    assert found.words[-4:] == ("3", "7", "0", "*")
    assert found.numbers == (3, 7)
    assert "helper" in found.attributes
