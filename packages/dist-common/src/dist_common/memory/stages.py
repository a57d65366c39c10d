"""Orders a step whose rows are computed in parts, whether one after another or on many devices.

A *local* operation is computed for each part. A *total* combines the parts' results, by a sum or by
joining their rows. All else is computed once. A loss per row thus takes one loop over the parts,
which sums their gradients. A loss on all rows takes a second, and so does each batch statistic.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)

# More repetition than this would take too long to compile and to run.
_MAX_REPETITION = 12


class CannotSplitError(Exception):
    """The step cannot be computed in pieces."""


@dataclass
class Stage(Generic[T]):
    #: What is computed once, ahead of the loop.
    once: list[T] = field(default_factory=list)
    #: What the loop computes for each part. Another stage may have computed it before.
    body: list[T] = field(default_factory=list)
    totals: list[T] = field(default_factory=list)


def in_stages(
    sources: Mapping[T, Sequence[T]],
    totals: Collection[T],
    local: Collection[T] = (),
    work: Callable[[T], float] = lambda _: 1,
) -> list[Stage[T]]:
    """`sources` lists each operation after its own, of which only a total's or a local one's may
    be local. There are as few loops as can be, and one more stage that has none."""

    def levels(chosen: Mapping[T, int]) -> dict[T, int]:
        found: dict[T, int] = {}
        for node, inputs in sources.items():
            found[node] = max([chosen.get(node, 0), *(found[s] + (s in totals) for s in inputs)])
        return found

    earliest = levels({})
    bodies: list[set[T]] = [
        set() for _ in range(1 + max(map(earliest.__getitem__, totals), default=-1))
    ]

    def lacking(total: T, loop: int) -> set[T]:
        found, waiting = set(), list(sources[total])
        while waiting:
            if (node := waiting.pop()) in local and node not in bodies[loop] and node not in found:
                found.add(node)
                waiting += sources[node]
        return found

    def place_totals(choose: Callable[[T, range], int]) -> dict[T, int]:
        latest, chosen = dict.fromkeys(sources, len(bodies)), {}
        for node in reversed(list(sources)):
            if node in totals:
                latest[node] = chosen[node] = choose(node, range(earliest[node], latest[node]))
            for source in sources[node]:
                latest[source] = min(latest[source], latest[node])
        return chosen

    def fill_if_forced(total: T, loops: range) -> int:
        if len(loops) == 1:
            bodies[loops[0]] |= lacking(total, loops[0])
        return loops[-1]

    def fill_cheapest(total: T, loops: range) -> int:
        loop = min(reversed(loops), key=lambda loop: sum(map(work, lacking(total, loop))))
        bodies[loop] |= lacking(total, loop)
        return loop

    place_totals(fill_if_forced)
    if sum(work(node) for body in bodies for node in body) > _MAX_REPETITION * sum(
        map(work, local)
    ):
        raise CannotSplitError("it mixes the rows too often")
    stages: list[Stage[T]] = [Stage() for _ in range(len(bodies) + 1)]
    for node, level in levels(place_totals(fill_cheapest)).items():
        if node not in local:
            (stages[level].totals if node in totals else stages[level].once).append(node)
    for stage, body in zip(stages, bodies, strict=False):
        stage.body = [node for node in sources if node in body]
    return stages
