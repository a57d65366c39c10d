"""Each device really does its own share of the work."""

import keras
import numpy as np
import pytest
from keras import layers

from .harness import ON_TENSORFLOW, compiled, fit, network, table

if ON_TENSORFLOW:
    import tensorflow as tf
else:
    import jax

pytestmark = pytest.mark.parity


class Witness(layers.Layer):
    """Notes, while a step is compiled, which device gets how many rows."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, training=None):
        if training and ON_TENSORFLOW:
            device = tf.identity(x).device
            # Run on the rows themselves, so that the count is the one at run time.
            rows = tf.numpy_function(lambda x: self.seen.add((device, len(x))) or x, [x], x.dtype)
            return x + 0 * tf.stop_gradient(tf.ensure_shape(rows, x.shape))
        if training:
            jax.debug.inspect_array_sharding(x, callback=lambda s: self.note(s, x.shape))
        return x

    def note(self, sharding, shape):
        padded = (-(-shape[0] // sharding.num_devices) * sharding.num_devices, *shape[1:])
        for device, (rows, _) in sharding.addressable_devices_indices_map(padded).items():
            self.seen.add((str(device), len(range(shape[0])[rows])))


@pytest.mark.parametrize("extra_rows", [0, 1])
def test_each_device_gets_its_share_of_a_batch(extra_rows, scope, replicas, request):
    if request.config.getoption("shard") or request.config.getoption("device") == "tpu":
        pytest.skip("the compiler is free to lay out the activations there")
    rows = 24 * replicas + extra_rows
    with scope(tune=False) as runtime:
        witness = Witness()
        fit(
            compiled(network(witness), jit_compile=not ON_TENSORFLOW),
            *table(rows),
            batch_size=rows,
            epochs=1,
        )
        counts = [count for seen in runtime.gather(list(witness.seen)) for _, count in seen]
    assert len(counts) == replicas
    assert sum(counts) == rows
    assert max(counts) == 24 + extra_rows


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
