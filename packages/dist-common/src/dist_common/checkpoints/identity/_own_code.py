"""The user's own code, told by its numbers and by the operations that it names."""

from typing import Any

import keras
import numpy as np

from ...arrays import array_digest, short_digest
from ...inspection.reach import Reach
from ...model import rounded
from .. import _digests


def numbers_of(reach: Reach) -> str:
    """A step on made-up input may never meet a threshold, so these have to agree as well."""
    literals = {float(number) for code in reach.code for number in code.numbers}
    return short_digest(sorted(map(repr, literals)), sorted(map(repr, reach.numbers)))


def constants_of(reach: Reach) -> str:
    kept = (v for path, v in reach.data.items() if path.rpartition(".")[2] not in reach.changing)
    return short_digest(sorted(map(_of_constant, kept)))


def _of_constant(value: Any) -> str:
    if not keras.ops.is_tensor(value) or isinstance(value, np.ndarray):
        # In a plain list of numbers, such as a table of rates, the order counts.
        first = next(iter(value), None) if isinstance(value, list | tuple) else None
        is_table = isinstance(first, int | float) or (type(value) is np.ndarray and value.ndim == 1)
        return array_digest(value) if is_table else _digests.of_collection(value)
    return rounded(value)


def text_of(reach: Reach) -> str:
    """Comments, formatting and the names of variables make no difference."""
    return short_digest([code.words for code in reach.code], reach.numbers, reach.words)
