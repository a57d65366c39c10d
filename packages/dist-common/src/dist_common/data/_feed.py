"""A call's input, cut into epochs and packed for an executor."""

import collections
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, final

from .. import keras_api
from ..contract import Block, LocalBatch, Topology, Tree
from ._own_batches import RankBatches
from ._own_rows import divides, rows_of

# What is assumed of a stream that does not know its length.
_UNKNOWN_LENGTH = 256
#: So many batches of each pass reach every rank whole, since a run is told by them.
WHOLE_BATCHES = 2
#: Each has its first step, its last step, and the iterator to read from.
Executions = Iterator[tuple[int, int, Iterator[Any]]]


@final
class Round:
    """The batches between two visits to the callbacks, read as they are needed."""

    def __init__(self, executions: Executions) -> None:
        self._executions = executions
        self.last_step = -1
        self.executions = 0
        self.ran_out = False

    def __iter__(self) -> Iterator[Any]:
        for first_step, last_step, source in self._executions:
            self.ran_out = True
            for item in itertools.islice(source, last_step - first_step + 1):
                self.ran_out, self.last_step = False, last_step
                yield item
            if self.ran_out:
                return
            self.executions += 1


class Feed(ABC):
    """Its epochs yield items, which are cheap to pass over; `pack` turns them into work."""

    #: Whether blocks index a table on the device.
    resident = False

    def __init__(self, epochs: keras_api.Epochs, passes: int, topology: Topology) -> None:
        self.epochs = epochs
        self._topology = topology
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

    def skip(self, items: Iterable[Any]) -> Tree:
        """Passes over what an earlier run has trained on, and returns the first batch of it."""
        first = None
        for item in items:
            first = self.batch(item) if first is None else first
        return first

    def skip_steps(self, executions: Executions, count: int) -> Executions:
        """Returns what is left of an epoch after so many steps."""
        whole, rest = divmod(count, self.epochs.steps_per_execution)
        self.skip(Round(itertools.islice(executions, whole)))
        if rest and (execution := next(executions, None)):
            first_step, last_step, source = execution
            self.skip(itertools.islice(source, rest))
            return itertools.chain([(first_step + rest, last_step, source)], executions)
        return executions

    def replay_epoch(self, whole: bool = False) -> Tree:
        """Leaves the input as one epoch of training would, reading as little as that allows."""
        epochs = self.epochs
        executions = epochs.executions()
        # Where the next epoch starts the input over, it is enough to have opened it.
        starts_over = not epochs.steps_per_epoch and epochs.num_batches is not None
        left_over = keras_api.left_by_workers(epochs.data_adapter)
        is_partial = starts_over and not whole and not left_over
        read = Round(itertools.islice(executions, 1) if is_partial else executions)
        first = self.skip(read)
        if read.ran_out or (epochs.data_adapter.num_batches is None and starts_over):
            epochs.ran_out()
        else:
            collections.deque(executions, maxlen=0)
        if is_partial and left_over is not None:
            left_over.clear()  # Training would have used these up.
        return first

    def close(self) -> None:
        self.epochs.abandon()

    def table(self) -> Tree | None:
        """All rows, if they are dense arrays."""
        return None

    def refresh(self) -> None:  # noqa: B027
        """Picks up what a callback may have changed in place."""

    def snapshot(self) -> None:  # noqa: B027
        """From now on, misses what a callback changes in place."""

    def in_row_order(self, predictions: Tree) -> Tree:
        return predictions

    @abstractmethod
    def batch(self, item: Any) -> Tree:
        """With all rows, if this rank has them."""

    def share(self, batch: Tree) -> Tree | LocalBatch:
        """What this rank's executor needs of a batch."""
        group = self._topology.group
        if isinstance(batch, RankBatches) or not divides(batch, self._topology):
            return batch
        return rows_of(batch, group.rank, group.size)

    def work(self, item: Any) -> Tree | LocalBatch:
        return self.share(self.batch(item))

    def move_to_device(self, most: float = math.inf) -> bool:
        """Becomes resident, if that pays and fits, in `most` bytes too."""
        return False

    def leave_device(self) -> None:
        self.resident = False

    def trial_batch(self, sample: Tree) -> Tree:
        """The first of `trial_block`'s."""
        return sample

    @abstractmethod
    def trial_block(self, sample: Tree, capacity: int) -> Block:
        """A full block of the kind that `pack` makes, without reading any further."""

    @abstractmethod
    def pack(self, items: Iterable[Any], capacity: int) -> Iterator[Block | Tree]:
        """Blocks of the usual batches, and any other batch by itself, in order."""


def no_data() -> ValueError:
    return ValueError(
        "The input is empty: it has no rows or yields no batch. Check the paths, filters and "
        "splits that made it, and that a generator has not been used up."
    )
