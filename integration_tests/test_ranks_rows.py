"""Each rank reads or is sent only its own rows, and not over the control connection."""

import grain
import h5py
import keras
import numpy as np
import psutil
import pytest
from dist_common.arrays import Mapped
from dist_common.ranks import _link

from .harness import Trace, assert_close, compiled, fit, seeded
from .test_ranks import folder, runtime  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.parity
ROWS, WIDTH, BATCH = 240, 512, 48
X = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype("float32")
Y = (X[:, :1] > 0).astype("float32")


def wide_model():
    return compiled(keras.Sequential([keras.Input((WIDTH,)), keras.layers.Dense(1, "sigmoid")]))


def batches():
    return ((X[i : i + BATCH], Y[i : i + BATCH]) for i in range(0, ROWS, BATCH))


def grain_rows():
    return grain.MapDataset.source(list(zip(X, Y, strict=True))).shuffle(1).batch(BATCH)


def filtered_grain_rows():
    return grain_rows().filter(lambda batch: batch[0][0, 0] != X[0, 0]).repeat()


@pytest.mark.several_processes
@pytest.mark.parametrize("stream", [batches, grain_rows, filtered_grain_rows])
def test_rows_and_weights_keep_off_the_control_connection(stream, runtime, monkeypatch):
    def train(rank):
        model = wide_model()
        model.set_weights([weight + rank for weight in model.get_weights()])
        return fit(model, stream(), batch_size=None, epochs=1, steps_per_epoch=5)

    sizes, send = [], _link.Link.send_encoded
    expected = seeded(lambda: train(0))
    monkeypatch.setattr(_link.Link, "send_encoded", lambda k, m: sizes.append(m.size) or send(k, m))
    with runtime.scope():
        assert_close(seeded(lambda: train(runtime.rank)), expected)
    assert max(sizes) < 1000 * runtime.world_size  # A reply may hold a part of each rank.


@pytest.mark.parametrize("kind", ["map", "hdf5"])
@pytest.mark.parametrize("recipe", ["plain", "fused"])
def test_each_rank_reads_its_own_rows_of_a_file(
    kind, recipe, runtime, tmp_path, monkeypatch, force
):
    with h5py.File(tmp_path / "rows.h5", "w", userblock_size=512) as file:
        file["x"] = X.astype("float64")
    np.save(tmp_path / "rows.npy", X.astype("float64"))
    expected = seeded(lambda: fit(wide_model(), X, Y, batch_size=BATCH, shuffle=True))
    counts, read = [], Mapped.__getitem__
    monkeypatch.setattr("dist_common.arrays._mapped._MIN_BYTES", X.nbytes)
    monkeypatch.setattr(Mapped, "sample", lambda mapped: read(mapped, [0]))
    monkeypatch.setattr(
        Mapped, "__getitem__", lambda m, r: counts.append(len(read(m, r))) or read(m, r)
    )
    force(recipe)
    with runtime.scope(), h5py.File(tmp_path / "rows.h5") as file:
        x = file["x"] if kind == "hdf5" else np.load(tmp_path / "rows.npy", mmap_mode="r")
        found = seeded(lambda: fit(wide_model(), x, Y, batch_size=BATCH, shuffle=True))
    assert_close(found, expected)
    # The first batch is read whole a few times, to build and to tune.
    assert 0 <= sum(counts) - 2 * ROWS // runtime.world_size <= 3 * BATCH


def test_predictions_for_a_file(runtime, tmp_path, monkeypatch):
    np.save(tmp_path / "rows.npy", X.astype("float64"))
    monkeypatch.setattr("dist_common.arrays._mapped._MIN_BYTES", X.nbytes)
    expected = seeded(lambda: wide_model().predict(X, verbose=0))
    with runtime.scope():
        x = np.load(tmp_path / "rows.npy", mmap_mode="r")
        assert_close(seeded(lambda: wide_model().predict(x, verbose=0)), expected)


def test_a_run_that_knows_a_file_by_all_its_rows_still_resumes(run, folder, tmp_path, monkeypatch):
    def train():
        x, trace = np.load(tmp_path / "rows.npy", mmap_mode="r"), Trace("on_epoch_end")
        fit(wide_model(), x, Y, callbacks=[trace])
        return len(trace.calls)

    np.save(tmp_path / "rows.npy", X.astype("float64"))
    assert run(train, folder) == 2
    monkeypatch.setattr("dist_common.arrays._mapped._MIN_BYTES", X.nbytes)
    assert run(train, folder) == 0


def test_a_memory_map_is_not_read_through(run, folder, tmp_path):
    def resident_bytes():
        maps = psutil.Process().memory_maps()
        return sum(found.rss for found in maps if found.path == str(tmp_path / "rows"))

    def train():
        return fit(wide_model(), x, np.ones(len(x), "float32"), epochs=1, steps_per_epoch=4)

    x = np.memmap(tmp_path / "rows", "float32", "w+", shape=(1 << 20, WIDTH))
    first = run(train, folder)
    assert 0 < resident_bytes() < x.nbytes / 3
    assert_close(run(train, folder), first, tolerance=0)
    x[0] = 1
    assert run(train, folder)["history"] != first["history"]
