"""Input that Keras's adapters read batch by batch."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np

from .. import keras_api
from ..arrays import arrays_in, is_dense, map_arrays, row_count, signature
from ..contract import Block, Topology, Tree, own_rows
from ._feed import Feed
from ._own_batches import RankBatches


class StreamFeed(Feed):
    """Items are the batches."""

    def __init__(
        self,
        epochs: keras_api.Epochs,
        passes: int,
        topology: Topology,
        open_pass: Callable[[], Iterable[Tree]],
    ) -> None:
        super().__init__(epochs, passes, topology)
        epochs.open = open_pass
        self._usual: Hashable = None
        self._unusual_ones: set[Hashable] = set()

    def peek(self) -> Tree:
        first = super().peek()
        return first.batches[0] if isinstance(first, RankBatches) else own_rows(first)

    def batch(self, item: Tree) -> Tree:
        return item

    def skip(self, items: Iterable[Tree]) -> Tree:
        # Which batches go into blocks depends on the shapes seen before.
        runs = itertools.groupby(items, lambda item: self._is_usual(self.share(item)))
        return super().skip(item for _, run in runs for item in run)

    def trial_block(self, sample: Tree, capacity: int) -> Block:
        return _stack(itertools.repeat(sample, capacity), capacity)

    def pack(self, items: Iterable[Tree], capacity: int) -> Iterator[Block | Tree]:
        for usual, run in itertools.groupby(map(self.share, items), self._is_usual):
            if not usual:
                yield from run
                continue
            for first in run:
                rest = itertools.islice(run, capacity - 1)  # noqa: B031
                yield _stack(itertools.chain([first], rest), capacity)

    def _is_usual(self, batch: Tree) -> bool:
        if isinstance(batch, RankBatches):
            return False
        shapes = signature(batch)
        if self._usual is None and row_count(batch) and is_dense(batch):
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
