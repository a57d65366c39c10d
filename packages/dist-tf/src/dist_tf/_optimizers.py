"""Gradients are summed first; then each replica updates its copy exactly as one device would.

Keras sums last, after each replica has clipped, accumulated and checked its own part.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from . import _keras
from ._replica import Replica

Stock = Callable[..., Any]


def apply(
    replica: Replica, stock: Stock, optimizer: Any, grads: Any, trainable_variables: Any = None
) -> Any:
    if "apply" in replica.within or not len(grads):
        return stock(optimizer, grads, trainable_variables)
    if trainable_variables is not None:
        trainable_variables = list(trainable_variables)
        if not optimizer.built:
            _keras.build_optimizer(optimizer, trainable_variables)
    totals = iter(_sum(replica, [grad for grad in grads if grad is not None]))
    grads = [None if grad is None else next(totals) for grad in grads]
    # A TPU traces one program for all cores, so there are no copies to tell apart.
    on_tpu = isinstance(tf.distribute.get_strategy(), tf.distribute.TPUStrategy)
    alone = contextlib.nullcontext() if on_tpu else _keras.as_only_device(optimizer)
    with replica.inside("apply"), alone:
        return stock(optimizer, grads, trainable_variables)


def already_summed(replica: Replica, stock: Stock, optimizer: Any, grads_and_vars: Any) -> Any:
    return grads_and_vars if "apply" in replica.within else stock(optimizer, grads_and_vars)


def _sum(replica: Replica, grads: list[Any]) -> list[Any]:
    if not grads or replica.split:
        return list(replica.sum(grads)) if grads else []
    # All replicas touched the same rows of a sparse gradient, which must not be listed again.
    sparse = [isinstance(grad, tf.IndexedSlices) for grad in grads]
    totals = replica.sum([g.values if s else g for g, s in zip(grads, sparse, strict=True)])
    return [
        tf.IndexedSlices(total, grad.indices, grad.dense_shape) if is_sparse else total
        for total, grad, is_sparse in zip(totals, grads, sparse, strict=True)
    ]
