"""Batch hooks that do nothing, or only look for a NaN, leave the compiled loop in place."""

import keras
import numpy as np
import pytest
from keras import callbacks

from .harness import Trace, assert_same_as_stock, compiled, fit, table

pytestmark = pytest.mark.parity
X, Y = table(200)


class Tracker(callbacks.Callback):
    """As trackers write theirs."""

    def __init__(self, every=None):
        super().__init__()
        self.every, self.seen = every, []

    def on_batch_end(self, batch, logs=None):
        """Logs every so many steps."""
        if self.every is None or logs is None:
            return
        self.seen.append(batch)


class Search:
    def on_batch_begin(self, trial, model, batch, logs=None):
        pass


class LoudSearch(Search):
    def on_batch_begin(self, trial, model, batch, logs=None):
        print(batch)


class Forwarding(callbacks.Callback):
    def __init__(self, search):
        super().__init__()
        self.search, self.trial = search, 3

    def on_batch_begin(self, batch, logs=None):
        self.search.on_batch_begin(self.trial, self.model, batch, logs)


class WithProperty(Tracker):
    every = property(lambda self: self.seen.append(0), lambda self, value: None)


HOOKS = {
    "lambda": (
        lambda: callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None),
        False,
    ),
    "idle tracker": (Tracker, False),
    "idle search": (lambda: Forwarding(Search()), False),
    "tracker": (lambda: Tracker(every=1), True),
    "search": (lambda: Forwarding(LoudSearch()), True),
    "property": (WithProperty, True),
}


@pytest.mark.one_topology
def test_only_a_hook_that_may_do_something_sees_every_step(scope, force, dispatches):
    force("fused")
    with scope():
        model = compiled()
    for name, (make, watches) in HOOKS.items():
        dispatches.clear()
        fit(model, X, Y, batch_size=10, epochs=1, callbacks=[make()])
        assert any(recipe.fused for recipe, _ in dispatches) != watches, name


@pytest.mark.parametrize(("recipe", "row"), [("fused", 135), ("fused", 199), ("plain", 45)])
def test_no_step_follows_a_nan(recipe, row, scope, force, dispatches, capsys):
    def train():
        x, trace = X.copy(), Trace("on_epoch_end", "on_train_end")
        x[row] = np.nan
        model = compiled(optimizer=keras.optimizers.Adam())
        fit(model, x, Y, batch_size=10, callbacks=[callbacks.TerminateOnNaN(), trace])
        return model.optimizer.iterations.numpy(), len(trace.calls), capsys.readouterr().out

    force(recipe)
    assert_same_as_stock(train, scope)
    assert dispatches[0][0].fused == (recipe == "fused")
