"""Dense arrays in memory, which can be batched in any way and kept on the device."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from .. import keras_api
from ..arrays import Mapped, arrays_in, checksum, map_arrays, size_in_bytes
from ..contract import Block, LocalBatch, Rows, Topology, Tree, is_out_of_memory
from ._agreed_arrays import AgreedArrays
from ._feed import Feed
from ._own_rows import divides, own_span
from ._residency import resident_budget, resident_feeds
from ._tables import table_of

_ALIGNMENT = 64


@dataclass
class _Epoch:
    batches: int
    shuffled: Callable[[], Rows] | None
    #: That of the epoch being read.
    order: Rows | None = None

    def __call__(self) -> Iterator[int]:
        self.order = self.shuffled() if self.shuffled else None
        yield from range(self.batches)


@final
class ArrayFeed(Feed):
    """Items are batch numbers."""

    def __init__(
        self,
        epochs: keras_api.Epochs,
        passes: int,
        topology: Topology,
        table: Tree,
        shuffle: bool,
        is_agreed: bool = False,
    ) -> None:
        super().__init__(epochs, passes, topology)
        self._agreed = AgreedArrays(topology.group)
        self._table = table if is_agreed else self._agreed.of(table)
        self._is_snapshot = False
        self._on_device: Tree = None
        self._rows = len(arrays_in(table)[0])
        self._batch_size: int = min(epochs.data_adapter.batch_size, self._rows)
        self._is_mapped = any(isinstance(array, Mapped) for array in arrays_in(table))
        self._is_refreshed = False
        #: Of the arrays that are on the device, if a callback may change them.
        self._uploaded_sums: tuple[int, ...] | None = None
        #: This rank's rows of a full batch, if it takes no others.
        self._own: slice | None = None
        group = topology.group
        if group.size > 1 and divides(self._first_rows(), topology):
            self._own = own_span(self._batch_size, group.rank, group.size)
        # Kept apart from the feed, which a reference cycle would keep on the device after a call.
        epochs.open = self._epoch = _Epoch(
            -(-self._rows // self._batch_size),
            topology.row_order(epochs.data_adapter) if shuffle else None,
        )

    def move_to_device(self, most: float = math.inf) -> bool:
        # Residency pays only where the same rows are used again.
        reused = self._passes > 1 and self.expected_steps * self._batch_size > self._rows
        is_due = reused and self._on_device is None and not self._is_mapped
        if is_due and size_in_bytes(self._table) <= min(most, resident_budget(self._topology)):
            try:
                self._upload()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        fits = self._on_device is not None
        self.resident = self._topology.group.reduce(fits, all, "the opening of arrays")
        return self.resident

    def leave_device(self) -> None:
        self.resident, self._on_device = False, None

    def drop_copy(self) -> None:
        self._on_device = None

    def _upload(self) -> None:
        self._on_device = self._topology.upload(self._table)
        self._uploaded_sums = checksum(self._table) if self._is_refreshed else None
        resident_feeds.add(self)

    def table(self) -> Tree:
        return self._table

    def refresh(self) -> None:
        if self._topology.snapshots_arrays:
            return
        self._table = self._agreed.of(table_of(self.epochs.data_adapter))
        self._is_refreshed = True
        if self._on_device is not None and checksum(self._table) != self._uploaded_sums:
            self._on_device = None

    def snapshot(self) -> None:
        if not self._is_snapshot:
            self._table, self._is_snapshot = map_arrays(_copied, self._table), True

    def batch(self, item: int) -> Tree:
        return self._gather(slice(item * self._batch_size, (item + 1) * self._batch_size))

    def work(self, item: int) -> Tree | LocalBatch:
        start = item * self._batch_size
        if self._own is None or start + self._batch_size > self._rows:
            return self.batch(item)
        return LocalBatch(self._gather(slice(start + self._own.start, start + self._own.stop)))

    def _gather(self, span: slice) -> Tree:
        rows = self._rows_in(span)
        return map_arrays(lambda array: array[rows], self._table)

    def _first_rows(self) -> Tree:
        return map_arrays(lambda array: array[: self._batch_size], self._table)

    def _rows_in(self, span: slice) -> Rows | slice:
        """Unshuffled rows stay a slice, which copies nothing."""
        return span if self._epoch.order is None else self._epoch.order[span]

    def trial_batch(self, sample: Tree) -> Tree:
        return self.share(self._first_rows())

    def trial_block(self, sample: Tree, capacity: int) -> Block:
        rows = np.arange(capacity * self._batch_size) % self._rows
        return self._block(rows, capacity, capacity)

    def pack(self, items: Iterable[int], capacity: int) -> Iterator[Block | Tree]:
        numbers = list(items)
        full = [number for number in numbers if number < self._rows // self._batch_size]
        for start in range(0, len(full), capacity):
            count = min(capacity, len(full) - start)
            span = slice(full[start] * self._batch_size, (full[start] + count) * self._batch_size)
            yield self._block(self._rows_in(span), count, capacity)
        yield from map(self.batch, numbers[len(full) :])

    def _block(self, rows: Rows | slice, count: int, capacity: int) -> Block:
        if self.resident:
            if self._on_device is None:
                self._upload()
            indices = _stack(np.r_[rows].astype(np.int32), slice(None), count, capacity)
            return Block(self._on_device, count, indices)
        if self._own:
            rows = np.r_[rows].reshape(count, -1)[:, self._own].ravel()
        data = map_arrays(lambda array: _stack(array, rows, count, capacity), self._table)
        return Block(LocalBatch(data) if self._own else data, count)


def _copied(array: Any) -> Any:
    return array if isinstance(array, Mapped) else np.copy(array)


def _stack(array: Any, rows: Rows | slice, count: int, capacity: int) -> np.ndarray[Any, Any]:
    """The rows as `count` batches, and room for more."""
    size = len(range(len(array))[rows] if isinstance(rows, slice) else rows) // count
    if isinstance(rows, slice) and count == capacity:
        batches: np.ndarray[Any, Any] = array[rows]
    else:
        batches = _aligned((capacity * size, *array.shape[1:]), array.dtype)
        _copy_rows(array, rows, batches[: count * size])
    return batches.reshape(capacity, size, *array.shape[1:])


def _aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """Placed so that a CPU device can use it without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory.data, -memory.ctypes.data % _ALIGNMENT)


def _copy_rows(array: Any, rows: Rows | slice, out: np.ndarray[Any, Any]) -> None:
    # `take` needs no buffer in between, but would first copy all of an array that has gaps.
    is_packed = isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.aligned
    if isinstance(rows, slice) or not is_packed:
        out[:] = array[rows]
    else:
        array.take(rows, axis=0, out=out, mode="clip")
