"""A global stream: two readers need not see the same order, so the chief reads for all."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, final

from ..arrays import digest
from ..contract import LocalBatch, Topology, Tree
from ..ranks import transport
from ..reporting import meter
from ._differences import accept_chiefs
from ._feed import WHOLE_BATCHES
from ._own_rows import for_each_rank
from ._reading import next_batch
from ._seeking import is_seeking

_CALL = "the next batch"
#: Streams that keep a position. The chief's has moved on, so they cannot be compared again.
_compared: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def was_compared(stream: Any) -> bool:
    return id(stream) in _compared


@final
class Relay:
    """Opens a pass. In the first, each rank compares its own first batch with the chief's."""

    def __init__(
        self,
        open_pass: Callable[[], Iterable[Tree]],
        topology: Topology,
        compares: bool,
        length: int | None,
        keeps_position: Any | None,
    ) -> None:
        self._open_pass = open_pass
        self._topology, self._group = topology, topology.group
        self._compares = compares
        self._length = length
        self._keeps_position = keeps_position

    def __call__(self) -> Iterator[Tree]:
        # Every rank opens its own, which keeps seeded reshuffles in step.
        return self._relay(iter(self._open_pass()))

    def _relay(self, source: Iterator[Tree]) -> Iterator[Tree | LocalBatch]:
        group = self._group
        batch = next_batch(source) if self._compares or not group.rank else None
        if self._compares:
            self._compare(batch, source)
        if group.rank:
            source, batch = iter(()), None
        meter().tally.has_one_reader = True
        own = None
        for position in itertools.count():
            batch = next_batch(source) if position else batch
            if position < WHOLE_BATCHES:
                own = transport.broadcast(group, batch, _CALL)
            elif not is_seeking.get() or position == self._length:
                own = transport.exchange(group, for_each_rank(batch, self._topology), _CALL)[0]
            if own is None:
                return
            yield own

    def _compare(self, first: Tree | None, source: Iterator[Tree]) -> None:
        own = None if first is None else digest(first)
        chiefs, *others = self._group.gather(own, "the first batch")
        if chiefs is not None and any(other != chiefs for other in others):
            rest = map(next_batch, itertools.repeat(source))
            batches = itertools.takewhile(lambda b: b is not None, itertools.chain([first], rest))
            accept_chiefs(first, batches, self._group, self._length is None)
        self._compares = False
        if self._keeps_position is not None:
            _compared[id(self._keeps_position)] = self._keeps_position
