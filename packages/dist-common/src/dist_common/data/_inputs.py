"""Chooses the feed for what the user passed."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np

from .. import keras_api
from ..arrays import arrays_in, digest, map_arrays, row_count
from ..contract import Topology, Tree
from ..per_process import PerProcess, is_per_process, unwrapped
from ..ranks import ProcessGroup, transport
from ._array_feed import ArrayFeed
from ._differences import accept_chiefs, is_one_cache, sharded_input
from ._feed import Feed, no_data
from ._grain import GrainShares, is_map_dataset
from ._own_batches import RankBatches, side_by_side, with_the_others
from ._per_process_feed import PerProcessFeed, join_parts
from ._reading import by_itself
from ._relay import Relay, was_compared
from ._shares import Shares
from ._stream_feed import StreamFeed
from ._tables import table_of

#: `x`, `y` and `sample_weight`, any of which may be marked as `PerProcess`.
Data = tuple[Any, Any, Any]
_DEFAULT_BATCH_SIZE = 32


def split_validation(data: Data, share: float) -> tuple[Data, Any]:
    """Each process splits its own part, if that is what it has."""
    (x, y, sample_weight), validation = keras_api.split_validation(unwrapped(data), share)
    if is_per_process(data):
        return (PerProcess(x), y, sample_weight), PerProcess(validation)
    return (x, y, sample_weight), validation


def open_feed(
    topology: Topology, passes: int, data: Data, predicts: bool, is_saved: bool, **arguments: Any
) -> Feed:
    """Takes the other arguments of Keras's `EpochIterator`."""
    arguments |= zip(("x", "y", "sample_weight"), map(unwrapped, data), strict=True)
    group, batch_size = topology.group, arguments["batch_size"]
    if batch_size is not None and batch_size < 0:
        raise ValueError(f"batch_size={batch_size} is negative. Pass a positive number of rows.")
    if group.size == 1:
        epochs = keras_api.Epochs(**arguments)
        if epochs.data_adapter.num_batches == 0:
            raise no_data()
        if (table := table_of(epochs.data_adapter)) is None:
            return StreamFeed(epochs, passes, topology, topology.batches(epochs.data_adapter))
        return ArrayFeed(epochs, passes, topology, table, bool(arguments["shuffle"]))
    x = arguments["x"]
    has_size = batch_size or not arguments["steps_per_epoch"]
    if is_per_process(data) and keras_api.takes_arrays(x) and has_size:
        arguments["batch_size"] = _own_rows(batch_size or _DEFAULT_BATCH_SIZE, group)
    with by_itself():  # Keras reads a generator's first batches here.
        epochs = keras_api.Epochs(**arguments)
    if is_per_process(data):
        feed = PerProcessFeed(epochs, passes, topology)
        if feed.epochs.num_batches == 0:
            raise no_data()
        return feed
    if predicts:
        return _own_feed(epochs, topology, x)
    return _global_feed(epochs, passes, topology, x, bool(arguments["shuffle"]), is_saved)


def _global_feed(
    epochs: keras_api.Epochs, passes: int, topology: Topology, x: Any, shuffle: bool, is_saved: bool
) -> Feed:
    """Every rank gets the chief's batches."""
    group, adapter = topology.group, epochs.data_adapter
    rows, traits = keras_api.array_rows(adapter), keras_api.tf_data_traits(x)
    length = f"{rows} rows" if rows else f"{adapter.num_batches} batches"
    own = length, *(traits or ([], [])), was_compared(x)
    lengths, shards, files, known = zip(*group.gather(own, "the opening of the input"), strict=True)
    if rank := _first_unlike(shards):
        raise sharded_input(
            f"the dataset has a shard, with (count, index) {shards[0]} on rank 0, but "
            f"{shards[rank]} on rank {rank}"
        )
    _check_same_length(lengths)
    if adapter.num_batches == 0:
        raise no_data()
    if (table := table_of(epochs.data_adapter)) is not None:
        return ArrayFeed(epochs, passes, topology, table, shuffle)
    shares_cache = is_one_cache(files, group)
    read = _reader(epochs, topology, reads=not (group.rank and shares_cache))
    if group.rank:
        epochs.stop_prefetching()
    relay = Relay(
        read,
        topology,
        compares=not all(known) and not shares_cache,
        length=adapter.num_batches,
        keeps_position=x if traits or inspect.isgenerator(x) else None,
    )
    # With fewer steps per epoch, the dataset may reorder itself in the middle of a pass.
    is_whole = adapter.num_batches and epochs.steps_per_epoch in (None, adapter.num_batches)
    is_indexed = is_whole and keras_api.indexed_dataset(adapter) is not None
    kinds = group.reduce((bool(is_indexed), is_map_dataset(x)), set, "the opening of the input")
    if kinds == {(False, True)}:
        return StreamFeed(epochs, passes, topology, GrainShares(x, topology, relay))
    if kinds == {(True, False)}:
        return StreamFeed(epochs, passes, topology, Shares(adapter, topology, relay, is_saved))
    return StreamFeed(epochs, passes, topology, relay)


