"""Equivalent ways to compute slow layers. They exist only while a step is traced."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from dist_common import Mode, Model, setting
from dist_common.training import hook, layers_of

from .. import _keras
from . import _depthwise, _flat_dense, _lstm, _max_pool
from ._lowering import Lowering

LOWERINGS = (
    _max_pool.LOWERING,
    _lstm.LOWERING,
    _lstm.UNROLLED,
    _flat_dense.LOWERING,
    _depthwise.LOWERING,
)
_in_force: ContextVar[Sequence[str]] = ContextVar("lowerings", default=())
in_force = functools.partial(setting, _in_force)


def applicable(model: Model, mode: Mode, device_type: str) -> list[Lowering]:
    layers = layers_of(model)
    return [
        lowering
        for lowering in LOWERINGS
        if device_type in lowering.device_types
        and (mode == "train" or not lowering.for_gradients)
        and any(map(lowering.applies, layers))
    ]


def compiler_options(names: Sequence[str]) -> dict[str, Any]:
    chosen = (lowering for lowering in LOWERINGS if lowering.name in names)
    return {key: value for lowering in chosen for key, value in lowering.compiler_options.items()}


def _choose(
    name: str, replacement: Callable[..., Any], stock: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    if name in _in_force.get():
        return replacement(stock, *args, **kwargs)
    return stock(*args, **kwargs)


for _lowering in LOWERINGS:
    for _point, _replacement in _lowering.replacements.items():
        hook(
            *_keras.LOWERING_POINTS[_point],
            functools.partial(_choose, _lowering.name, _replacement),
        )
