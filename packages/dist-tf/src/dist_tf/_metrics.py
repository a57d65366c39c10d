"""Metrics and logs over the global batch. Each replica's variables hold its own rows' part."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from dist_common import Model, Tree

from . import _keras, _losses
from ._replica import Replica, current_replica

Stock = Callable[..., Any]


def update_mean(
    replica: Replica, stock: Stock, metric: Any, values: Any, sample_weight: Any = None
) -> Any:
    """One number for a whole batch counts once, not once per replica."""
    if replica.split and sample_weight is None and not getattr(values, "ndim", 0):
        sample_weight = replica.share(metric.total)
    return stock(metric, values, sample_weight)


def update_wrapped_mean(
    replica: Replica, stock: Stock, metric: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> Any:
    """A metric function that gives one number for all rows, as a Dice score does, gets them all."""
    if replica.split and _keras.gives_one_number(metric, y_true, y_pred):
        y_true, y_pred = _losses.gather(replica, (y_true, y_pred))
    return stock(metric, y_true, y_pred, sample_weight)


@contextlib.contextmanager
def counted_once(replica: Replica) -> Iterator[None]:
    """Where all replicas see the whole batch, only the first one's updates stand."""
    if replica.split:
        yield
        return
    model = replica.shared.model
    replica.notes["before"] = {id(v): tf.identity(v.value) for v in model.metrics_variables}
    yield
    for variable in model.metrics_variables:
        variable.assign(_own_part(replica, variable))


def _own_part(replica: Replica, variable: Any) -> Any:
    value = tf.identity(variable.value)
    if replica.split:
        return value
    before = replica.notes.get("before", {}).get(id(variable), tf.zeros_like(value))
    return tf.where(tf.equal(replica.id, 0), value, before)


@contextlib.contextmanager
def global_results(model: Model) -> Iterator[None]:
    """Makes `result()` cover all replicas. Per object, since each metric class has its own."""
    metrics = {id(m): m for top in model.metrics for m in (top, *getattr(top, "metrics", ()))}
    for metric in metrics.values():
        vars(metric)["result"] = functools.partial(_result, metric, metric.result)
    try:
        yield
    finally:
        for metric in metrics.values():
            del vars(metric)["result"]


def _result(metric: Any, stock: Stock) -> Any:
    replica = current_replica()
    return _on_totals(replica, metric.variables, stock) if replica else stock()


def all_results(replica: Replica, stock: Stock, model: Model) -> Any:
    """`get_metrics_result`, with one exchange for all metrics."""
    return _on_totals(replica, model.metrics_variables, lambda: stock(model))


def _on_totals(replica: Replica, variables: list[Any], compute: Callable[[], Any]) -> Any:
    summed = [variable for variable in variables if variable.aggregation == "sum"]
    if "result" in replica.within or not summed:
        return compute()
    totals = replica.sum([_own_part(replica, variable) for variable in summed])
    with replica.inside("result"), keras.StatelessScope(list(zip(summed, totals, strict=True))):
        # A result may be the variable itself, which has to be read while the totals stand in.
        return keras.tree.map_structure(_read, compute())


def average(replica: Replica, logs: Tree) -> Tree:
    """A custom step may log numbers of its own rows, which are averaged by row count."""
    flat = keras.tree.flatten(logs)
    scalars = [
        index
        for index, value in enumerate(flat)
        if isinstance(value, tf.Tensor) and value.shape.rank == 0 and value.dtype.is_floating
    ]
    if replica.split and scalars:
        means = replica.sum([flat[index] * replica.share(flat[index]) for index in scalars])
        for index, mean in zip(scalars, means, strict=True):
            flat[index] = mean
    return keras.tree.pack_sequence_as(logs, flat)


def _read(result: Any) -> Any:
    return result.value if isinstance(result, keras.Variable) else result
