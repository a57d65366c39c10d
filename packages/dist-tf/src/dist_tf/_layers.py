"""What layers need across replicas: batch statistics, random draws and late variables."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from ._replica import Replica

Stock = Callable[..., Any]
# A large odd step keeps a replica's seeds clear of those of layers seeded 1, 2, 3...
_SEED_STRIDE = 2_654_435_761


def batch_moments(replica: Replica, stock: Stock, layer: Any, inputs: Any, mask: Any) -> Any:
    """In two passes: the one-pass formula loses the variance of inputs with a large mean."""
    if not replica.split:
        return stock(layer, inputs, mask)
    axes = [axis for axis in range(inputs.shape.rank) if axis != layer.axis % inputs.shape.rank]

    def masked_sum(values: Any) -> Any:
        if mask is not None:
            values = tf.where(tf.cast(mask, tf.bool)[..., None], values, 0)
        return tf.reduce_sum(values, axes, keepdims=True)

    total, count = replica.sum([masked_sum(inputs), masked_sum(tf.ones_like(inputs))])
    count = tf.stop_gradient(count) + (0 if mask is None else keras.config.epsilon())
    mean = total / count
    variance = replica.sum(masked_sum(tf.square(inputs - mean))) / count
    return tf.squeeze(mean, axes), tf.squeeze(variance, axes)


def draw_seed(replica: Replica, stock: Stock, seed: Any) -> Any:
    """The generators' states stay equal on all replicas; only the drawn seed differs."""
    drawn = stock(seed)
    # An initializer, run on the side while the step is traced, is not the replica's own draw.
    if not replica.split or (tf.executing_eagerly() and tf.is_symbolic_tensor(replica.id)):
        return drawn
    offset = tf.cast(replica.id, tf.int64) * _SEED_STRIDE
    return tf.cast(drawn, tf.int64) + tf.stack([offset, 0])


def initialize_eagerly(replica: Replica, stock: Stock, variable: Any, initializer: Any) -> None:
    """A custom step builds its model as it goes, and TensorFlow cannot lift that out of a trace."""
    with tf.init_scope():
        stock(variable, initializer)
