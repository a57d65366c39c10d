"""Runs a function in an order that drops activations, and computes them again."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from dist_common.contract import Tree
from dist_common.memory.graph import Node
from dist_common.memory.recomputation import with_recomputation

from ._graph import compute, operands, traced


def recomputed(function: Callable[..., Tree], rounds: int, *arguments: Tree) -> Tree:
    if not rounds:
        return function(*arguments)
    graph, structure = traced(function, *arguments)
    nodes, ends = with_recomputation(graph.nodes, [value.node for value in graph.results], rounds)
    leaves = ([leaf] for leaf in jax.tree.leaves(arguments))
    values: dict[Node, Sequence[Any]] = dict(zip(graph.arguments, leaves, strict=True))
    for node in nodes:
        inputs = [values[source][slot] for source, slot in operands(node)]
        # Without a barrier, XLA would merge it with the first computation, or do it too early.
        kept = [
            place
            for place, (source, _) in enumerate(operands(node))
            if source.after is not node.after and isinstance(inputs[place], jax.core.Tracer)
        ]
        if node.after and kept:
            held, values[node.after] = jax.lax.optimization_barrier(
                ([inputs[place] for place in kept], values[node.after])
            )
            for place, value in zip(kept, held, strict=True):
                inputs[place] = value
        values[node] = compute(node, inputs)
    pairs = zip(ends, graph.results, strict=True)
    return jax.tree.unflatten(structure, [values[end][value.slot] for end, value in pairs])
