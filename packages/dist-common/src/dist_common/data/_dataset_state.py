"""What a PyDataset's batches depend on, in a form that the ranks can compare."""

import inspect
import itertools
import math
import pickle
import zlib
from typing import Any

import keras
import numpy as np

from ..inspection.reach import Reach
from ..ranks import encode

# Of larger data, evenly spaced rows are compared.
_COMPARED_BYTES = 16 << 20
_ITEM_BYTES = 100


def fingerprint(reach: Reach) -> int | None:
    """Without its random generators. None if it holds something that we cannot see into."""
    others = [part for part in reach.parts.values() if not isinstance(part, keras.utils.PyDataset)]
    others += itertools.filterfalse(_is_stateless, reach.foreign.values())
    if others or reach.variables:
        return None
    sums = list(map(_checksum, reach.data.values()))
    return None if None in sums else zlib.crc32(repr((sums, reach.numbers, reach.texts)).encode())


def orders_in(dataset: Any) -> dict[str, int | None]:
    """The checksums of its own short lists and arrays, in one of which a shuffle would be kept."""
    held = {n: v for n, v in vars(dataset).items() if type(v) in (list, np.ndarray)}
    return {name: _checksum(value) for name, value in held.items() if _stride(value) == 1}


def is_sendable(value: Any) -> bool:
    try:
        encode(value)
    except TypeError:
        return False
    return True


def _is_stateless(value: Any) -> bool:
    is_function = inspect.isroutine(value) and inspect.ismodule(getattr(value, "__self__", inspect))
    return is_function or isinstance(value, np.ufunc | np.dtype | range | slice | bytes)


def _stride(data: Any) -> int:
    if hasattr(data, "shape"):
        size = math.prod(data.shape) * 8
    else:
        size = len(data) and len(data) * getattr(data[0], "nbytes", _ITEM_BYTES)
    return 1 + size // _COMPARED_BYTES


def _checksum(data: Any) -> int | None:
    if not hasattr(data, "shape"):
        data = list(data.items() if isinstance(data, dict) else data)
    try:
        sample = data[:: _stride(data)] if _stride(data) > 1 else data
        return zlib.crc32(pickle.dumps(np.asarray(sample) if hasattr(data, "shape") else sample))
    except (pickle.PicklingError, TypeError, AttributeError):
        return None