def _own_feed(epochs: keras_api.Epochs, topology: Topology, x: Any) -> Feed:
    """Every rank gets the predictions for its own batches. Equal ones are computed once."""
    group, adapter = topology.group, epochs.data_adapter
    table, traits = table_of(epochs.data_adapter), keras_api.tf_data_traits(x) or ([], [])
    arrays = (
        None if table is None else (digest(map_arrays(lambda a: a[:], table)), adapter.batch_size)
    )
    own = arrays, adapter.num_batches, epochs.steps_per_epoch, *traits
    found = group.gather(own, "the opening of the input")
    _, lengths, steps, _, files = zip(*found, strict=True)
    if 0 in lengths:
        raise no_data()
    if table is not None and not _first_unlike(found):
        return ArrayFeed(epochs, 1, topology, table, shuffle=False, is_agreed=True)
    # On several hosts, one name may stand for several files.
    if is_one_cache(files, group) and len(set(group.hosts)) == 1 and not _first_unlike(found):
        read = _reader(epochs, topology, reads=not group.rank)
        return StreamFeed(epochs, 1, topology, Relay(read, topology, False, None, None))
    read, limit = _reader(epochs, topology), None
    if _first_unlike(steps):
        limit, epochs.steps_per_epoch = epochs.steps_per_epoch, None
        lengths = (None,)
    epochs.set_length(None if None in lengths else max(lengths))
    return StreamFeed(
        epochs, 1, topology, lambda: side_by_side(itertools.islice(read(), limit), group)
    )


def _reader(
    epochs: keras_api.Epochs, topology: Topology, reads: bool = True
) -> Callable[[], Iterable[Tree]]:
    with by_itself():
        return topology.batches(epochs.data_adapter) if reads else tuple


def _first_unlike(values: Sequence[Any]) -> int | None:
    """The first rank whose value is not the chief's."""
    return next((rank for rank, value in enumerate(values) if value != values[0]), None)


def _own_rows(global_batch_size: int, group: ProcessGroup) -> int:
    if global_batch_size < group.size:
        raise ValueError(
            f"batch_size={global_batch_size} is the global batch, so it leaves some of the "
            f"{group.size} processes no row to read. Pass at least {group.size}."
        )
    return len(range(group.rank, global_batch_size, group.size))


def _check_same_length(lengths: Sequence[str]) -> None:
    if rank := _first_unlike(lengths):
        raise ValueError(
            f"The input has {lengths[0]} on rank 0, but {lengths[rank]} on rank {rank}. "
            "Give every process the whole input, or pass each one's part as dist.per_process(data)."
        )


def one_batch(
    batch: tuple[Tree, ...], group: ProcessGroup, predicts: bool = False
) -> Tree | RankBatches:
    """The global batch for a `*_on_batch` call."""

    def as_array(leaf: Any) -> Any:
        return leaf if type(leaf) is np.ndarray or keras.ops.is_tensor(leaf) else np.asarray(leaf)

    own = map_arrays(as_array, unwrapped(batch))
    if group.size == 1:
        found = own
    elif is_per_process(batch):
        found = join_parts(transport.gather(group, own, "a batch"))
    else:
        found = with_the_others(own, group) if predicts else _chiefs_batch(own, group)
    for each in found.batches if isinstance(found, RankBatches) else (found,):
        _check_rows(each)
    return found


def _chiefs_batch(own: Tree, group: ProcessGroup) -> Tree:
    found = group.gather((f"{row_count(own)} rows", digest(own)), "a batch")
    if not _first_unlike(found):
        return own
    _check_same_length([length for length, _ in found])
    accept_chiefs(own, [own], group)
    return transport.broadcast(group, own, "a batch")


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
