"""What a PyDataset's batches depend on, in a form that the ranks can compare."""

import inspect
import itertools
import math
import pickle
import zlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from ..inspection.reach import Reach
from ..ranks import encode

# Of larger data, evenly spaced rows are compared.
_COMPARED_BYTES = 16 << 20


def fingerprint(reach: Reach, is_compared: Callable[[Any], bool] = lambda _: True) -> int | None:
    """Without its random generators. None if it holds something that we cannot see into."""
    others = [part for part in reach.parts.values() if not isinstance(part, keras.utils.PyDataset)]
    others += itertools.filterfalse(_is_stateless, reach.foreign.values())
    if others or reach.variables:
        return None
    sums = list(map(_checksum, filter(is_compared, reach.data.values())))
    return None if None in sums else zlib.crc32(repr((sums, reach.numbers, reach.texts)).encode())


def orders_in(dataset: Any) -> dict[str, int]:
    """The checksums of its own short lists and arrays, in one of which a shuffle would be kept."""
    held = {n: v for n, v in vars(dataset).items() if type(v) in (list, np.ndarray)}
    sums = {name: _checksum(value, may_sample=False) for name, value in held.items()}
    return {name: found for name, found in sums.items() if found is not None}


def is_sendable(value: Any) -> bool:
    try:
        encode(value)
    except TypeError:
        return False
    return True


def _is_stateless(value: Any) -> bool:
    is_function = inspect.isroutine(value) and inspect.ismodule(getattr(value, "__self__", inspect))
    return is_function or isinstance(value, np.ufunc | np.dtype | range | slice | bytes)


def _checksum(data: Any, may_sample: bool = True) -> int | None:
    try:
        if is_array := hasattr(data, "shape"):
            size = 8 * math.prod(data.shape)
        else:
            data = list(data.items() if isinstance(data, dict) else data)
            size = len(data) * len(pickle.dumps(data[:1]))
        if size > _COMPARED_BYTES:
            if not may_sample:
                return None
            data = data[:: 1 + size // _COMPARED_BYTES]
        return zlib.crc32(pickle.dumps(np.asarray(data) if is_array else data))
    except (pickle.PicklingError, TypeError, AttributeError):
        return None
