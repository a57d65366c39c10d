"""Each device really does its own share of the work."""

import logging

import keras
import numpy as np
import pytest
from keras import layers

from .harness import (
    ON_TENSORFLOW,
    assert_close,
    assert_same_as_stock,
    compiled,
    fit,
    network,
    table,
)
from .own_code import MIXING_LAYERS, Stateless, own_mean, with_step
from .programs import Adversarial, in_batch_loss

if ON_TENSORFLOW:
    import tensorflow as tf
else:
    import jax

pytestmark = pytest.mark.parity


class Witness(layers.Layer):
    """Notes how many rows each device gets."""

    def __init__(self):
        super().__init__()
        self.seen = Seen()

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        if not ON_TENSORFLOW:
            jax.debug.inspect_array_sharding(x, callback=lambda s: self.note(s, x.shape))
            return x
        # Run on the rows themselves, so that the count is the one at run time.
        rows = tf.numpy_function(lambda x: self.seen.calls.append(len(x)) or x, [x], x.dtype)
        return x + 0 * tf.stop_gradient(tf.ensure_shape(rows, x.shape))

    def note(self, sharding, shape):
        padded = (-(-shape[0] // sharding.num_devices) * sharding.num_devices, *shape[1:])
        for device, (rows, _) in sharding.addressable_devices_indices_map(padded).items():
            self.seen.devices[str(device)] = len(range(shape[0])[rows])


class Seen(keras.callbacks.Callback):
    """On TensorFlow, in the last epoch's calls. On JAX, as the step was compiled."""

    def __init__(self):
        super().__init__()
        self.calls, self.devices = [], {}

    def on_epoch_begin(self, epoch, logs=None):
        self.calls.clear()


def built_in(witness, x, y, **options):
    fit(compiled(network(witness), jit_compile=not ON_TENSORFLOW), x, y, **options)


def with_own_mean(witness, x, y, **options):
    if not ON_TENSORFLOW:
        model = compiled(network(witness), loss=lambda y, p: keras.ops.mean((y - p) ** 2))
        return fit(model, x, y, **options)
    return with_step(own_mean, network(witness).layers, (x, y), **options)


def contrastive(witness, x, y, **options):
    model = keras.Sequential([keras.Input((6,)), layers.Dense(6), witness])
    fit(compiled(model, loss=in_batch_loss), x, x, **options)


def adversarial(witness, x, y, **options):
    class Gan(Adversarial):
        def critic_loss(self, real, fake):
            return keras.ops.mean(self.critic(fake)) - keras.ops.mean(self.critic(real))

    model = Gan(witness)
    model.compile()
    fit(model, x, **options)


def beside_a_mixing_layer(witness, x, y, **options):
    fit(compiled(network(MIXING_LAYERS["centring"](), witness)), x, y, **options)


@pytest.mark.parametrize(
    ("train", "extra_rows", "calls_per_step"),
    [
        (built_in, 0, 1),
        (built_in, 1, 1),
        (with_own_mean, 1, 1),
        (contrastive, 1, 1),
        (adversarial, 0, 6),
        (beside_a_mixing_layer, 0, 1),
    ],
)
def test_each_device_gets_its_share_of_a_batch(
    train, extra_rows, calls_per_step, scope, replicas, request
):
    if request.config.getoption("shard") or request.config.getoption("device") == "tpu":
        pytest.skip("the compiler is free to lay out the activations there")
    rows = 24 * replicas + extra_rows
    with scope(tune=False) as runtime:
        seen = (witness := Witness()).seen
        train(witness, *table(rows), batch_size=rows, callbacks=[seen])
        own = seen.calls if ON_TENSORFLOW else [*seen.devices.values()] * calls_per_step
        counts = [count for found in runtime.gather(own) for count in found]
    assert len(counts) == replicas * calls_per_step
    assert sum(counts) == rows * calls_per_step
    assert max(counts) == 24 + extra_rows


@pytest.fixture
def programs(scope, monkeypatch):
    """The functions that are run on TensorFlow's replicas."""
    from dist_tf.replicas import ReplicatedStep

    made, trace = [], ReplicatedStep.trace
    monkeypatch.setattr(ReplicatedStep, "trace", lambda *a: made.append(trace(*a)) or made[-1])
    return made


@pytest.mark.several_devices
@pytest.mark.backend("tensorflow")
def test_logits_over_a_vocabulary_stay_on_their_device(scope, replicas, programs):
    def train():
        parts = layers.Embedding(50, 4), MIXING_LAYERS["centring"](), layers.Dense(2000, "softmax")
        model = keras.Sequential([keras.Input((3,), dtype="int32"), *parts])
        text = np.random.default_rng(0).integers(0, 50, (13 * replicas, 4))
        compiled(model, loss="sparse_categorical_crossentropy", metrics=["accuracy"])
        return fit(model, text[:, :-1], text[:, 1:], batch_size=8 * replicas)

    assert_same_as_stock(train, scope)
    assert len(programs) == 2  # For a fixed row count, and for any.
    for function in programs:
        operations = function.graph.get_operations()
        joined = [op.outputs[0].shape for op in operations if op.type == "Pad"]
        assert joined
        assert not any(shape[-1] == 2000 for shape in joined)


@pytest.mark.several_devices
@pytest.mark.backend("tensorflow")
def test_only_own_layers_are_compared_and_only_once(scope, monkeypatch, tmp_path, caplog):
    from dist_tf.replicas import _comparison

    def train(*middle):
        with scope(tune=False) as runtime:
            fit(compiled(network(*middle)), *table(32), epochs=1)
        return runtime.broadcast(len(comparisons))

    comparisons, compare = [], _comparison.compare
    with monkeypatch.context() as patch, caplog.at_level(logging.INFO, "keras_dist"):
        patch.setattr(_comparison, "compare", lambda *a: comparisons.append(1) or compare(*a))
        patch.setenv("KERAS_DIST_CACHE_DIR", str(tmp_path))
        assert train(layers.BatchNormalization(), layers.Dropout(0.5)) == 0
        assert train(Stateless(lambda x: x * 2)) == train(Stateless(lambda x: x * 2)) == 1
        assert "whole batch" not in caplog.text
        assert train(edited := Stateless(lambda x: x + keras.ops.flip(x, 0))) == 2
    assert not comparisons or f"{edited.name}, since a row's result depends" in caplog.text


@pytest.mark.several_devices
@pytest.mark.backend("tensorflow")
def test_unseeded_draws_outside_a_split_are_the_same_on_all_replicas(scope):
    def loss_of(model, x, y):
        noise = tf.random.normal(tf.shape(x))
        drawn = tf.numpy_function(lambda: np.random.default_rng().random(), [], tf.float64)
        noise += tf.cast(tf.reshape(drawn, ()), tf.float32)
        return tf.reduce_sum(tf.abs(model(noise) - noise)) + 0 * tf.reduce_sum(model.weights[0])

    tf.random.set_seed(None)
    with scope():
        result = with_step(loss_of, [layers.Identity(), layers.PReLU("ones")])
    assert result["history"]["own"] == [0, 0]


@pytest.mark.several_processes
def test_a_python_value_that_differs_between_ranks_is_refused(scope):
    with scope() as runtime:
        factor = 1 + runtime.is_chief
        model = compiled(network(Stateless(lambda x: x * factor)))
        with pytest.raises(ValueError, match=r"something else on rank 1.*runtime\.broadcast"):
            fit(model)


class AlwaysDropping(layers.Dropout):
    def call(self, x, training=None):
        return super().call(x, training=True)


def test_no_two_rows_or_steps_share_a_dropout_mask(scope):
    with scope():
        model = keras.Sequential([keras.Input((256,)), AlwaysDropping(0.5, seed=1)])
        kept = model.predict(np.ones((96, 256), "float32"), batch_size=24, verbose=0) > 0
    assert len(np.unique(kept, axis=0)) == 96
    assert kept.mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.several_devices
@pytest.mark.backend("tensorflow")
def test_all_copies_of_the_weights_stay_equal(scope, replicas, request):
    class Noise(layers.Layer):
        def call(self, x):
            return x + keras.random.normal(keras.ops.shape(x))

    # Keras's global seed generator is shared by the two strategies.
    for options in ({"num_devices": min(2, replicas // request.config.processes)}, {}):
        with scope(**options):
            model = compiled(network(layers.Dropout(0.5), Noise(), layers.BatchNormalization()))
            fit(model, *table(97))
    for variable in [*model.variables, *model.optimizer.variables]:
        first, *others = (copy.numpy() for copy in variable.value.values)
        for other in others:
            np.testing.assert_array_equal(other, first)


@pytest.mark.several_devices
def test_predictions_for_every_remainder_of_rows(scope, replicas):
    with scope():
        model = keras.Sequential([layers.Identity()])
    for rows in range(1, 2 * replicas):
        assert_close(model.predict(x := table(rows)[0], verbose=0), x)
