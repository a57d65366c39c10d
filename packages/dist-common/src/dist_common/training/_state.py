"""Everything that a model's steps can change."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from .._contract import Model, Topology
from ._trees import checksum


def optimizers_of(model: Model) -> list[Any]:
    """Also the extra ones of a GAN, and those that another optimizer wraps."""
    held = []
    for value in vars(model).values():
        if (kind := _kind(type(value))) is keras.Optimizer:  # type: ignore[arg-type]
            held.append(value)
        elif kind and value:
            members = value.values() if kind is dict else value
            held += [member for member in members if _kind(type(member)) is keras.Optimizer]  # type: ignore[arg-type]
    return list({id(part): part for optimizer in held for part in with_inner(optimizer)}.values())


# Cached because every attribute of the model is looked at before every call.
@functools.lru_cache(1024)
def _kind(cls: type) -> type | None:
    return next((k for k in (keras.Optimizer, dict, list, tuple) if issubclass(cls, k)), None)


def with_inner(optimizer: Any) -> list[Any]:
    inner = [*getattr(optimizer, "optimizers", ()), getattr(optimizer, "inner_optimizer", None)]
    return [optimizer, *(part for other in inner if other for part in with_inner(other))]


def variables_of(model: Model, optimizers: Iterable[Any] | None = None) -> list[Any]:
    """Weights, seed states, metric state and optimizer state, each once."""
    variables = [*model.variables, *model.metrics_variables]
    for optimizer in optimizers_of(model) if optimizers is None else optimizers:
        variables += optimizer.variables
    return list({id(variable): variable for variable in variables}.values())


def agree_on_state(model: Model, topology: Topology) -> None:
    """Where the processes set different values, as by an unseeded `adapt`, the chief's stand."""
    group = topology.group
    if group.size == 1:
        return
    metrics = {id(variable) for variable in model.metrics_variables}
    variables = [
        variable
        for variable in variables_of(model)
        if id(variable) not in metrics
        and variable.dtype != "string"
        and not topology.spans_processes(variable)
    ]
    own = [(tuple(v.shape), checksum(v.numpy())) for v in variables]
    chiefs, *others = group.gather(own, "the check of weights")
    if any([shape for shape, _ in other] != [shape for shape, _ in chiefs] for other in others):
        raise ValueError(
            "The processes have built models with different weight shapes. Build the same model "
            "on every rank; send a value that it depends on with runtime.broadcast."
        )
    for index, variable in enumerate(variables):
        if any(other[index] != chiefs[index] for other in others):
            variable.assign(group.broadcast(variable.numpy(), "the chief's weights"))


def state_bytes(variables: Iterable[Any]) -> int:
    return sum(
        math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in variables if v.dtype != "string"
    )
