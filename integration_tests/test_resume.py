"""Promise 3: a run that was stopped continues to the same weights, bit for bit."""

import itertools
import os
import random
import shutil
import signal
import threading
from pathlib import Path

import dist_facade as dist
import keras
import numpy as np
import pytest
from dist_common import keras_api
from dist_common.checkpoints.storage import Store
from dist_common.ranks import ProcessGroup
from keras import callbacks, layers, optimizers

from .cases import Subclassed
from .harness import ON_TENSORFLOW, assert_close, compiled, fit, network, seeded, table
from .reruns import assert_preempted, terminate
from .test_inputs import BATCHES, Batches

if ON_TENSORFLOW:
    import tensorflow as tf

X, Y = table()
SAMPLES = Path(__file__).parent / "samples"


def noisy_model():
    model = network(layers.Dropout(0.3), layers.BatchNormalization())
    return compiled(model, optimizers.Adam(0.05, use_ema=True), metrics=["accuracy"])


INPUTS = {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 10, "shuffle": True},
    "py_dataset": lambda: {"x": Batches(), "shuffle": True},
    "generator": lambda: {"x": (b for b in itertools.cycle(BATCHES)), "steps_per_epoch": 7},
}
if ON_TENSORFLOW:
    INPUTS["tf_data"] = lambda: {
        "x": tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(99, seed=1).batch(10)
    }


@pytest.mark.parametrize(
    "kind", ["arrays", *(pytest.param(k, marks=pytest.mark.one_topology) for k in list(INPUTS)[1:])]
)
def test_stops_in_steps_and_validation_change_nothing(kind, run, tmp_path, force):
    force("fused")

    def script(*extra):
        model = noisy_model()
        options = {"shuffle": False, "epochs": 5, "verbose": 0, "validation_data": (X, Y)}
        history = model.fit(**options | INPUTS[kind](), callbacks=extra).history
        return model.get_weights(), history

    weights, history = run(script, tmp_path / "uninterrupted")
    for stop in [("on_epoch_begin", 3), ("on_test_begin", 1)]:
        assert_preempted(run, lambda stop=stop: script(terminate(*stop)))
    resumed = run(script)
    assert_close(resumed[0], weights, tolerance=0)
    assert_close(resumed[1], history, tolerance=1e-6)


@pytest.mark.one_topology
@pytest.mark.parametrize(("owner", "method"), [(ProcessGroup, "gather"), (Store, "_write")])
def test_no_sigterm_is_lost_around_a_save(owner, method, run, monkeypatch):
    stock, pending = getattr(owner, method), [signal.SIGTERM]

    def signalled(self, *arguments):
        if pending and (method == "_write" or "a checkpoint" in arguments):
            signal.raise_signal(pending.pop())
        return stock(self, *arguments)

    monkeypatch.setattr(owner, method, signalled)
    assert_preempted(run, lambda: fit(compiled(), validation_data=(X, Y)))


