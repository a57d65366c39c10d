"""The ranks make the batches of a Grain `MapDataset` in turns. Each depends on its index alone."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, final

import numpy as np

from ..arrays import arrays_in, digest
from ..contract import LocalBatch, Topology, Tree
from ..ranks import transport
from ._feed import WHOLE_BATCHES
from ._own_rows import for_each_rank
from ._reading import by_itself, next_batch


def is_map_dataset(x: Any) -> bool:
    return "grain" in sys.modules and isinstance(x, sys.modules["grain"].MapDataset)


@final
class GrainShares:
    """Opens a pass. `by_chief` opens one that the chief reads for all, which is always right."""

    def __init__(
        self, dataset: Any, topology: Topology, by_chief: Callable[[], Iterable[Tree]]
    ) -> None:
        self._dataset, self._topology, self._by_chief = dataset, topology, by_chief
        found = topology.group.gather(self._evidence(), "the trial of the dataset")
        self._is_shared = None not in found and len(set(found)) == 1

    def _evidence(self) -> tuple[Any, ...] | None:
        """None if a batch is not plain numbers, or comes out otherwise when it is made again."""
        if (length := len(self._dataset)) < self._topology.group.size:
            return None
        with by_itself():
            batches = [self._dataset[index] for index in (0, min(length, 1 << 20) - 1, 0)]
        if not all(type(a) is np.ndarray and a.dtype.kind in "biuf" for a in arrays_in(batches)):
            return None
        first, last, again = map(digest, batches)
        return (length, first, last) if first == again and batches[0] is not None else None

    def __call__(self) -> Iterable[Tree | LocalBatch]:
        return self._in_turns() if self._is_shared else self._by_chief()

    def _in_turns(self) -> Iterator[Tree | LocalBatch]:
        group, given = self._topology.group, 0
        # Grain's own threads read ahead. A batch that a filter has dropped keeps its turn.
        own = iter(self._dataset[group.rank :: group.size].to_iter_dataset(allow_nones=True))
        for _ in range(0, len(self._dataset), group.size):
            batch = next_batch(own)
            is_whole = given < WHOLE_BATCHES
            parts = [batch] * group.size if is_whole else for_each_rank(batch, self._topology)
            for part in transport.exchange(group, parts, "the next batches"):
                if part is not None:
                    given += 1
                    yield part
