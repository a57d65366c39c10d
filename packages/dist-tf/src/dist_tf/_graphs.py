"""What a traced function's graph says about how it may be run."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from dist_common import Tree
from dist_common.training import arrays_in

from . import _keras

# Stateful operations whose only lasting effect, if any, is on variables.
_REVERSIBLE = (
    "Assert",
    "Assign",
    "Case",
    "CheckNumerics",
    "Collective",
    "Cudnn",
    "If",
    "LookupTableFind",
    "LookupTableSize",
    "Nccl",
    "ReadVariable",
    "Resource",
    "RngReadAndSkip",
    "StatefulPartitionedCall",
    "StatelessRandom",
    "TPU",
    "Var",
    "While",
)


def operation_types(function: Any) -> Counter[str]:
    graph = function.graph.as_graph_def()
    bodies = [graph.node, *(inner.node_def for inner in graph.library.function)]
    return Counter(node.op for body in bodies for node in body)


def has_side_effects(operations: Iterable[str]) -> bool:
    """Such as Python callbacks, prints, summaries and `tf.random`'s hidden counters."""
    return any(_keras.is_stateful(name) and not name.startswith(_REVERSIBLE) for name in operations)


def has_fixed_shapes(results: Tree, any_rows: bool) -> bool:
    """Whether a loop can carry these results from step to step."""
    return all(
        isinstance(result, tf.Tensor)
        and result.shape.rank is not None
        and None not in result.shape.as_list()[int(any_rows) :]
        for result in arrays_in(results)
    )