class Tally(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_batch_end(self, batch, logs=None):
        self.seen.append((batch, np.float32(logs["loss"])))

    def get_state(self):
        return {"seen": self.seen}

    def set_state(self, state):
        self.seen = state["seen"]


@pytest.mark.one_topology
def test_callbacks_remember(run, tmp_path):
    def script(name, *extra):
        tally = Tally()
        steering = [
            callbacks.LearningRateScheduler(lambda epoch, rate: rate * 1.5),
            callbacks.ReduceLROnPlateau(patience=2, factor=0.5),
            callbacks.EarlyStopping(patience=4, restore_best_weights=True),
            callbacks.CSVLogger(tmp_path / name),
        ]
        model = compiled(Subclassed(), optimizers.SGD(0.5))
        result = fit(
            model, epochs=30, validation_data=(X, 1 - Y), callbacks=[tally, *steering, *extra]
        )
        rows = [line.split(",")[0] for line in (tmp_path / name).read_text().splitlines()]
        return result, [batch for batch, _ in tally.seen], rows

    expected = run(lambda: script("a.csv"), tmp_path / "uninterrupted")
    assert 4 < len(expected[0]["history"]["loss"]) < 30
    assert_preempted(run, lambda: script("b.csv", terminate("on_train_batch_end", 14)))
    for _ in ("resumed", "finished"):
        assert_close(run(lambda: script("b.csv")), expected, tolerance=1e-6)


def test_several_fits_and_a_finished_run(run, tmp_path, caplog):
    def script(*extra, epochs=3):
        model = noisy_model()
        first = fit(model, shuffle=True)["weights"]
        model.layers[0].trainable = False
        return first, fit(compiled(model), epochs=epochs, shuffle=True, callbacks=extra)["weights"]

    expected = run(lambda: script(epochs=4), tmp_path / "uninterrupted")
    assert_preempted(run, lambda: script(terminate("on_epoch_begin", 2)))
    finished = run(script)
    caplog.clear()
    assert_close(run(lambda: script(terminate("on_epoch_begin", 1))), finished, tolerance=0)
    assert caplog.text.count("is not trained again") == 2
    assert_close(run(lambda: script(epochs=4)), expected, tolerance=0)


@pytest.mark.one_topology
def test_a_crash_loses_only_the_steps_since_the_last_save(run, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("dist_common.checkpoints.run._SPACING", 0)

    def crash(epoch, logs):
        if epoch == 2:
            raise MemoryError

    def script(*extra):
        return fit(noisy_model(), epochs=4, shuffle=True, callbacks=extra)["weights"]

    with pytest.raises(MemoryError):
        run(lambda: script(callbacks.LambdaCallback(on_epoch_end=crash)), checkpoint_every=0)
    assert_close(run(script), run(script, tmp_path / "uninterrupted"), tolerance=0)
    assert "Resuming from" in caplog.text


@pytest.mark.backend("tensorflow")
def test_a_strategys_scope_leaves_a_model_its_checkpoint_folder(tmp_path):
    # TensorFlow's collectives collide with those of another test's strategy of another size.
    reduction = tf.distribute.ReductionToOneDevice()
    with tf.distribute.MirroredStrategy(cross_device_ops=reduction).scope():
        with dist.scope(checkpoint_dir=tmp_path):
            model = compiled()
        fit(model)
    assert list(tmp_path.glob("*.ckpt"))


@pytest.mark.several_devices
def test_resuming_on_another_topology(run):
    def script(*extra):
        return fit(
            compiled(network(layers.BatchNormalization()), "adam"), epochs=4, callbacks=extra
        )

    assert_preempted(run, lambda: script(terminate("on_epoch_begin", 2)), shard=not ON_TENSORFLOW)
    assert_preempted(run, lambda: script(terminate("on_epoch_begin", 2)), num_devices=1)
    assert_close(run(script, num_devices=2), seeded(script))


@pytest.mark.several_devices
@pytest.mark.backend("jax")
@pytest.mark.parametrize("damage", ["a flipped byte", "a missing file"])
def test_damaged_shards_fall_back_to_the_checkpoint_before(damage, run, tmp_path, caplog):
    def script(*extra):
        return fit(compiled(network(layers.Dense(960)), "adam"), epochs=6, callbacks=extra)

    for _ in range(4):
        assert_preempted(run, lambda: script(terminate("on_epoch_begin", 2)), shard=True)
    folders = sorted((tmp_path / "run").glob("*.shards"))
    assert len(folders) == 3
    largest = folders[-1]
    content = bytearray(largest.read_bytes())
    content[len(content) // 3] ^= 1
    largest.unlink() if damage == "a missing file" else largest.write_bytes(content)
    expected = run(script, tmp_path / "uninterrupted", shard=True)
    assert_close(run(script, shard=True)["weights"], expected["weights"], tolerance=0)
    assert f"{Path(largest.stem).stem}.ckpt is damaged" in caplog.text


def sample_model():
    model = keras.Sequential([keras.Input((6,)), layers.Dense(1, kernel_initializer="ones")])
    return compiled(model, optimizers.SGD(0.05, momentum=0.5), "mse")


def sample_script(*extra):
    """What made the stored samples, which were stopped in the second epoch. Never change it."""
    model = sample_model()
    return fit(model, epochs=3, callbacks=[callbacks.EarlyStopping("loss", patience=5), *extra])


class Counted(keras.utils.PyDataset):
    """It notes each batch where no comparison of its state looks."""

    def __init__(self, has_cursor):
        super().__init__()
        self.has_cursor, self.cursor, self.order = has_cursor, 0, np.arange(len(X))

    def __len__(self):
        return 50

    def __getitem__(self, index):
        print("made", end=" ")
        self.cursor = (self.cursor + self.has_cursor) % 50
        rows = self.order[2 * ((index + self.cursor) % 50) :][:2]
        return X[rows], Y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


@pytest.mark.one_topology
@pytest.mark.skipif(not keras_api.since(3, 16), reason="older releases draw the order")
@pytest.mark.parametrize(("has_cursor", "steps"), [(False, None), (False, 25), (True, None)])
def test_a_resume_makes_no_batch_that_it_can_skip(has_cursor, steps, run, tmp_path, capsys):
    def script(*extra):
        options = {"epochs": 100 // (steps or 50), "steps_per_epoch": steps, "shuffle": True}
        return fit(compiled(), Counted(has_cursor), batch_size=None, callbacks=extra, **options)

    expected = run(script, tmp_path / "unbroken", tune=False)
    assert_preempted(run, lambda: script(terminate("on_train_batch_end", 95)), tune=False)
    capsys.readouterr()
    assert_close(run(script, tune=False), expected, tolerance=0)
    assert (capsys.readouterr().out.count("made") < 20) != has_cursor


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_format_still_resumes(version, run, tmp_path, caplog):
    shutil.copytree(SAMPLES / f"format-{version}" / keras.backend.backend(), tmp_path / "run")
    assert_close(run(sample_script), seeded(sample_script))
    assert "in epoch 2" in caplog.text


@pytest.mark.one_topology
def test_ctrl_c_always_leaves_the_model_usable(scope, request):
    # A job that a shell put in the background starts with Ctrl-C ignored.
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, outer))
    with scope(tune=False):
        model = compiled(optimizer="adam")
        fit(model)
    for delay in random.Random(0).choices(range(1, 40), k=20):
        timer = threading.Timer(delay / 1000, os.kill, (os.getpid(), signal.SIGINT))
        arm = callbacks.LambdaCallback(on_train_begin=lambda _, timer=timer: timer.start())
        with pytest.raises(KeyboardInterrupt):
            fit(model, epochs=10**4, callbacks=[arm])
        assert np.isfinite(fit(model, epochs=1)["weights"][0]).all()


@pytest.mark.one_topology
def test_ctrl_c_that_keras_swallows_still_ends_the_fit(scope, request):
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, outer))

    class Interrupted:
        def __float__(self):  # Keras converts logs under a bare `except`.
            signal.raise_signal(signal.SIGINT)

    def convert(epoch, logs):
        keras_api.pythonify_logs({"late": Interrupted()})

    with scope(tune=False):
        model = compiled()
        with pytest.raises(KeyboardInterrupt):
            fit(model, epochs=3, callbacks=[callbacks.LambdaCallback(on_epoch_end=convert)])
    assert model.history.epoch == [0]
