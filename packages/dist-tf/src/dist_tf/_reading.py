"""Reads a generator or PyDataset directly, since `tf.data` costs more than a quick batch does."""

import time
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from dist_common.contract import Tree
from dist_common.data import QuickToClose, is_seeking

# Once batches have been so slow for so long, it pays to make them while the steps run.
_SLOW_SECONDS, _PATIENCE_SECONDS = 5e-4, 0.05


def are_plain_numbers(specs: Tree) -> bool:
    leaves = keras.tree.flatten(specs)
    return all(isinstance(s, tf.TensorSpec) and s.dtype != tf.string for s in leaves)


def directly(batches: Iterator[Tree], specs: Tree) -> Iterator[Tree]:
    dtypes = [spec.dtype.as_numpy_dtype for spec in keras.tree.flatten(specs)]

    def cast(batch: Tree) -> Any:
        leaves = zip(keras.tree.flatten(batch), dtypes, strict=True)
        return keras.tree.pack_sequence_as(specs, [np.asarray(*leaf) for leaf in leaves])

    source, lag = map(cast, batches), 0.0
    while lag < _PATIENCE_SECONDS or is_seeking.get():
        started = time.perf_counter()
        if (batch := next(source, None)) is None:
            return
        lag = max(0.0, lag + time.perf_counter() - started - _SLOW_SECONDS)
        yield batch
    rest = tf.data.Dataset.from_generator(lambda: source, output_signature=specs)
    yield from QuickToClose(rest.prefetch(tf.data.AUTOTUNE))
