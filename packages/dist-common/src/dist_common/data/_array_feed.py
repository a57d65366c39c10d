"""Dense arrays in memory, which can be batched in any way and kept on the device."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from .. import keras_api
from ..arrays import arrays_in, map_arrays, size_in_bytes
from ..contract import Block, Rows, Topology, Tree, is_out_of_memory
from ._agreed_arrays import AgreedArrays
from ._feed import BlockFeed
from ._residency import resident_budget, resident_feeds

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
class ArrayFeed(BlockFeed):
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
        super().__init__(epochs, passes)
        self._topology = topology
        self._agreed = AgreedArrays(topology.group)
        self._table = table if is_agreed else self._agreed.of(table)
        self._is_snapshot = False
        self._on_device: Tree = None
        self._rows = len(arrays_in(table)[0])
        self._batch_size: int = min(epochs.data_adapter.batch_size, self._rows)
        # Kept apart from the feed, which a reference cycle would keep on the device after a call.
        epochs.open = self._epoch = _Epoch(
            -(-self._rows // self._batch_size),
            topology.row_order(epochs.data_adapter) if shuffle else None,
        )

    def move_to_device(self) -> bool:
        # Residency pays only where the same rows are used again.
        reused = self._passes > 1 and self.expected_steps * self._batch_size > self._rows
        is_due = reused and self._on_device is None
        if is_due and size_in_bytes(self._table) <= resident_budget(self._topology):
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
        resident_feeds.add(self)

    def table(self) -> Tree:
        return self._table

    def refresh(self) -> None:
        if not self._topology.snapshots_arrays:
            table = keras_api.dense_arrays(self.epochs.data_adapter)
            self._table, self._on_device = self._agreed.of(table), None

    def snapshot(self) -> None:
        if not self._is_snapshot:
            self._table, self._is_snapshot = map_arrays(np.copy, self._table), True

    def batch(self, item: int) -> Tree:
        rows = self._rows_in(slice(item * self._batch_size, (item + 1) * self._batch_size))
        return map_arrays(lambda array: array[rows], self._table)

    def _rows_in(self, span: slice) -> Rows | slice:
        """Unshuffled rows stay a slice, which copies nothing."""
        return span if self._epoch.order is None else self._epoch.order[span]

    def trial_batch(self, sample: Tree) -> Tree:
        return map_arrays(lambda array: array[: self._batch_size], self._table)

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
        def stack(array: np.ndarray[Any, Any], rows: Rows | slice) -> np.ndarray[Any, Any]:
            if isinstance(rows, slice) and count == capacity:
                batches = array[rows]
            else:
                batches = _aligned((capacity * self._batch_size, *array.shape[1:]), array.dtype)
                _copy_rows(array, rows, batches[: count * self._batch_size])
            return batches.reshape(capacity, self._batch_size, *array.shape[1:])

        if not self.resident:
            return Block(map_arrays(lambda array: stack(array, rows), self._table), count)
        if self._on_device is None:
            self._upload()
        return Block(self._on_device, count, stack(np.r_[rows].astype(np.int32), slice(None)))


def _aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """Placed so that a CPU device can use it without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory.data, -memory.ctypes.data % _ALIGNMENT)


def _copy_rows(array: np.ndarray[Any, Any], rows: Rows | slice, out: np.ndarray[Any, Any]) -> None:
    # `take` needs no buffer in between, but would first copy all of an array that has gaps.
    if isinstance(rows, slice) or not (array.flags.c_contiguous and array.flags.aligned):
        out[:] = array[rows]
    else:
        array.take(rows, axis=0, out=out, mode="clip")
