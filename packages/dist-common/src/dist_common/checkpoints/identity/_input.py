"""What a fit trains and validates on."""

from typing import Any

import keras
import numpy as np

from ...keras_api import parts
from ...training import _keras
from ...training._feed import Feed
from ...training._trees import arrays_in
from .. import _digests, _randomness
from .._source import Source
from ._own_code import numbers_of, text_of

Input = dict[str, Any]


def of_arrays(feed: Feed, in_any_order: bool) -> Input:
    """`in_any_order` where the fit shuffles them, and no seed says how they came."""
    adapter = feed.epochs.data_adapter
    inputs = parts.array_inputs(adapter)
    # As Keras has cast them, so that it makes no difference whether the script does.
    table = feed.table() or inputs
    ordered, unordered = _digests.of_rows(arrays_in(table))
    shapes = [[tuple(np.shape(a))[1:] for a in arrays_in(part)] for part in _as_parts(table)]
    content = unordered if in_any_order and not _randomness.is_script_seeded() else ordered
    return {
        "size": f"{_keras.array_rows(adapter)} rows",
        "content": _digests.short(content, shapes),
    }


def _as_parts(table: Any) -> tuple[Any, ...]:
    return tuple(keras.utils.unpack_x_y_sample_weight(table))


def of_stream(source: Source) -> Input:
    """A stream whose batches differ from run to run is told by what makes them."""
    reach = source.reach
    held = sorted(_digests.of_collection(value) for value in reach.data.values() if _is_bulk(value))
    found: Input = {"content": _digests.short(held), "is_random": source.is_unseeded}
    if source.draws:
        small = [_digests.of_array(v) for v in reach.data.values() if not _is_bulk(v)]
        found["code"] = _digests.short(text_of(reach), numbers_of(reach), small)
    return found


def _is_bulk(value: Any) -> bool:
    return tuple(getattr(value, "shape", (1,))) != ()
