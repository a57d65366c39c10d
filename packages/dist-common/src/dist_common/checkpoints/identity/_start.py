"""Where a fit starts from: a seed, no seed, or values that were loaded or trained."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from ...keras_api import parts
from ...loop._settings import config_of
from ...training import _keras
from .. import _code, _digests, _randomness

UNSEEDED = "unseeded"
_ATTRIBUTE = "_keras_dist_draw"
# A draw that is laid out over several devices may round otherwise.
_ROUNDING = 1e-5
# So few values could be in proportion to a draw by chance.
_FEW = 3


@dataclass(frozen=True)
class _Draw:
    """How a variable got its first value. Saving, which walks attributes, does not look inside."""

    initializer: Any
    python_words: _randomness.Words | None


def note_initializers() -> None:
    _keras.hook(*parts.INITIALIZE, _initialize)


def _initialize(stock: Callable[..., None], variable: Any, initializer: Any) -> None:
    if isinstance(initializer, keras.initializers.Zeros | keras.initializers.Ones):
        stock(variable, initializer)
        return
    is_own = not _code.is_framework(getattr(initializer, "__module__", None))
    first: list[str] = []

    @functools.wraps(initializer, assigned=(), updated=())
    def noted(*args: Any, **kwargs: Any) -> Any:
        value = initializer(*args, **kwargs)
        if isinstance(value, np.ndarray) or getattr(value, "is_fully_addressable", False):
            first.append(_digests.of_array(np.asarray(value, np.float32)))
        elif hasattr(value, "numpy"):
            first.append(_digests.of_array(np.asarray(value.numpy(), np.float32)))
        return value

    words = _randomness.python_words()
    # Keras's own can be drawn again. The user's may give other numbers each time.
    stock(variable, noted if is_own and "float" in variable.dtype else initializer)
    vars(variable)[_ATTRIBUTE] = _Draw((initializer, *first[:1]) if is_own else initializer, words)


def origins(variables: Mapping[str, Any], holders: Iterable[Any]) -> dict[str, str]:
    """Per variable. `holders` include the layers and seed generators that they belong to."""
    layers: dict[int, Any] = {}
    unseeded = set()
    for holder in holders:
        is_layer = isinstance(holder, keras.Layer)
        layers |= dict.fromkeys(map(id, parts.own_variables(holder) if is_layer else ()), holder)
        for generator in parts.seed_generators_of(holder) if is_layer else (holder,):
            if isinstance(generator, keras.random.SeedGenerator) and _is_unseeded(
                generator, config_of(generator).get("seed"), generator.state
            ):
                unseeded.add(id(generator.state))
    return {
        name: UNSEEDED if id(variable) in unseeded else _origin(variable, layers.get(id(variable)))
        for name, variable in variables.items()
    }


def _words_at(variable: Any) -> _randomness.Words | None:
    """A variable from before the first scope is judged by how things stand now."""
    draw = vars(variable).get(_ATTRIBUTE)
    return draw.python_words if draw else _randomness.python_words()


def _is_unseeded(part: Any, seed: Any, variable: Any) -> bool:
    """Of an initializer or a seed generator."""
    words = _words_at(variable)
    if parts.was_given_a_seed(part):
        return _randomness.is_chance(seed, words)
    return not _randomness.was_seeded(words)


def _origin(variable: Any, layer: Any) -> str:
    value, draw = np.asarray(variable.numpy()), vars(variable).get(_ATTRIBUTE)
    digest = _digests.of_array(value)
    known = f"values with digest {digest}"
    if draw and isinstance(draw.initializer, tuple):
        return UNSEEDED if _is_own_unseeded_draw(value, *draw.initializer) else known
    for initializer in [draw.initializer] if draw else vars(layer).values() if layer else ():
        if _is_repeatable_draw(initializer) and (scale := _scale(initializer, variable, value)):
            settings = sorted((k, v) for k, v in config_of(initializer).items() if k != "seed")
            kind = f"{type(initializer).__name__}({', '.join(f'{k}={v}' for k, v in settings)})"
            kind += "" if f"{scale:.3g}" == "1" else f" times {scale:.3g}"
            if _is_unseeded(initializer, initializer.seed, variable):
                return f"{kind} {UNSEEDED}"
            return f"{kind} with seed {initializer.seed}"
    if draw:
        del vars(variable)[_ATTRIBUTE]  # It has changed, and need not be drawn again next time.
    return known


def _is_repeatable_draw(initializer: Any) -> bool:
    return (
        isinstance(initializer, keras.Initializer)
        and _code.is_framework(type(initializer).__module__)
        and isinstance(getattr(initializer, "seed", None), int)
    )


def _scale(initializer: Any, variable: Any, value: np.ndarray[Any, Any]) -> float | None:
    """By which its draw gives the value. A layer may have used a copy that counts other axes."""
    needs_matrix = isinstance(initializer, keras.initializers.Orthogonal)
    if "float" not in str(variable.dtype) or (needs_matrix and value.ndim < 2) or not value.any():
        return None
    again = np.asarray(initializer(value.shape, dtype=variable.dtype), np.float32)
    value = np.asarray(value, np.float32)
    largest = np.abs(value).max()
    scale = float(largest / (np.abs(again).max() or 1)) if value.size > _FEW else 1.0
    return scale if np.allclose(value, scale * again, rtol=0, atol=_ROUNDING * largest) else None


def _is_own_unseeded_draw(value: np.ndarray[Any, Any], initializer: Any, first: str = "") -> bool:
    def digest(values: Any) -> str:
        return _digests.of_array(np.asarray(values, np.float32))

    if not first or first != digest(value) or _randomness.is_script_seeded():
        return False
    # One that loads its values gives the same again.
    return digest(initializer(value.shape, dtype=value.dtype.name)) != first
