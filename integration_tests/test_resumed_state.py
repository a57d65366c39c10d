"""A resume brings back all that the training depends on, wherever it is held, or names it."""

import datetime
import itertools
import types

import keras
import numpy as np
import pytest
from keras import callbacks, layers, optimizers

from .harness import ON_TENSORFLOW, Registry, assert_close, compiled, network, table
from .reruns import assert_preempted, terminate
from .test_identity import Augmented
from .test_inputs import BATCHES, Batches

if ON_TENSORFLOW:
    import tensorflow as tf

pytestmark = pytest.mark.one_topology
X, Y = table(40)
ARRAYS = {"x": X, "y": Y, "batch_size": 8}
#: Each gives a model and the arguments for its `fit`.
SCRIPTS = Registry()
MORE_SCRIPTS = Registry()


def at_epoch(number, action):
    return callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: epoch == number and action())


@SCRIPTS.add
def unfreezing_with_another_optimizer_and_loss():
    model = network()
    model.layers[0].trainable = False

    def absolute(truth, guess):
        return abs(truth - guess)

    def unfreeze():
        model.layers[0].trainable = True
        model.compile(optimizers.Adam(0.02), absolute, metrics=["mse"])

    return compiled(model), ARRAYS | {"callbacks": [at_epoch(1, unfreeze)]}


@MORE_SCRIPTS.add
def recompiling_in_the_interrupted_epoch():
    model = compiled(optimizer="adam")
    return model, ARRAYS | {"callbacks": [at_epoch(2, lambda: model.compile("rmsprop", "mse"))]}


