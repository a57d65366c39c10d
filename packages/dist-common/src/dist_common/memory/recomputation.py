"""Drops what a step would hold for its backward pass, and computes it again when it is due.

What leads up to the peak of memory is cut into segments. Only the values that pass from one to the
next are kept. Nothing but pure operations is repeated, so random layers draw the same again, and no
state is updated twice.
"""

import bisect
import dataclasses
import itertools
from collections.abc import Collection, Sequence

from .graph import Node, bytes_in_use, last_uses, peak

_SEGMENT_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# A value so many times smaller than the largest is kept, such as a layer's statistics.
_SMALL = 64


def with_recomputation(
    nodes: Sequence[Node], results: Sequence[Node], rounds: int
) -> tuple[Sequence[Node], Sequence[Node]]:
    """The new order, and what has become of `results`. Each round lowers the highest peak."""
    for _ in range(rounds if nodes else 0):
        in_use = bytes_in_use(nodes, results)
        top, last = in_use.index(max(in_use)), last_uses(nodes, results)
        held = [node.size * (last[node] > top) for node in nodes[: top + 1]]
        options = [
            _rebuilt(nodes, results, top, _dropped(nodes[: top + 1], held, count) - {*results})
            for count in _SEGMENT_COUNTS
        ]
        nodes, results = min([(nodes, results), *options], key=lambda option: peak(*option))
    return nodes, results


def _dropped(forward: Sequence[Node], held: list[int], segments: int) -> set[Node]:
    cuts, last, small = _cuts(forward, held, segments), last_uses(forward, ()), max(held) / _SMALL
    return {
        node
        for place, node in enumerate(forward[: cuts[-1] + 1])
        if node.is_pure
        and node.size > small
        and bisect.bisect_left(cuts, place) == bisect.bisect_left(cuts, last[node])
    }


def _cuts(forward: Sequence[Node], held: list[int], segments: int) -> list[int]:
    """The last place of each segment but the last: near an even share, where the least passes."""
    last, changes = last_uses(forward, ()), [0] * len(forward)
    for place, node in enumerate(forward):
        changes[place] += node.size
        changes[last[node]] -= node.size
    passing, total = list(itertools.accumulate(changes)), list(itertools.accumulate(held))
    cuts = []
    for index in range(1, segments):
        low, even, high = (total[-1] * (index + shift) / segments for shift in (-0.5, 0, 0.5))
        near = range(bisect.bisect_left(total, low), bisect.bisect_left(total, high) + 1)
        cuts.append(min((passing[p], abs(total[p] - even), p) for p in near)[-1])
    return sorted(cuts)


def _rebuilt(
    nodes: Sequence[Node], results: Sequence[Node], top: int, dropped: Collection[Node]
) -> tuple[list[Node], list[Node]]:
    last, order = last_uses(nodes, results), list(nodes[: top + 1])
    place_of = {node: place for place, node in enumerate(nodes)}
    #: What stands for a node from the peak on.
    now: dict[Node, Node] = {}
    depth: dict[Node, int] = {}
    waiting: list[Node] = []

    def add(node: Node, after: Node | None) -> None:
        inputs = [now.get(source, source) for source in node.inputs]
        now[node] = dataclasses.replace(node, inputs=inputs, after=after)
        order.append(now[node])

    for place, node in enumerate(nodes):
        depth[node] = 1 + max((depth.get(source, 0) for source in node.inputs), default=0)
        if place > top:
            if missing := _missing(node, dropped, now):
                # The deepest value that is still needed is where the backward pass has got to.
                waiting = [other for other in waiting if last[other] >= place]
                front = max(waiting, key=depth.__getitem__, default=None)
                for source in sorted(missing, key=place_of.__getitem__):
                    add(source, front and now.get(front, front))
            add(node, node.after and now.get(node.after, node.after))
        if node.size and node not in dropped:
            waiting.append(node)
    return order, [now.get(node, node) for node in results]


def _missing(node: Node, dropped: Collection[Node], present: Collection[Node]) -> set[Node]:
    found, waiting = set(), list(node.inputs)
    while waiting:
        if (source := waiting.pop()) in dropped and source not in present and source not in found:
            found.add(source)
            waiting += source.inputs
    return found
