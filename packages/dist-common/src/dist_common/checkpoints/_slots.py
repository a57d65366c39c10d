"""Saves the plain Python values that have changed since a fit began, and puts them back."""

import collections
import copy
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from ..inspection.random_states import digest_of
from ..inspection.reach import Slot, has_values, is_clock, is_variable
from .storage import encode

_COLLECTIONS = list, set, collections.deque


def plain(value: Any) -> tuple[bool, Any]:
    """Whether a checkpoint can hold it, and in what form."""
    value = list(value) if isinstance(value, _COLLECTIONS) else value
    if _holds_other_array(value):
        return False, None
    try:
        encode(value, [])
    except TypeError:
        return False, None
    return True, value


def _holds_other_array(value: Any) -> bool:
    """A variable, a table or a file, which has to stay what it is."""
    if isinstance(value, list | tuple | dict):
        return any(map(_holds_other_array, value.values() if isinstance(value, dict) else value))
    is_array = (
        type(value) is np.ndarray
        or np.isscalar(value)
        or (keras.ops.is_tensor(value) and has_values(value))
    )
    return is_variable(value) or (hasattr(value, "__array__") and not is_array)


def digests_of(slots: Mapping[str, Slot]) -> dict[str, Any]:
    """By which to tell later what has changed."""
    values = {name: slot.get() for name, slot in slots.items()}
    return {
        name: digest_of(f[1]) if (f := plain(v))[0] else Slot(v, "") for name, v in values.items()
    }


def changed(
    slots: Mapping[str, Slot], digests: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """The new values, and the names of those that cannot be saved."""
    values, lost = {}, []
    for name, slot in slots.items():
        value, before = slot.get(), digests.get(name)
        is_plain, stored = plain(value)
        if is_plain and digest_of(stored) != before and not is_clock(value):
            values[name] = copy.deepcopy(stored)
        elif not is_plain and not (isinstance(before, Slot) and before.owner is value):
            lost.append(name)
    return values, lost


def put_back(slot: Slot, value: Any) -> None:
    """In place where possible, since the script may hold the same object."""
    held = slot.get()
    value = copy.deepcopy(value)
    if isinstance(held, np.ndarray) and held.flags.writeable and held.shape == np.shape(value):
        held[...] = value
    elif isinstance(held, _COLLECTIONS) and isinstance(value, list):
        held.clear()
        held.update(value) if isinstance(held, set) else held.extend(value)
    elif isinstance(held, dict) and isinstance(value, dict):
        held.clear()
        held.update(value)
    else:
        slot.set(value)
