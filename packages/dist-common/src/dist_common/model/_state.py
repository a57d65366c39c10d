"""Everything that a model's steps can change."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from ..arrays import checksum
from ..contract import Mode, Model, Topology
from ..ranks import ProcessGroup, transport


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


def whole_state(model: Model, mode: Mode, topology: Topology) -> list[Any]:
    """What the step reads, of which every rank holds a copy. Metrics are about to be reset."""
    metrics = set(map(id, model.metrics_variables))
    variables = variables_of(model, None if mode == "train" else ())
    return [v for v in variables if id(v) not in metrics and not topology.spans_processes(v)]


def agree_on_values(variables: Iterable[Any], group: ProcessGroup) -> list[Any]:
    """Gives Keras's or a framework's variables the chief's values. Returns those that differed."""
    if group.size == 1:
        return []
    variables = list(variables)
    own = [(tuple(v.shape), checksum(v.numpy())) for v in variables]
    chiefs, *others = group.gather(own, "the check of weights")
    for rank, other in enumerate(others, 1):
        shapes = ([shape for shape, _ in found] for found in (chiefs, other))
        for index, (ours, theirs) in enumerate(itertools.zip_longest(*shapes)):
            if ours != theirs:
                raise ValueError(
                    f"The ranks have built different models: variable {index} has the shape {ours} "
                    f"on rank 0, but {theirs} on rank {rank}. Build the same model on every rank; "
                    "send a value that it depends on with runtime.broadcast."
                )
    differing = [v for i, v in enumerate(variables) if any(o[i] != chiefs[i] for o in others)]
    for variable in differing:
        variable.assign(_chiefs_value(np.asarray(variable.numpy()), group))
    return differing


def _chiefs_value(own: np.ndarray[Any, Any], group: ProcessGroup) -> np.ndarray[Any, Any]:
    if own.dtype.kind in "OSUT":
        return np.array(transport.broadcast(group, own.tolist(), "the chief's weights"), object)
    return transport.broadcast(group, own, "the chief's weights")


def state_bytes(variables: Iterable[Any]) -> int:
    return sum(
        math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in variables if v.dtype != "string"
    )
