"""Input of which each process reads its own part."""

from collections.abc import Iterator
from typing import Any, final

import keras
import numpy as np

from .. import keras_api
from ..arrays import is_dense, map_arrays, row_count, short_digest, signature
from ..contract import LocalBatch, Rows, Topology, Tree
from ..ranks import transport
from ._reading import by_itself, next_batch
from ._stream_feed import StreamFeed


@final
class PerProcessFeed(StreamFeed):
    """A global batch is the processes' batches in rank order.

    Equal parts stay where they are. Unequal ones, as at the end of an epoch, are sent to all.
    """

    def __init__(self, epochs: keras_api.Epochs, passes: int, topology: Topology) -> None:
        super().__init__(epochs, passes, topology, lambda: self._join(iter(read())))
        self._group = topology.group
        self._devices = topology.placement.num_devices
        self._holders = topology.row_holders or range(self._group.size)
        #: The rank from which each row of each batch came.
        self._owners: list[Rows] = []
        lengths = self._group.gather(epochs.data_adapter.num_batches, "the opening of parts")
        is_empty = lengths[self._group.rank] == 0
        with by_itself():
            read = tuple if is_empty else topology.batches(epochs.data_adapter)
        epochs.set_length(None if None in lengths else max(length or 0 for length in lengths))

    def _join(self, source: Iterator[Tree]) -> Iterator[Tree | LocalBatch]:
        self._owners = []
        while True:
            batch = next_batch(source)
            own = (0, None) if batch is None else (row_count(batch), short_digest(signature(batch)))
            rows, shapes = zip(*self._group.gather(own, "the next batch"), strict=True)
            if not any(shapes):
                return
            if None in rows:
                raise ValueError(
                    "The arrays in a per_process batch differ in length, so the parts cannot be "
                    "joined. Give every array one entry per row."
                )
            if (
                len(set(shapes)) == 1
                and rows[0]
                and not rows[0] % self._devices
                and is_dense(batch)
            ):
                self._owners.append(np.repeat(self._holders, sum(rows) // len(self._holders)))
                yield LocalBatch(batch)
            else:
                self._owners.append(np.repeat(np.arange(len(rows)), rows))
                yield join_parts(transport.gather(self._group, batch, "an uneven batch"))

    def in_row_order(self, predictions: Tree) -> Tree:
        """All of rank 0's rows, then all of rank 1's, and so on."""
        order = np.argsort(np.concatenate(self._owners), kind="stable")
        return map_arrays(
            lambda a: a[order] if isinstance(a, np.ndarray) else keras.ops.take(a, order, axis=0),
            predictions,
        )

    def share(self, batch: Tree) -> Tree | LocalBatch:
        return batch


def join_parts(parts: list[Tree | None]) -> Tree:
    return map_arrays(_concatenate, *(part for part in parts if part is not None))


def _concatenate(*parts: Any) -> Any:
    if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
        raise ValueError(
            f"The processes' rows have different shapes in one step: {sorted(shapes)}. "
            "Pad per_process batches to the same length on every process."
        )
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    return keras.ops.concatenate(list(parts))
