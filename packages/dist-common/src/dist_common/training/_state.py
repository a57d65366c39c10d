"""Everything that a model's steps can change."""

import math
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from .._contract import Model, Topology
from ._trees import checksum

# Most attributes, passed over quickly because this runs before every call.
_PLAIN = frozenset({bool, int, str, type(None)})


def optimizers_of(model: Model) -> list[Any]:
    """Also the extra ones of a GAN, and those that another optimizer wraps."""
    held = [
        member
        for value in vars(model).values()
        if type(value) not in _PLAIN
        for member in _members(value)
        if isinstance(member, keras.Optimizer)
    ]
    return list({id(part): part for optimizer in held for part in with_inner(optimizer)}.values())


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else (value,)


def with_inner(optimizer: Any) -> list[Any]:
    inner = [*getattr(optimizer, "optimizers", ()), getattr(optimizer, "inner_optimizer", None)]
    return [optimizer, *(part for other in inner if other for part in with_inner(other))]


def variables_of(model: Model) -> list[Any]:
    """Weights, seed states, metric state and optimizer state, each once."""
    variables = [*model.variables, *model.metrics_variables]
    for optimizer in optimizers_of(model):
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
