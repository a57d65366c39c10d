"""A call's input, cut into epochs and packed for an executor."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from .._contract import Block, Tree
from . import _keras

# What is assumed of a stream that does not know its length.
_UNKNOWN_LENGTH = 256


class Feed(ABC):
    """Its epochs yield items, which are cheap to pass over; `pack` turns them into work."""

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

    def refresh(self) -> None:  # noqa: B027
        """Picks up what a callback may have changed in place."""

    def in_row_order(self, predictions: Tree) -> Tree:
        return predictions

    @abstractmethod
    def batch(self, item: Any) -> Tree: ...


class BlockFeed(Feed):
    """Its batches can be packed into blocks, and tried out in a rehearsal."""

    #: Whether blocks index a table on the device.
    resident = False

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
