"""Looks for the cheapest way of computing a step that fits. Each look costs a compilation."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import final

from ..contract import Need, Way

# Recomputing repeats the forward pass, a third of a step. Pieces that cost no more are taken.
_RECOMPUTING_WORK = 1.4
_MAX_ROUNDS = 2


@final
class Search:
    def __init__(
        self,
        need_of: Callable[[Way], Need | None],
        fits: Callable[[Way, Need], bool],
        limit: int,
        rows: int,
    ) -> None:
        """`rows` are those of one device."""
        self._need_of, self._fits, self._limit, self._rows = need_of, fits, limit, rows
        #: Of each way that has been looked at, and can be taken.
        self.needs: dict[Way, Need] = {}

    def best(self, spreads: Sequence[int], trains: bool, pinned: Way | None) -> Way | None:
        if pinned and pinned.spread in spreads:
            self._look(Way(spread=spreads[0]))
            if self._try(pinned):
                return pinned
        for spread in spreads:
            if self._try(whole := Way(spread=spread)):
                return whole
            if whole not in self.needs or self.needs[whole].fixed > self._limit:
                continue
            pieces = self._first(self._in_pieces(whole))
            is_cheap = pieces and self.work(pieces) <= _RECOMPUTING_WORK
            again = [Way(0, n + 1, spread) for n in range(_MAX_ROUNDS if trains else 0)]
            if found := [w for w in (pieces, None if is_cheap else self._first(again)) if w]:
                return min(found, key=self.work)
            if (
                again
                and again[0] in self.needs
                and (both := self._first(self._in_pieces(again[0])))
            ):
                return both
        if self._rows > 1:
            self._look(Way(rows=1, spread=spreads[-1]))  # For the error to tell.
        return None

    def work(self, way: Way) -> float:
        """Relative to the plain step's."""
        return self.needs[way].work / max(1, next(iter(self.needs.values())).work)

    def _look(self, way: Way) -> Need | None:
        if way not in self.needs and (need := self._need_of(way)):
            self.needs[way] = need
        return self.needs.get(way)

    def _try(self, way: Way) -> bool:
        return bool((need := self._look(way)) and self._fits(way, need))

    def _first(self, ways: Iterable[Way]) -> Way | None:
        return next(filter(self._try, ways), None)

    def _in_pieces(self, whole: Way) -> Iterator[Way]:
        """Ever smaller ones, on the line through the latest two needs."""
        rows, need = self._rows, self.needs[whole].peak
        per_row = (need - self.needs[whole].fixed) / max(1, rows)
        while rows > 1:
            room = rows - (need - self._limit) / max(1, per_row)
            fewer = _piece_size(max(1, min(int(room), rows // 2)), self._rows)
            yield (way := dataclasses.replace(whole, rows=fewer))
            if way not in self.needs:
                return
            per_row = (need - self.needs[way].peak) / (rows - fewer)
            rows, need = fewer, self.needs[way].peak


def _piece_size(most: int, rows: int) -> int:
    """It follows only large changes in free memory, and leaves no short piece if it can."""
    power = 1 << most.bit_length() - 1
    return next((size for size in range(power, power // 2, -1) if not rows % size), power)
