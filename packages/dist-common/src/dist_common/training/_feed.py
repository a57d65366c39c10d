"""A call's input, cut into epochs and packed for an executor."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, final

import numpy as np

from .._contract import Block, Rows, Topology, Tree
from . import _keras
from ._trees import arrays_in, is_dense, map_arrays, signature, size_in_bytes

# On the CPU a resident copy is a second copy in the same memory, so it is kept small.
_CPU_RESIDENT_BYTES = 64 << 20
_ACCELERATOR_RESIDENT_SHARE = 0.25
# What is assumed of a stream that does not know its length.
_UNKNOWN_LENGTH = 256


class Feed(ABC):
    """Its epochs yield items, which are cheap to pass over; `pack` turns them into work."""

    #: Whether blocks index a table on the device.
    resident = False

    def __init__(self, epochs: _keras.Epochs, passes: int) -> None:
        self.epochs = epochs
        self._passes = passes

    @property
    def steps_per_pass(self) -> int:
        return int(self.epochs.num_batches or _UNKNOWN_LENGTH)

    @property
    def expected_steps(self) -> int:
        return self.steps_per_pass * self._passes

    def peek(self) -> Tree:
        for item in self.epochs.open():
            return self.batch(item)
        raise no_data()

    @abstractmethod
    def refresh(self) -> None:
        """Picks up what a callback may have changed in place."""

    @abstractmethod
    def batch(self, item: Any) -> Tree: ...

    @abstractmethod
    def trial_block(self, sample: Tree, capacity: int) -> Block:
        """A full block of the kind that `pack` makes, without reading any further."""

    @abstractmethod
    def pack(self, items: Iterable[Any], capacity: int) -> Iterator[Block | Tree]:
        """Blocks of the usual batches, and any other batch by itself, in order."""


def open_feed(topology: Topology, passes: int = 1, **arguments: Any) -> Feed:
    """Takes the arguments of Keras's `EpochIterator`."""
    batch_size = arguments["batch_size"]
    if batch_size is not None and batch_size < 0:
        raise ValueError(f"batch_size={batch_size} is negative. Pass a positive number of rows.")
    epochs = _keras.Epochs(**arguments)
    adapter = epochs.data_adapter
    rows = _keras.array_rows(adapter)
    if rows == 0 or adapter.num_batches == 0:
        raise no_data()
    table = _keras.dense_arrays(adapter) if rows else None
    if table is None:
        return _StreamFeed(epochs, passes, topology)
    return _ArrayFeed(epochs, passes, topology, table, bool(arguments["shuffle"]))


def check_rows(batch: Tree) -> None:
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


def no_data() -> ValueError:
    return ValueError(
        "The input is empty: it has no rows or yields no batch. Check the paths, filters and "
        "splits that made it, and that a generator has not been used up."
    )


@final
class _ArrayFeed(Feed):
    """Dense arrays in memory. Items are batch numbers."""

    def __init__(
        self, epochs: _keras.Epochs, passes: int, topology: Topology, table: Tree, shuffle: bool
    ) -> None:
        super().__init__(epochs, passes)
        self._topology = topology
        self._table = table
        self._on_device: Tree = None
        self._rows = len(arrays_in(table)[0])
        self._batch_size: int = min(epochs.data_adapter.batch_size, self._rows)
        self._shuffled = topology.row_order(epochs.data_adapter) if shuffle else None
        self._order: Rows | None = None
        epochs.open = self._open
        # Residency pays only where the same rows are used again.
        reused = passes > 1 and self.expected_steps * self._batch_size > self._rows
        self.resident = reused and size_in_bytes(table) <= self._resident_budget()

    def _resident_budget(self) -> float:
        if self._topology.layout.device_type == "cpu":
            return _CPU_RESIDENT_BYTES / self._topology.layout.num_devices
        return self._topology.free_bytes() * _ACCELERATOR_RESIDENT_SHARE

    def _open(self) -> Iterator[int]:
        self._order = self._shuffled() if self._shuffled else None
        yield from range(-(-self._rows // self._batch_size))

    def refresh(self) -> None:
        self._table = _keras.dense_arrays(self.epochs.data_adapter)
        self._on_device = None

    def batch(self, item: int) -> Tree:
        span = slice(item * self._batch_size, (item + 1) * self._batch_size)
        rows = span if self._order is None else self._order[span]
        return map_arrays(lambda array: array[rows], self._table)

    def trial_block(self, sample: Tree, capacity: int) -> Block:
        rows = np.arange(capacity * self._batch_size) % self._rows
        return self._block(rows, capacity, capacity)

    def pack(self, items: Iterable[int], capacity: int) -> Iterator[Block | Tree]:
        numbers = list(items)
        full = [number for number in numbers if number < self._rows // self._batch_size]
        for start in range(0, len(full), capacity):
            count = min(capacity, len(full) - start)
            span = slice(full[start] * self._batch_size, (full[start] + count) * self._batch_size)
            rows = np.arange(span.start, span.stop) if self._order is None else self._order[span]
            yield self._block(rows, count, capacity)
        yield from map(self.batch, numbers[len(full) :])

    def _block(self, rows: Rows, count: int, capacity: int) -> Block:
        grid = rows.reshape(count, self._batch_size)
        if self.resident:
            if self._on_device is None:
                self._on_device = self._topology.upload(self._table)
            padded = np.zeros((capacity, self._batch_size), np.int32)
            padded[:count] = grid
            return Block(self._on_device, count, padded)

        def gather(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
            stack = np.zeros((capacity, self._batch_size, *array.shape[1:]), array.dtype)
            stack[:count] = array[grid]
            return stack

        return Block(map_arrays(gather, self._table), count)


@final
class _StreamFeed(Feed):
    """Anything that Keras's adapter reads batch by batch. Items are the batches."""

    def __init__(self, epochs: _keras.Epochs, passes: int, topology: Topology) -> None:
        super().__init__(epochs, passes)
        epochs.open = topology.batches(epochs.data_adapter)
        self._usual: Hashable = None
        self._unusual_ones: set[Hashable] = set()

    def refresh(self) -> None:
        pass

    def batch(self, item: Tree) -> Tree:
        return item

    def trial_block(self, sample: Tree, capacity: int) -> Block:
        return _stack(itertools.repeat(sample, capacity), capacity)

    def pack(self, items: Iterable[Tree], capacity: int) -> Iterator[Block | Tree]:
        for usual, run in itertools.groupby(items, self._is_usual):
            if not usual:
                yield from run
                continue
            for first in run:
                rest = itertools.islice(run, capacity - 1)  # noqa: B031
                yield _stack(itertools.chain([first], rest), capacity)

    def _is_usual(self, batch: Tree) -> bool:
        shapes = signature(batch)
        if self._usual is None and is_dense(batch):
            self._usual = shapes
        if shapes != self._usual and len(self._unusual_ones) < 2:
            self._unusual_ones.add(shapes)
        # A short last batch is normal. With more variety, blocks would be mostly padding.
        return shapes == self._usual and len(self._unusual_ones) < 2


def _stack(batches: Iterable[Tree], capacity: int) -> Block:
    """Copies each batch as it arrives, since a generator may reuse its buffers."""
    stacked, stacks, count = None, [], 0
    for count, batch in enumerate(batches, 1):
        if stacked is None:
            stacked = map_arrays(
                lambda array: np.zeros((capacity, *array.shape), np.asarray(array).dtype), batch
            )
            stacks = arrays_in(stacked)
        for stack, array in zip(stacks, arrays_in(batch), strict=True):
            stack[count - 1] = array
    return Block(stacked, count)
