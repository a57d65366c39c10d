"""Python's and NumPy's random generators: their states, and whether the script seeded them."""

import functools
import random
from typing import Any

import numpy as np

from .. import keras_api
from ..arrays import array_digest
from ..ranks import is_numpy_seeded, is_seeded, recent_draws

GLOBAL = {"random": random, "np.random": np.random}
Words = tuple[int, ...]

_RECENT_STATES = 16


def state_of(generator: Any) -> Any:
    """As plain data."""
    if hasattr(generator, "getstate"):
        version, words, spare = generator.getstate()
        return version, np.array(words, np.uint32), spare
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def digest_of(value: Any) -> str:
    """Of plain data, such as a state."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return repr([*map(digest_of, value)])
    return array_digest(value) if hasattr(value, "__array__") else repr(value)


def python_words() -> Words | None:
    """What `was_seeded` needs, which is slow. None where Keras already knows of a seed."""
    return None if keras_api.script_seed() is not None else _shared(random.getstate()[1][:-1])


@functools.lru_cache(4)
def _shared(words: Words) -> Words:
    return words


@functools.lru_cache(64)
def was_seeded(words: Words | None) -> bool:
    return words is None or is_seeded((None, words))


def is_chance(seed: int, words: Words | None) -> bool:
    """Whether Keras has drawn this seed from a generator that the script had not seeded.

    Layers pass such seeds on, so that they look like the script's own.
    """
    return words is not None and not was_seeded(words) and seed in _default_seeds(words)


@functools.lru_cache(4)
def _default_seeds(words: Words) -> frozenset[int]:
    # Keras calls `random.randint(1, 10**9)`, which takes the top 30 bits of a number.
    drawn = recent_draws(np.array(words, np.uint32), _RECENT_STATES)
    return frozenset(((drawn >> 2) + 1).tolist())


def is_script_seeded() -> bool:
    """Whether both of the global generators follow from a seed of the script's."""
    words = python_words()
    return words is None or (was_seeded(words) and _is_numpy_seeded(np.random))


def is_unseeded(generator: Any) -> bool:
    """Of a global generator, or one that the script has made."""
    if generator is random:
        return not was_seeded(python_words())
    if isinstance(generator, random.Random):
        return not was_seeded(generator.getstate()[1][:-1])
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return not _is_numpy_seeded(generator)
    entropy = getattr(generator.bit_generator.seed_seq, "entropy", 0)
    return isinstance(entropy, int) and entropy >= 1 << 64  # The system gives 128 bits.


def _is_numpy_seeded(generator: Any) -> bool:
    state = generator.get_state(legacy=False)
    return state["bit_generator"] != "MT19937" or is_numpy_seeded(state["state"]["key"])
