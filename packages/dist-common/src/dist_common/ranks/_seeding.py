"""Makes Python's `random` equal on all ranks, unless the script has seeded it.

A script may seed before any of our code is imported, so the state itself has to tell. Seeding
mixes a key into the Mersenne Twister's 624 words, over and over if it is short. The system's key
fills them all; a script's repeats. Both the mixing and the drawing can be undone.
"""

import random
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Words: TypeAlias = NDArray[np.uint32]

_WORDS, _TAP = 624, 397
# 2.5 million words, or a tenth of a second. A seed that lies further back is not found.
_STATES = 4096


def take_unless_seeded(chiefs: tuple[Any, ...]) -> None:
    own = random.getstate()
    if own != chiefs and not is_seeded(own):
        random.setstate(chiefs)


def is_seeded(state: tuple[Any, ...]) -> bool:
    keys = _keys_of(_states_up_to(np.array(state[1][:_WORDS], np.uint32)))
    ends_as_before = (keys[:, :-2] == keys[:, -2:-1]) & (keys[:, 1:-1] == keys[:, -1:])
    return bool(ends_as_before.any())


def is_numpy_seeded(latest: Words) -> bool:
    """`np.random.seed` derives each word from the one before it."""
    states = _states_up_to(latest)
    before = states[:, 2:6]
    derived = (before ^ before >> 30) * np.uint32(1812433253) + np.arange(3, 7, dtype=np.uint32)
    return bool((derived == states[:, 3:7]).all(axis=1).any())


def recent_draws(latest: Words, states: int) -> Words:
    """The 32-bit numbers that this state and those before it give."""
    words = _states_up_to(latest, states).reshape(-1)
    words ^= words >> 11
    words ^= words << 7 & 0x9D2C5680
    words ^= words << 15 & 0xEFC60000
    words ^= words >> 18
    return words


def _states_up_to(latest: Words, count: int = _STATES) -> Words:
    words = np.empty(count * _WORDS, np.uint32)
    words[-_WORDS:] = latest
    step = _WORDS // 2
    for start in range(len(words) - _WORDS - step, -1, -step):
        taps = words[start - 1 + _TAP :][: step + 1]
        twisted = words[start - 1 + _WORDS :][: step + 1] ^ taps
        odd = twisted >> 31
        # Each is one word's top bit, and the next word's other bits.
        pairs = (twisted ^ odd * 0x9908B0DF) << 1 | odd
        words[start : start + step] = pairs[1:] & 0x80000000 | pairs[:-1] & 0x7FFFFFFF
    return words.reshape(count, _WORDS)


def _keys_of(states: Words) -> Words:
    """For each state, the key of which it would be the result: `init_by_array` backwards."""

    def spread(words: Words, factor: int) -> Words:
        return (words ^ words >> 30) * np.uint32(factor)

    generator: Any = np.random.RandomState(19650218)
    before_key: Words = generator.get_state()[1]
    # Seeding goes over the first few words twice, so those are left out.
    positions = np.arange(3, _WORDS, dtype=np.uint32)
    keyed = (states[:, 3:] + positions) ^ spread(states[:, 2:-1], 1566083941)
    keys: Words = keyed[:, 1:] - (before_key[4:] ^ spread(keyed[:, :-1], 1664525))
    return keys
