"""The chief's ruling on calls that the ranks may make together or alone."""

from collections.abc import Callable
from typing import final


@final
class Offers:
    """A `count` is the number of exchanges that a rank has entered. The caller holds a lock."""

    def __init__(self, size: int, answer: Callable[[int, bool], None]) -> None:
        self._size = size
        self._answer = answer
        self._topics: dict[int, str] = {}
        # A refusal stands until the next exchange, or two loops could pair off by one.
        self._lowest_count = 0

    def add(self, rank: int, count: int, topic: str) -> None:
        if count < self._lowest_count:
            self._answer(rank, False)
            return
        self._topics[rank] = topic
        if len(set(self._topics.values())) > 1:
            self.decline_below(count + 1)
        elif len(self._topics) == self._size:
            self._settle(True)

    def withdraw(self, rank: int, count: int) -> None:
        if rank in self._topics:  # Otherwise its answer is on the way.
            self.decline_below(count + 1)

    def decline_below(self, count: int) -> None:
        if count > self._lowest_count:
            self._lowest_count = count
            self._settle(False)

    def start_afresh(self) -> None:
        self._settle(False)
        self._lowest_count = 0

    def _settle(self, together: bool) -> None:
        ranks, self._topics = self._topics, {}
        for rank in ranks:
            self._answer(rank, together)
