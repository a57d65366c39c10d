"""`fit`'s arguments, callbacks and overridden methods behave as in stock Keras."""

import queue
import re
import threading
import weakref

import keras
import numpy as np
import pytest
from keras import callbacks, layers, optimizers

from .cases import Subclassed, every_method
from .harness import (
    ON_TENSORFLOW,
    Trace,
    assert_close,
    assert_same_as_stock,
    compiled,
    fit,
    network,
    seeded,
    table,
)

if ON_TENSORFLOW:
    import tensorflow as tf
else:
    import jax

X, Y = table()
EPOCH_HOOKS = ("on_train_begin", "on_epoch_begin", "on_epoch_end", "on_test_end", "on_train_end")
ARGUMENTS = {
    "initial_epoch": {"initial_epoch": 2, "epochs": 4, "shuffle": True},
    "steps_per_epoch": {"steps_per_epoch": 4, "epochs": 2, "shuffle": True},
    "validation": {
        "validation_data": (X, Y, np.arange(len(X), dtype="float32")),
        "validation_steps": 2,
        "validation_batch_size": 7,
        "validation_freq": [1, 3],
        "epochs": 3,
    },
}


@pytest.mark.parity
@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.parametrize("watched", [True, False])
def test_fit_arguments(name, watched, scope, force):
    force("fused")

    def scenario():
        trace = Trace() if watched else Trace(*EPOCH_HOOKS)
        result = fit(compiled(), batch_size=10, callbacks=[trace], **ARGUMENTS[name])
        return result, trace.calls, trace.params

    assert_same_as_stock(scenario, scope)


def test_input_that_runs_out_warns_as_keras_does(scope):
    def scenario():
        with pytest.warns(UserWarning, match="ran out of data"):
            return fit(compiled(), steps_per_epoch=3, epochs=3)

    assert_same_as_stock(scenario, scope)


@pytest.mark.parity
def test_callbacks_that_steer_training(scope, force):
    force("fused")

    def scenario():
        steering = [
            callbacks.LearningRateScheduler(lambda epoch: 0.5 * 3**epoch),
            callbacks.EarlyStopping(patience=1, restore_best_weights=True),
            callbacks.SwapEMAWeights(),
        ]
        model = compiled(optimizer=optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5))
        return fit(model, epochs=9, validation_data=table(40, seed=3), callbacks=steering)[
            "history"
        ]

    assert_same_as_stock(scenario, scope)


