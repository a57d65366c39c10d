"""The ranks share the making of a PyDataset's batches, unless that could change one."""

import collections
import random
import time

import keras
import numpy as np
import pytest
from dist_common import keras_api

from .harness import assert_close, compiled, fit, seeded, table
from .test_ranks import RowCounter, runtime  # noqa: F401

pytestmark = [
    pytest.mark.parity,
    pytest.mark.several_processes,
    pytest.mark.skipif(not keras_api.since(3, 16), reason="the chief reads on older releases"),
]
X, Y = table()
BATCHES, EPOCHS = 13, 3


@pytest.fixture
def made(monkeypatch):
    """This rank's count, kept where the dataset's own code does not reach it."""
    counter, stock = collections.Counter(), keras_api.standardized

    def counting(adapter, batch):
        counter["in turns"] += 1
        return stock(adapter, batch)

    monkeypatch.setattr(keras_api, "standardized", counting)
    monkeypatch.setattr("dist_common.data._differences._clues", lambda group: [None, None])
    return counter


class Slow(keras.utils.PyDataset):
    def __init__(self, y=Y):
        super().__init__()
        self.y, self.order = y, np.random.permutation(len(X))

    def __len__(self):
        return BATCHES

    def __getitem__(self, index):
        time.sleep(0.003)
        rows = self.order[8 * index : 8 * index + 8]
        return X[rows], self.y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


class Noisy(Slow):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + np.random.normal(size=x.shape).astype("float32") * random.random(), y


class RarelyNoisy(Slow):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x * (1 + (np.random.rand() if index in (5, 6) else 0)), y


class WithCursor(Slow):
    position = 0

    def __getitem__(self, index):
        self.position += 1
        return super().__getitem__(self.position % BATCHES)


class ReshufflesAtItsEnd(Slow):
    def __getitem__(self, index):
        batch = super().__getitem__(index)
        if index == BATCHES - 1:
            self.order = np.roll(self.order, 5)
        return batch


def has_shared(made, runtime):  # noqa: F811
    """Its part of each epoch, and no more besides than the trial and a first look."""
    assert made["in turns"] <= 4 + EPOCHS * -(-BATCHES // runtime.world_size)
    return made["in turns"] >= EPOCHS * (BATCHES // runtime.world_size)


@pytest.mark.parametrize("kind", [Slow, Noisy, WithCursor, ReshufflesAtItsEnd])
def test_a_seeded_script_gets_one_readers_numbers(kind, made, runtime):  # noqa: F811
    def train():
        options = {"batch_size": None, "shuffle": True}
        return fit(compiled(), kind(), epochs=EPOCHS, **options)

    expected = seeded(train)
    with runtime.scope():
        assert_close(seeded(train), expected)
    assert has_shared(made, runtime) == (kind is Slow)


def test_the_chief_takes_over_at_a_seeded_draw(made, runtime):  # noqa: F811
    def train():
        return fit(compiled(), RarelyNoisy(), epochs=EPOCHS, batch_size=None)

    expected = seeded(train)
    with runtime.scope():
        assert_close(seeded(train), expected)
    assert made["in turns"] > 3


@pytest.mark.parametrize("kind", [Slow, Noisy])
def test_an_unseeded_dataset_gives_every_row_once(kind, made, runtime):  # noqa: F811
    keras.utils.clear_session(free_memory=False)  # It forgets the seed.
    random.seed()
    np.random.seed()
    dataset, counts = kind(np.arange(len(X), dtype="float32")[:, None]), []
    with runtime.scope():
        model = compiled(loss="mse", metrics=[counter := RowCounter()])
        note = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: counts.append(counter.counts.numpy().tolist())
        )
        options = {"steps_per_epoch": BATCHES, "callbacks": [note], "verbose": 0}
        model.fit(dataset, epochs=EPOCHS, **options)
    assert counts == [[1] * len(X)] * EPOCHS
    assert has_shared(made, runtime)
