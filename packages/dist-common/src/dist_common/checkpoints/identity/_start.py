"""Where a fit starts from: a seed, no seed, or values that were loaded or trained."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from ... import keras_api
from ...arrays import array_digest
from ...inspection import bytecode, random_states
from ...inspection.reach import Reach
from ...model import config_of

UNSEEDED = "unseeded"
# A draw that is laid out over several devices may round otherwise.
_ROUNDING = 1e-5
# So few values could be in proportion to a draw by chance.
_FEW = 3


@dataclass(frozen=True)
class _Draw:
    """How a variable got its first value."""

    #: One of Keras's own, which can draw the same again.
    initializer: Any
    python_words: random_states.Words | None
    #: Of the value, where a random initializer of the user's gave it.
    first_digest: str = ""


#: By the variable's id. An attribute would go into its copies and pickles.
_draws: dict[int, _Draw] = {}


def _note(variable: Any, draw: _Draw) -> None:
    if id(variable) not in _draws:
        weakref.finalize(variable, _draws.pop, id(variable)).atexit = False
    _draws[id(variable)] = draw


def note_first_value(stock: Callable[..., None], variable: Any, initializer: Any) -> None:
    first: list[str] = []

    @functools.wraps(initializer, assigned=(), updated=())
    def noted(*args: Any, **kwargs: Any) -> Any:
        value = initializer(*args, **kwargs)
        is_here = getattr(value, "is_fully_addressable", False) or hasattr(value, "numpy")
        if is_here or isinstance(value, np.ndarray):
            first.append(_digest(value))
        return value

    words = random_states.python_words()
    is_noted = words and "float" in variable.dtype and _is_own_draw(initializer)
    stock(variable, noted if is_noted else initializer)
    _note(
        variable,
        _Draw(initializer if _is_repeatable_draw(initializer) else None, words, *first[:1]),
    )


def _is_own_draw(initializer: Any) -> bool:
    if bytecode.is_framework(getattr(initializer, "__module__", None)):
        return False
    function = initializer if inspect.isfunction(initializer) else type(initializer).__call__
    reach = Reach({"": function})
    return any("random" in name for name in (*reach.names, *reach.words))


def origins(variables: Mapping[str, Any], holders: Iterable[Any]) -> dict[str, str]:
    """Per variable. `holders` include the layers and seed generators that they belong to."""
    layers: dict[int, Any] = {}
    unseeded = set()
    for holder in holders:
        is_layer = isinstance(holder, keras.Layer)
        layers |= dict.fromkeys(
            map(id, keras_api.own_variables(holder) if is_layer else ()), holder
        )
        for generator in keras_api.seed_generators_of(holder) if is_layer else (holder,):
            if isinstance(generator, keras.random.SeedGenerator) and _is_unseeded(
                generator, config_of(generator).get("seed"), generator.state
            ):
                unseeded.add(id(generator.state))
    return {
        name: UNSEEDED if id(variable) in unseeded else _origin(variable, layers.get(id(variable)))
        for name, variable in variables.items()
    }


def _words_at(variable: Any) -> random_states.Words | None:
    """A variable from before the first scope is judged by how things stand now."""
    draw = _draws.get(id(variable))
    return draw.python_words if draw else random_states.python_words()


def _is_unseeded(part: Any, seed: Any, variable: Any) -> bool:
    """Of an initializer or a seed generator."""
    words = _words_at(variable)
    if keras_api.was_given_a_seed(part):
        return random_states.is_chance(seed, words)
    return not random_states.was_seeded(words)


def _origin(variable: Any, layer: Any) -> str:
    value, draw = np.asarray(variable.numpy()), _draws.get(id(variable))
    is_own_draw = draw and draw.first_digest and draw.first_digest == _digest(value)
    if is_own_draw and not random_states.was_seeded(_words_at(variable)):
        return UNSEEDED
    for initializer in [draw.initializer] if draw else vars(layer).values() if layer else ():
        if _is_repeatable_draw(initializer) and (scale := _scale(initializer, variable, value)):
            settings = sorted((k, v) for k, v in config_of(initializer).items() if k != "seed")
            kind = f"{type(initializer).__name__}({', '.join(f'{k}={v}' for k, v in settings)})"
            kind += "" if f"{scale:.3g}" == "1" else f" times {scale:.3g}"
            if _is_unseeded(initializer, initializer.seed, variable):
                return f"{kind} {UNSEEDED}"
            return f"{kind} with seed {initializer.seed}"
    # It has changed, and need not be drawn again next time.
    _note(variable, _Draw(None, _words_at(variable)))
    return f"values with digest {array_digest(value)}"


def _is_repeatable_draw(initializer: Any) -> bool:
    return (
        isinstance(initializer, keras.Initializer)
        and bytecode.is_framework(type(initializer).__module__)
        and isinstance(getattr(initializer, "seed", None), int)
    )


def _scale(initializer: Any, variable: Any, value: np.ndarray[Any, Any]) -> float | None:
    """By which its draw gives the value. A layer may have used a copy that counts other axes."""
    needs_matrix = isinstance(initializer, keras.initializers.Orthogonal)
    if "float" not in str(variable.dtype) or (needs_matrix and value.ndim < 2) or not value.any():
        return None
    again = np.asarray(initializer(value.shape, dtype=variable.dtype), np.float32)
    value = np.asarray(value, np.float32)
    if np.array_equal(value, again):
        return 1.0
    largest = np.abs(value).max()
    scale = float(largest / (np.abs(again).max() or 1)) if value.size > _FEW else 1.0
    return scale if np.allclose(value, scale * again, rtol=0, atol=_ROUNDING * largest) else None


def _digest(values: Any) -> str:
    return array_digest(np.asarray(values, np.float32))
