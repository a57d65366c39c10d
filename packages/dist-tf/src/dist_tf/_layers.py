"""Layers whose numbers depend on the rest of the batch: batch statistics and random draws."""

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
    if not replica.split:
        return drawn
    offset = tf.cast(replica.id, tf.int64) * _SEED_STRIDE
    return tf.cast(drawn, tf.int64) + tf.stack([offset, 0])