@SCRIPTS.add
def variable_in_the_loss_and_a_callback_that_counts():
    weight = keras.Variable(0.1, trainable=False)

    class Anneal(callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.first_rate, self.rounds = float(self.model.optimizer.learning_rate), 0

        def on_epoch_end(self, epoch, logs=None):
            self.rounds += 1
            weight.assign(weight + 0.1)
            self.model.optimizer.learning_rate = self.first_rate / (1 + self.rounds)

    loss = lambda truth, guess: weight * keras.losses.mean_squared_error(truth, guess)  # noqa: E731
    return compiled(loss=loss), ARRAYS | {"callbacks": [Anneal()]}


@MORE_SCRIPTS.add
def python_value_that_the_trace_has_captured():
    model = compiled(network(layers.Dropout(0.1)))

    def raise_rate(epoch, logs):
        model.layers[1].rate += 0.1

    return model, ARRAYS | {"callbacks": [callbacks.LambdaCallback(on_epoch_begin=raise_rate)]}


@MORE_SCRIPTS.add
def callback_that_acts_through_a_method_of_a_layer():
    class Gate(layers.Layer):
        def build(self, shape):
            self.level = self.add_weight((), "ones", trainable=False)

        def open_to(self, level):
            self.level.assign(level)

        def call(self, x):
            return x * self.level

    class Open(callbacks.Callback):
        rounds = 0

        def on_epoch_end(self, epoch, logs=None):
            self.rounds += 1
            self.model.layers[1].open_to(self.rounds)

    return compiled(network(Gate())), ARRAYS | {"callbacks": [Open()]}


@MORE_SCRIPTS.add
def average_that_a_callback_keeps():
    class Average(callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.mean = self.model.get_weights()

        def on_epoch_end(self, epoch, logs=None):
            self.mean = [
                (a + b) / 2 for a, b in zip(self.mean, self.model.get_weights(), strict=True)
            ]

        def on_train_end(self, logs=None):
            self.model.set_weights(self.mean)

    return compiled(), ARRAYS | {"callbacks": [Average()]}


@MORE_SCRIPTS.add
def arrays_that_a_callback_changes():
    x = X.copy()

    def jitter(epoch, logs):
        x[:] += np.random.normal(size=x.shape) / 9

    return compiled(), ARRAYS | {
        "x": x,
        "callbacks": [callbacks.LambdaCallback(on_epoch_end=jitter)],
    }


@SCRIPTS.add
def augmentation_by_a_layer_and_by_numpy():
    noise = layers.GaussianNoise(0.5, seed=1)

    class Noisy(Augmented):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return np.asarray(noise(x, training=True)), y

    return compiled(), {"x": Noisy(X, Y)}


@MORE_SCRIPTS.add
def dataset_with_a_cursor():
    class Cursor(Batches):
        place = 0

        def __getitem__(self, index):
            self.place += 1
            return BATCHES[self.place % 7]

    return compiled(), {"x": Cursor()}


@MORE_SCRIPTS.add
def dataset_with_workers():
    return compiled(), {"x": Batches(workers=2)}


@MORE_SCRIPTS.add
def validation_by_a_generator():
    validation = (batch for batch in itertools.cycle(BATCHES))
    return compiled(), ARRAYS | {"validation_data": validation, "validation_steps": 3}


@MORE_SCRIPTS.add
def eager_steps_that_count():
    class Warming(layers.Layer):
        calls = 0

        def call(self, x, training=None):
            self.calls += bool(training)
            return x * min(1, self.calls / 30)

    return compiled(network(Warming()), run_eagerly=True), ARRAYS


if ON_TENSORFLOW:
    del MORE_SCRIPTS["validation_by_a_generator"]  # Keras's prefetching loses batches by timing.

    @SCRIPTS.add
    def optimizer_in_a_plain_object():
        helper = types.SimpleNamespace(optimizer=optimizers.Adam(0.01), steps=tf.Variable(1.0))

        class Own(keras.Sequential):
            def train_step(self, batch):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((self(batch[0]) - batch[1]) ** 2) * helper.steps
                helper.steps.assign_add(0.1)
                weights = self.trainable_weights
                helper.optimizer.apply(tape.gradient(loss, weights), weights)
                return {"own": loss}

        model = Own([keras.Input((6,)), layers.Dense(1)])
        model.compile()
        return model, ARRAYS

    @MORE_SCRIPTS.add
    def augmentation_in_tf_data():
        noise = layers.RandomFlip(seed=1)
        rows = tf.data.Dataset.from_tensor_slices((X.reshape(-1, 2, 3, 1), Y)).shuffle(40).batch(8)
        flat = rows.map(lambda x, y: (tf.reshape(noise(x), (-1, 6)), y))
        return compiled(), {"x": flat, "shuffle": False}


def training(setup):
    def script(*extra):
        model, options = setup()
        steering = [*options.get("callbacks", ()), *extra]
        history = model.fit(**options | {"callbacks": steering}, epochs=4, verbose=0).history
        return model.get_weights(), history, np.random.rand()

    return script


@pytest.mark.parametrize(
    "name", [*SCRIPTS, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in MORE_SCRIPTS)]
)
def test_a_resume_is_exact(name, run, caplog):
    script = training((SCRIPTS | MORE_SCRIPTS)[name])
    expected = run(script, None)
    assert_preempted(run, lambda: script(terminate("on_epoch_begin", 3)))
    for message in ("in epoch 3", "is not trained again"):
        assert_close(run(script), expected, tolerance=0)
        assert message in caplog.text


def test_callbacks_see_the_restored_weights(run):
    seen = []

    class Watch(callbacks.Callback):
        def look(self, *_):
            seen.append(int(self.model.optimizer.iterations))

        on_train_begin = on_epoch_begin = look

    script = training(lambda: (compiled(), ARRAYS))
    assert_preempted(run, lambda: script(terminate("on_train_batch_end", 12)))
    run(lambda: script(Watch()))
    assert seen == [12, 12, 15]


@pytest.mark.backend("jax")  # On TensorFlow, Keras's prefetching loses batches by timing.
def test_a_generator_is_left_where_a_finished_fit_left_it(run):
    def script(calls):
        model, batches = compiled(), (batch for batch in itertools.cycle(BATCHES))
        for _ in range(calls):
            model.fit(batches, steps_per_epoch=4, shuffle=False, verbose=0)
        return model.get_weights()

    run(lambda: script(1))
    assert_close(run(lambda: script(2)), run(lambda: script(2), None), tolerance=0)


def unsaveable_callback():
    class Daily(callbacks.Callback):
        day = datetime.date(2000, 1, 1)

        def on_epoch_end(self, epoch, logs=None):
            self.day += datetime.timedelta(1)
            self.model.optimizer.learning_rate = 0.1 / self.day.day

    return compiled(), ARRAYS | {"callbacks": [Daily()]}


def input_with_hidden_state():
    places = itertools.count()

    class Hidden(Batches):
        def __getitem__(self, index):
            return BATCHES[next(places) % 7]

    return compiled(), {"x": Hidden()}


def hidden_draws():
    noise = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)))
    return compiled(network(noise)), ARRAYS


@pytest.mark.parametrize(
    ("setup", "name"),
    [
        (unsaveable_callback, "Daily.day"),
        (input_with_hidden_state, "the training data gave other batches"),
        pytest.param(hidden_draws, "tf.random", marks=pytest.mark.backend("tensorflow")),
    ],
)
def test_state_that_cannot_be_restored_is_named(setup, name, run):
    script = training(setup)
    assert_preempted(run, lambda: script(terminate("on_epoch_begin", 3)))
    with pytest.raises(RuntimeError, match=name):
        run(script)
