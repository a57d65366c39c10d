"""The order in which Keras shuffles arrays.

From 3.16 on it follows from the epoch's number. Before, it is drawn from a global generator. We
then draw it in the same way, and note the draw in the adapter's `shuffle_state`, which ranks share
and checkpoints keep. An empty state stands for the order of 3.16, on any release.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from ..contract import Rows
from ._releases import ADAPTERS, find, require, since

ArrayDataAdapter = find(f"{ADAPTERS}.array_data_adapter.ArrayDataAdapter")
_sliceables = find(f"{ADAPTERS}.array_slicing.convert_to_sliceable")
require(ArrayDataAdapter, "_inputs _num_samples _shuffle" + " _epoch" * since(3, 16))


class _CountsEpochs(ArrayDataAdapter):  # type: ignore[misc, valid-type]
    _epoch = 0

    def on_epoch_end(self) -> None:
        self._epoch += 1


def track_shuffle(adapter: Any) -> None:
    adapter.shuffle_state = {}
    if isinstance(adapter, ArrayDataAdapter) and adapter._shuffle and not since(3, 16):
        adapter.__class__, adapter.shuffle_state = _CountsEpochs, {"epoch": -1}


def follow(adapter: Any, state: dict[str, Any]) -> None:
    """Shuffles as the run did that a checkpoint is from, whatever its release."""
    adapter.shuffle_state.clear()
    adapter.shuffle_state.update(state)


@contextlib.contextmanager
def left_alone(adapter: Any) -> Iterator[None]:
    """What is read inside draws nothing from a global generator."""
    state = dict(adapter.shuffle_state)
    follow(adapter, {})
    try:
        yield
    finally:
        follow(adapter, state)


def epoch_of(adapter: Any) -> int:
    return int(adapter._epoch)


def shuffled_rows(adapter: Any, permutations: Callable[[list[int]], Any]) -> Rows:
    """`permutations` gives one for each length: those of the batches, or that of all rows."""
    rows = adapter._num_samples
    size = adapter.batch_size if adapter._shuffle == "batch" else rows
    starts = range(0, rows, size)
    drawn = permutations([min(size, rows - start) for start in starts])
    return np.concatenate([start + part for start, part in zip(starts, drawn, strict=True)])


def in_known_order(adapter: Any, row_order: Callable[[], Rows]) -> Any:
    """For one pass, an adapter that draws nothing by itself."""
    shuffles = isinstance(adapter, ArrayDataAdapter) and adapter._shuffle
    if not shuffles or (since(3, 16) and not adapter.shuffle_state):
        return adapter
    order, ordered = row_order(), copy.copy(adapter)
    ordered._shuffle = False
    ordered._inputs = keras.tree.map_structure(
        lambda array: array[order], _sliceables(adapter._inputs), none_is_leaf=False
    )
    return ordered


def shuffles_with_random(adapter: Any) -> bool:
    """Whether a PyDataset's batches are shuffled by Python's global generator."""
    return not since(3, 16) and hasattr(adapter, "py_dataset") and bool(adapter.shuffle)


def length_of(adapter: Any) -> str:
    """Of a stream. It also tells apart the two orders of a PyDataset, which we do not choose."""
    order = " in the random order of Keras before 3.16" * shuffles_with_random(adapter)
    return f"{adapter.num_batches} batches{order}"
