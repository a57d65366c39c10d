"""Everything that a model's steps can change."""

import math
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from .._contract import Model

# A rehearsal copies the state to the host. Steps on a larger one dwarf any dispatch cost.
MAX_REHEARSAL_BYTES = 1 << 30


def optimizers_of(model: Model) -> list[Any]:
    """Also the extra ones of a GAN, and those that another optimizer wraps."""
    found: dict[int, Any] = {}
    holders = [model]
    while holders:
        for value in list(vars(holders.pop()).values()):
            members = value.values() if isinstance(value, dict) else (value,)
            for member in value if isinstance(value, list | tuple) else members:
                if isinstance(member, keras.optimizers.Optimizer) and id(member) not in found:
                    found[id(member)] = member
                    holders.append(member)
    return list(found.values())


def variables_of(model: Model) -> list[Any]:
    """Weights, seed states, metric state and optimizer state, each once."""
    variables = [*model.variables, *model.metrics_variables]
    for optimizer in optimizers_of(model):
        variables += optimizer.variables
    return list({id(variable): variable for variable in variables}.values())


def state_bytes(variables: Iterable[Any]) -> int:
    return sum(
        math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in variables if v.dtype != "string"
    )
