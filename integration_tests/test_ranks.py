"""What a script can count on in several processes. Every rank runs each test."""

import csv
import random
import shutil
import tempfile
import time
from pathlib import Path

import dist_facade as dist
import keras
import numpy as np
import pytest
from dist_common.checkpoints import _runs
from dist_common.checkpoints.storage import Store
from dist_common.ranks import transport
from keras import callbacks, layers

from .harness import ON_TENSORFLOW, Trace, assert_close, compiled, fit, network, seeded, table
from .reruns import assert_preempted, terminate, was_resumed

if ON_TENSORFLOW:
    import tensorflow as tf

pytestmark = [pytest.mark.parity, pytest.mark.several_processes]
X, Y = table()


@pytest.fixture
def runtime(scope):
    with scope() as runtime:
        pass
    return runtime


@pytest.fixture
def folder(runtime):
    """The same on every rank."""
    path = Path(runtime.broadcast(tempfile.mkdtemp() if runtime.is_chief else None))
    yield path
    runtime.barrier()
    if runtime.is_chief:
        shutil.rmtree(path)


def assert_equal_on_all_ranks(runtime, value):
    for other in runtime.gather(value):
        assert_close(other, value, tolerance=0)


class RowCounter(keras.metrics.Metric):
    """How often each row was seen, where the target is the row's number."""

    def __init__(self):
        super().__init__(name="distinct")
        self.counts = self.add_variable((len(X),), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        rows = keras.ops.one_hot(keras.ops.cast(keras.ops.reshape(y_true, (-1,)), "int32"), len(X))
        self.counts.assign_add(keras.ops.sum(rows, axis=0))

    def result(self):
        return keras.ops.sum(keras.ops.cast(keras.ops.equal(self.counts, 1), "float32"))


def shuffled_batches(rows):
    rows = random.SystemRandom().sample(list(rows), len(rows))
    for start in range(0, len(rows), 12):
        chosen = np.array(rows[start : start + 12])
        yield X[chosen], chosen.astype("float32")


def unseeded_arrays(rows):
    rows = np.random.default_rng().permutation(rows)
    return X[rows], rows.astype("float32")


READERS = {"arrays": unseeded_arrays, "generator": lambda rows: (shuffled_batches(rows),)}
if ON_TENSORFLOW:
    READERS["tf_data"] = lambda rows: (
        tf.data.Dataset.from_tensor_slices((X[rows], rows.astype("float32")))
        .shuffle(999, seed=random.SystemRandom().randrange(10**6))
        .batch(12),
    )


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("parts", ["global", "uneven", "one empty"])
def test_each_row_is_seen_once_per_epoch(reader, parts, runtime):
    rows = np.arange(len(X))
    if parts != "global":
        ends = [0 if parts == "one empty" else 70, 95][: runtime.world_size - 1]
        rows = np.split(rows, ends)[runtime.rank]
    if parts == "one empty" and reader == "generator":
        pytest.skip("Keras refuses a generator that yields nothing")
    first, *rest = READERS[reader](rows)
    with runtime.scope():
        model = compiled(loss="mse", metrics=[RowCounter()])
        data = first if parts == "global" else dist.per_process(first)
        epochs = 1 if reader == "generator" else 2
        history = fit(model, data, *rest, batch_size=24, epochs=epochs)["history"]
    assert history["distinct"] == [len(X)] * epochs


def test_parts_give_the_numbers_of_their_joined_batches(runtime):
    size = runtime.world_size
    parts = [table(rows, seed=rank) for rank, rows in enumerate([27, 16, 9][:size])]
    steps = [[(x[i : i + 4], y[i : i + 4]) for x, y in parts] for i in range(0, 27, 4)]
    joined = [tuple(map(np.concatenate, zip(*step, strict=True))) for step in steps]
    all_x, all_y = map(np.concatenate, zip(*parts, strict=True))

    def scenario(train, x, y):
        model = compiled(network(layers.BatchNormalization()), metrics=["accuracy"])
        options = {"batch_size": 4 * size, "verbose": 0}
        trained = fit(model, *train, epochs=1, **options)
        batch = model.train_on_batch(x, y)
        return trained, batch, model.evaluate(x, y, **options), model.predict(x, **options)

    expected = seeded(lambda: scenario([(batch for batch in joined)], all_x, all_y))
    x, y = map(dist.per_process, parts[runtime.rank])
    with runtime.scope():
        assert_close(seeded(lambda: scenario([x, y], x, y)), expected)


def test_a_subclass_that_wraps_the_dataset_may_be_given_parts(runtime):
    class Wrapping(keras.Sequential):
        def predict(self, x, **options):
            return super().predict(((2 * rows,) for (rows,) in x), **options)

    with runtime.scope():
        model = Wrapping([layers.Identity()])
    own = ((np.full((2, 1), runtime.rank, "float32"),) for _ in range(2))
    predictions = model.predict(dist.per_process(own), verbose=0)
    assert_close(predictions[:, 0], np.repeat(2 * np.arange(runtime.world_size, dtype="f"), 4))


def test_different_lengths_are_refused_and_the_job_goes_on(runtime):
    with runtime.scope():
        model = compiled()
        with pytest.raises(ValueError, match=r"103 rows on rank 0, but 102 .*per_process"):
            fit(model, *table(103 - runtime.rank))
        assert_equal_on_all_ranks(runtime, fit(model))


def test_only_arrays_that_differ_are_sent_and_only_when_they_change(runtime, monkeypatch):
    def train(rank):
        x, y = table()
        y += rank

        def relabel(epoch, logs):
            y[:] = 1 - y if epoch == 2 else y

        return fit(compiled(), x, y, epochs=4, callbacks=[callbacks.LambdaCallback(relabel)])

    group, sent, broadcast = runtime.topology.group, [], transport.broadcast

    def noting(group, value, call):
        sent.extend(np.shape(array) for array in (value if call == "the chief's arrays" else ()))
        return broadcast(group, value, call)

    expected = seeded(lambda: train(0))
    monkeypatch.setattr(transport, "broadcast", noting)
    monkeypatch.setattr("dist_common.data._differences._clues", lambda group: [None, None])
    with runtime.scope():
        assert_close(seeded(lambda: train(group.rank)), expected)
    assert sent == [(103, 1)] * (1 if ON_TENSORFLOW else 2)  # TensorFlow takes a snapshot.


def test_weights_agree_whatever_each_rank_drew(runtime):
    random.seed(runtime.rank)
    with runtime.scope():
        model = compiled(network(layers.Dropout(0.5)))
        model.layers[0].bias.assign(np.full(8, runtime.rank))
        assert_equal_on_all_ranks(runtime, [fit(model), model.predict(X, verbose=0)])


def test_rank_methods(runtime, folder, capsys):
    assert runtime.gather(runtime.rank) == list(range(runtime.world_size))
    assert runtime.broadcast({"from": runtime.rank}) == {"from": 0}
    with runtime.chief_first():
        if runtime.is_chief:
            time.sleep(0.2)
            (folder / "download").write_text("whole")
        assert (folder / "download").read_text() == "whole"
    runtime.print("once")
    assert capsys.readouterr().out == ("once\n" if runtime.is_chief else "")


@pytest.mark.parametrize("shard", [False] if ON_TENSORFLOW else [False, True])
def test_files_are_written_once_and_whole(shard, scope, runtime, folder):
    writers = [
        callbacks.ModelCheckpoint(folder / "epochs" / "{epoch}.keras"),
        callbacks.ModelCheckpoint(
            folder / "best.weights.h5", "loss", save_best_only=True, save_weights_only=True
        ),
        callbacks.CSVLogger(folder / "log.csv", append=True),
        callbacks.BackupAndRestore(folder / "backup", save_freq=3, double_checkpoint=True),
    ]
    if ON_TENSORFLOW:  # Keras's TensorBoard callback needs TensorFlow on every backend.
        writers.append(callbacks.TensorBoard(folder / "board", write_graph=False))
    with scope(shard=shard):
        model = compiled(network(layers.Dense(24)), "adam")
        trained = fit(model, callbacks=writers)
        with (folder / "log.csv").open() as log:
            assert [row["epoch"] for row in csv.DictReader(log)] == ["0", "1"]
        for _ in range(3):
            model.save(folder / "model.keras")
            loaded = keras.saving.load_model(folder / "model.keras")
        assert_close(loaded.get_weights(), trained["weights"], tolerance=0)
        assert_close([v.numpy() for v in loaded.optimizer.variables], trained["optimizer"], 0)
        loaded.load_weights(folder / "best.weights.h5")
        runtime.barrier()
    files = sorted(path.name.split(".tfevents")[0] for path in folder.rglob("*") if path.is_file())
    expected = ["1.keras", "2.keras", "best.weights.h5", "log.csv", "model.keras"]
    assert files == sorted(expected + ["events.out"] * ON_TENSORFLOW)


def test_the_chief_alone_may_save(runtime, folder):
    with runtime.scope():
        model = seeded(compiled)
    if runtime.is_chief:
        model.save(folder / "model.keras")
    runtime.barrier()
    assert_close(keras.saving.load_model(folder / "model.keras").get_weights(), model.get_weights())


def test_one_rank_may_build_and_load_models_by_itself(runtime, folder):
    with runtime.scope():
        with runtime.chief_first():
            if runtime.is_chief:
                compiled().save(folder / "model.keras")
            model = keras.saving.load_model(folder / "model.keras")
        for trained in (model, compiled()):
            assert_equal_on_all_ranks(runtime, fit(trained)["weights"])


@pytest.mark.parametrize("kind", ["uneven arrays", "stream"])
def test_parts_of_the_input_and_a_layer_of_the_users_resume(kind, run, folder, runtime, caplog):
    x, y = table(64, seed=runtime.topology.group.rank)

    def batches():
        while True:
            rows = np.random.permutation(64)[:8]
            yield x[rows], y[rows]

    def script(*extra):
        np.random.seed(runtime.topology.group.rank)
        model = compiled(network(layers.Lambda(lambda x: x * keras.ops.sigmoid(x))), "adam")
        data = {"x": dist.per_process(x), "y": y, "batch_size": 33}
        if kind == "stream":
            data = {"x": dist.per_process(batches()), "steps_per_epoch": 3, "shuffle": False}
            if runtime.is_chief:  # On one rank only, a callback that may change the model.
                reset = lambda epoch, logs: model.metrics[0].reset_state()  # noqa: E731
                extra = *extra, callbacks.LambdaCallback(on_epoch_end=reset)
        model.fit(**data, epochs=3, verbose=0, callbacks=extra)
        return model.get_weights()

    expected = run(script, None)
    assert_preempted(run, lambda: script(terminate("on_train_batch_end", 5)), folder=folder)
    assert_close(run(script, folder), expected, tolerance=0)
    assert was_resumed(caplog) == runtime.is_chief
    with runtime.scope():
        restored = dist.restore(network(layers.Identity()), folder)
    assert_close(restored.get_weights(), expected, tolerance=0)


@pytest.mark.backend("jax")
def test_sharded_state_is_saved_by_every_rank(scope, folder, monkeypatch, runtime):
    def train(epochs, name, **options):
        _runs.ledgers.clear()
        with scope(checkpoint_dir=folder / name, **options):
            model = seeded(lambda: compiled(network(layers.Dense(24)), "adam"))
            return fit(model, epochs=epochs)["weights"]

    train(1, "shared", shard=True)
    assert_close(train(2, "shared"), train(2, "whole"))
    # As if the other ranks were on hosts that do not have the folder.
    monkeypatch.setattr(Store, "_is_shared", lambda self: False)
    train(1, "private", shard=True)
    assert_close(train(2, "private", shard=True), train(2, "whole"))
    assert {path.parent.name for path in folder.glob("*/*.shards")} == {"shared"}


@pytest.mark.backend("jax")
def test_shards_that_one_rank_cannot_read_make_all_fall_back(scope, folder, runtime):
    def train(epochs, name):
        _runs.ledgers.clear()
        with scope(checkpoint_dir=folder / name, shard=True):
            model = seeded(lambda: compiled(network(layers.Dense(960)), "adam"))
            return fit(model, epochs=epochs)["weights"]

    train(1, "run")
    train(2, "run")
    if runtime.is_chief:
        max(folder.glob("run/*.rank1.shards")).unlink()
    runtime.barrier()
    assert_close(train(3, "run"), train(3, "whole"), tolerance=0)


def test_backup_and_restore_resumes_on_every_rank(runtime, folder):
    def interrupt(epoch, logs):
        if epoch == 2:
            raise InterruptedError

    def run(*extra):
        with runtime.scope():
            return fit(
                compiled(), epochs=3, callbacks=[callbacks.BackupAndRestore(folder / "b"), *extra]
            )

    with pytest.raises(InterruptedError):
        seeded(lambda: run(callbacks.LambdaCallback(on_epoch_begin=interrupt)))
    resumed = run()
    assert len(resumed["history"]["loss"]) == 1
    assert_close(resumed["weights"], seeded(lambda: fit(compiled(), epochs=3))["weights"])


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_epoch_end"])
def test_one_ranks_wish_stops_all_at_the_same_step(hook, runtime):
    with runtime.scope():
        model = compiled()
        stop = callbacks.LambdaCallback(
            **{hook: lambda index, logs: setattr(model, "stop_training", index == 1)}
        )
        trace = Trace("on_epoch_end")
        fit(model, epochs=5, callbacks=[trace, stop] if runtime.rank == 1 else [trace])
    assert int(model.optimizer.iterations.numpy()) == (8 if hook == "on_epoch_end" else 2)
    assert_equal_on_all_ranks(runtime, trace.calls)
