"""Comparing a step with plain Keras. The replicas, the tuner and `keras-dist check` share this."""

from ._built_in import is_row_wise, keeps_whole_batch
from ._randomness import PythonDraws, held_still
from ._tolerance import (
    OUTPUT_TOLERANCE,
    UPDATE_TOLERANCE,
    differs,
    jiggled,
    rounding_of,
    sample,
    scales,
    size,
)

__all__ = [
    "OUTPUT_TOLERANCE",
    "UPDATE_TOLERANCE",
    "PythonDraws",
    "differs",
    "held_still",
    "is_row_wise",
    "jiggled",
    "keeps_whole_batch",
    "rounding_of",
    "sample",
    "scales",
    "size",
]
