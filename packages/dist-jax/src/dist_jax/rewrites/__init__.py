"""Equivalent ways to compute slow layers. They exist only while a step is traced."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from dist_common.context_vars import setting
from dist_common.contract import Mode, Model
from dist_common.keras_api import layers_of

from . import _depthwise, _flat_dense, _lstm, _max_pool
from ._kernels import (
    attention,
    convolution,
    cudnn_lstm,
    each_image,
    fourier,
    kernels_for,
    lstm_in_order,
)
from ._rewrite import Rewrite

REWRITES = (
    _max_pool.REWRITE,
    _lstm.REWRITE,
    _lstm.UNROLLED,
    _flat_dense.REWRITE,
    _depthwise.REWRITE,
)
_in_force: ContextVar[Sequence[str]] = ContextVar("rewrites", default=())
in_force = functools.partial(setting, _in_force)


def applicable(model: Model, mode: Mode, device_type: str) -> list[Rewrite]:
    layers = layers_of(model)
    return [
        rewrite
        for rewrite in REWRITES
        if device_type in rewrite.device_types
        and (mode == "train" or not rewrite.for_gradients)
        and any(map(rewrite.applies, layers))
    ]


def compiler_options(names: Sequence[str]) -> dict[str, Any]:
    chosen = (rewrite for rewrite in REWRITES if rewrite.name in names)
    return {key: value for rewrite in chosen for key, value in rewrite.compiler_options.items()}


def choose(
    name: str, replacement: Callable[..., Any], stock: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    if name in _in_force.get():
        return replacement(stock, *args, **kwargs)
    return stock(*args, **kwargs)
