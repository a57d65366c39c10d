"""Replaces Keras's random draws by constants, so that two topologies can be compared exactly."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import keras

from ..training import BACKEND_RANDOM, hook
from ._layer_probe import current_layer

_initializing = threading.local()


def _between(low: Any, high: Any, shape: Any, dtype: Any) -> Any:
    return keras.ops.cast(keras.ops.zeros(shape) + 0.25 * low + 0.75 * high, dtype or "float32")


def _normal(shape: Any, mean: Any, stddev: Any, dtype: Any, **_: Any) -> Any:
    return _between(mean - stddev, mean + stddev, shape, dtype)


def _uniform(shape: Any, minval: Any, maxval: Any, dtype: Any, **_: Any) -> Any:
    low, high = (keras.ops.cast(end, "float32") for end in (minval, maxval))
    return _between(low, high, shape, dtype)


_CONSTANTS: dict[str, Callable[..., Any]] = {
    "dropout": lambda inputs, **_: inputs,
    "normal": _normal,
    "randint": _uniform,
    "truncated_normal": _normal,
    "uniform": _uniform,
}


def hold_randomness_still() -> dict[str, None]:
    """For the rest of the process. The result fills with the names of the layers that draw."""
    names: dict[str, None] = {}

    def draw(constant: Callable[..., Any], stock: Callable[..., Any], *a: Any, **k: Any) -> Any:
        if getattr(_initializing, "now", False):
            return stock(*a, **k)
        (call := inspect.signature(stock).bind(*a, **k)).apply_defaults()
        names[getattr(current_layer(), "name", "train_step")] = None
        return constant(**call.arguments)

    for name, constant in _CONSTANTS.items():
        hook(BACKEND_RANDOM, name, functools.partial(draw, constant))
    for initializer in _subclasses(keras.Initializer):
        if "__call__" in vars(initializer):
            hook(initializer, "__call__", _initialize)
    return names


def _initialize(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A model that is built only now still gets random weights."""
    outer, _initializing.now = getattr(_initializing, "now", False), True
    try:
        return stock(*args, **kwargs)
    finally:
        _initializing.now = outer


def _subclasses(base: Any) -> set[Any]:
    return {cls for child in base.__subclasses__() for cls in (child, *_subclasses(child))}