@pytest.mark.parity
def test_a_batch_callback_reads_and_writes_weights_and_stops(scope):
    class Meddler(callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.set_weights([weight * 0.9 for weight in self.model.get_weights()])
            self.model.stop_training = batch == 2

    assert_same_as_stock(lambda: fit(compiled(), callbacks=[Meddler()]), scope)


def test_training_goes_on_after_ema_weights_were_copied_in(scope):
    with scope():
        model = compiled(optimizer=optimizers.SGD(0.1, use_ema=True))
    first, _, second = fit(model), model.evaluate(X, Y, verbose=0), fit(model)
    assert second["history"]["loss"][-1] < first["history"]["loss"][0]


def test_an_error_in_a_callback_leaves_the_model_usable(scope):
    def fail(batch, logs):
        raise KeyError("from the callback")

    with scope():
        model = compiled()
        with pytest.raises(KeyError, match="from the callback"):
            fit(model, callbacks=[callbacks.LambdaCallback(on_train_batch_end=fail)])
        fit(model)
    assert int(model.optimizer.iterations.numpy()) == 9


@pytest.mark.parametrize("verbose", [1, 2])
def test_the_progress_bar_ends_each_epoch_as_in_keras(verbose, scope, force, capsys):
    force("fused")

    def finished_lines():
        fit(compiled(), batch_size=10, validation_split=0.2, verbose=verbose)
        lines = [line.split("\r")[-1] for line in capsys.readouterr().out.split("\n")]
        return [re.sub(r"\d+(us|ms|s)\b", "", line).strip() for line in lines]

    expected = seeded(finished_lines)
    with scope():
        assert seeded(finished_lines) == expected
    assert "9/9" in expected[1]


class CustomStep(Subclassed):
    """The custom step of Keras's guides, with one more log."""

    def train_step(self, *arguments):
        return (self.tf_step if ON_TENSORFLOW else self.jax_step)(*arguments)

    def tf_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            y_pred = self(x, training=True)
            loss = self.compute_loss(y=y, y_pred=y_pred)
            squared = tf.square(loss)
        self.optimizer.apply(
            tape.gradient(squared, self.trainable_variables), self.trainable_variables
        )
        for metric in self.metrics:
            metric.update_state(*([loss] if metric.name == "loss" else [y, y_pred]))
        logs = {metric.name: metric.result() for metric in self.metrics}
        return logs | {"mean_output": tf.reduce_mean(y_pred)}

    def jax_step(self, state, data):
        logs, (trainable, *rest) = super().train_step(state, data)
        decayed = jax.tree.map(lambda weight: weight * 0.99, trainable)
        return logs | {"mean_input": data[0].mean()}, (decayed, *rest)


@pytest.mark.parity
@pytest.mark.parametrize("recipe", ["plain", "fused"])
def test_custom_train_step(recipe, scope, force):
    force(recipe)

    def scenario():
        trace = Trace() if recipe == "plain" else Trace(*EPOCH_HOOKS)
        model = compiled(CustomStep(), metrics=["mae"])
        return fit(model, *table(97), callbacks=[trace]), trace.calls

    assert_same_as_stock(scenario, scope)


@pytest.mark.parity
def test_subclass_that_overrides_fit_evaluate_and_compute_loss(scope):
    class Wrapped(Subclassed):
        def fit(self, x, y, **options):
            return super().fit(x * 2, y, **options)

        def evaluate(self, *args, **options):
            logs = super().evaluate(*args, **options)
            return logs | {"extra": 1.0} if options.get("return_dict") else logs

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return 3 * super().compute_loss(x, y, y_pred, sample_weight, training)

    assert_same_as_stock(lambda: every_method(compiled(Wrapped()), X, Y), scope)


@pytest.mark.parity
@pytest.mark.backend("tensorflow")
def test_two_optimizers_and_no_call_method(scope):
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [network(), network()]
            self.descents = [optimizers.Adam(0.01), optimizers.SGD(0.1, clipnorm=0.01)]
            self.tracker = keras.metrics.Mean("both")
            self.built = True

        def train_step(self, data):
            for part, descent in zip(self.parts, self.descents, strict=True):
                with tf.GradientTape() as tape:
                    loss = keras.losses.BinaryCrossentropy()(data[1], part(data[0]))
                descent.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
                self.tracker.update_state(loss)
            return {"running": self.tracker.result()}

    def scenario():
        model = Pair()
        model.compile()
        return fit(model, *table(97))

    assert_same_as_stock(scenario, scope)


def test_a_subclass_with_its_own_train_function_gets_keras_loop_and_a_warning(scope):
    class OwnFunction(Subclassed):
        def make_train_function(self, force=False):
            return super().make_train_function(force)

    expected = seeded(lambda: fit(compiled(OwnFunction()), *table(96), batch_size=24))
    with scope(), pytest.warns(UserWarning, match="overrides make_train_function"):
        actual = seeded(lambda: fit(compiled(OwnFunction()), *table(96), batch_size=24))
    assert_close(actual["weights"], expected["weights"])


@pytest.mark.parity
@pytest.mark.several_devices
@pytest.mark.backend("tensorflow")
def test_batch_norm_inside_a_cond_falls_back_to_whole_batches(scope, caplog):
    class Gated(layers.Layer):
        def build(self, shape):
            self.norm = layers.BatchNormalization()
            self.norm.build(shape)

        def call(self, x, training=None):
            return tf.cond(tf.reduce_max(x) < 9, lambda: self.norm(x, training=training), lambda: x)

    assert_same_as_stock(lambda: fit(compiled(network(Gated()))), scope)
    assert "on the whole batch: gated" in caplog.text


@pytest.mark.one_topology
@pytest.mark.backend("tensorflow")
def test_an_iterator_that_is_slow_to_delete_holds_nothing_up(scope, monkeypatch):
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices(table()).batch(32)
    fitted, outcomes, stock = threading.Event(), queue.Queue(), tf.data.Dataset.__iter__

    def iterate(self):
        iterator = stock(self)
        weakref.finalize(iterator, lambda: outcomes.put(fitted.wait(10)))
        return iterator

    monkeypatch.setattr(tf.data.Dataset, "__iter__", iterate)
    with scope():
        fit(compiled(), dataset, batch_size=None)
    fitted.set()
    assert [outcomes.get(timeout=30) for _ in range(2)] == [True, True]
