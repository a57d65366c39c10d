"""Chooses the feed for what the user passed."""

from typing import Any

import keras
import numpy as np

from .._contract import Topology, Tree
from .._per_process import PerProcess, is_marked, unmarked
from ..cluster import Group
from . import _keras
from ._array_feed import ArrayFeed
from ._feed import Feed, no_data
from ._per_process_feed import PerProcessFeed, join_parts
from ._stream_feed import StreamFeed
from ._trees import arrays_in, map_arrays, row_count

#: `x`, `y` and `sample_weight`, any of which may be marked as `PerProcess`.
Data = tuple[Any, Any, Any]
_DEFAULT_BATCH_SIZE = 32


def split_validation(data: Data, share: float) -> tuple[Data, Any]:
    """Each process splits its own part, if that is what it has."""
    (x, y, sample_weight), validation = _keras.split_validation(unmarked(data), share)
    if is_marked(data):
        return (PerProcess(x), y, sample_weight), PerProcess(validation)
    return (x, y, sample_weight), validation


def open_feed(topology: Topology, passes: int, data: Data, **arguments: Any) -> Feed:
    """Takes the other arguments of Keras's `EpochIterator`."""
    arguments |= zip(("x", "y", "sample_weight"), map(unmarked, data), strict=True)
    group, batch_size = topology.group, arguments["batch_size"]
    if batch_size is not None and batch_size < 0:
        raise ValueError(f"batch_size={batch_size} is negative. Pass a positive number of rows.")
    if is_marked(data) and group.size > 1:
        if _keras.takes_arrays(arguments["x"]) and (batch_size or not arguments["steps_per_epoch"]):
            arguments["batch_size"] = _own_rows(batch_size or _DEFAULT_BATCH_SIZE, group)
        feed = PerProcessFeed(_keras.Epochs(**arguments), passes, topology)
        if feed.epochs.num_batches == 0:
            raise no_data()
        return feed
    epochs = _keras.Epochs(**arguments)
    adapter = epochs.data_adapter
    rows = _keras.array_rows(adapter)
    _check_same_length(f"{rows} rows" if rows else f"{adapter.num_batches} batches", group)
    if adapter.num_batches == 0:
        raise no_data()
    table = _keras.dense_arrays(adapter) if rows else None
    if table is None:
        return StreamFeed(epochs, passes, topology)
    return ArrayFeed(epochs, passes, topology, table, bool(arguments["shuffle"]))


def _own_rows(global_batch_size: int, group: Group) -> int:
    if global_batch_size < group.size:
        raise ValueError(
            f"batch_size={global_batch_size} is the global batch, so it leaves some of the "
            f"{group.size} processes no row to read. Pass at least {group.size}."
        )
    return len(range(group.rank, global_batch_size, group.size))


def _check_same_length(length: str, group: Group) -> None:
    lengths = group.gather(length, "the opening of the input")
    if others := [rank for rank, other in enumerate(lengths) if other != lengths[0]]:
        raise ValueError(
            f"The input has {lengths[0]} on rank 0, but {lengths[others[0]]} on rank {others[0]}. "
            "Give every process the whole input, or pass each one's part as dist.per_process(data)."
        )


def one_batch(batch: tuple[Tree, ...], group: Group) -> Tree:
    """The global batch for a `*_on_batch` call."""

    def as_array(leaf: Any) -> Any:
        return leaf if type(leaf) is np.ndarray or keras.ops.is_tensor(leaf) else np.asarray(leaf)

    own = map_arrays(as_array, unmarked(batch))
    if group.size == 1:
        batch = own
    elif is_marked(batch):
        batch = join_parts(group.gather(own, "a batch"))
    else:
        _check_same_length(f"{row_count(own)} rows", group)
        batch = group.broadcast(own, "a batch")
    _check_rows(batch)
    return batch


def _check_rows(batch: Tree) -> None:
    """Refuses a lone batch that is empty, or whose targets or weights are of another length."""
    lengths = [{tuple(array.shape)[:1] for array in arrays_in(part)} for part in batch]
    if lengths[0] == {(0,)}:
        raise no_data()
    for name, found in zip(("y", "sample_weight"), lengths[1:], strict=False):
        if found - {()} and not found & lengths[0]:
            raise ValueError(
                f"x has {max(lengths[0])[0]} rows, but {name} has {max(found)[0]}. "
                "Pass the same number of rows in each."
            )
