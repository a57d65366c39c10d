"""A traced step, as far as its use of memory goes."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

#: A product does about so many multiplications in the time that it takes to write one number.
PRODUCT_SPEED = 32


@dataclass(eq=False)
class Node:
    #: The backend's own.
    operation: Any
    inputs: Sequence["Node"]
    #: Of its results, in bytes.
    size: int = 0
    #: Whether computing it once more gives the same, and has no other effect.
    is_pure: bool = False
    #: Whether its result is its first input's memory.
    is_view: bool = False
    #: The bytes that it needs only while it runs.
    scratch: int = 0
    #: For a recomputation, what has to be done before it begins.
    after: "Node | None" = None


def last_uses(nodes: Sequence[Node], results: Iterable[Node]) -> dict[Node, int]:
    last = {node: place for place, node in enumerate(nodes)}
    for place, node in enumerate(nodes):
        last.update(dict.fromkeys(node.inputs, place))
    return last | dict.fromkeys(results, len(nodes))


def bytes_in_use(nodes: Sequence[Node], results: Iterable[Node]) -> list[int]:
    """During each node, if they run in this order and each result goes after its last use."""
    last, changes = last_uses(nodes, results), [0] * (len(nodes) + 2)
    for place, node in reversed(list(enumerate(nodes))):
        if node.is_view and node.inputs:
            last[node.inputs[0]] = max(last[node.inputs[0]], last[node])
        elif not node.is_view:
            changes[place] += node.size
            changes[last[node] + 1] -= node.size
    return [held + n.scratch for held, n in zip(itertools.accumulate(changes), nodes, strict=False)]


def peak(nodes: Sequence[Node], results: Iterable[Node]) -> int:
    return max(bytes_in_use(nodes, results), default=0)
