"""Estimates the memory and the arithmetic of a traced step, from the shapes in its graph."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import tensorflow as tf
from dist_common.arrays import arrays_in
from dist_common.contract import Tree
from dist_common.memory.graph import PRODUCT_SPEED, Node, peak

from .. import keras_api

_VIEWS = {
    "EnsureShape",
    "ExpandDims",
    "Identity",
    "IdentityN",
    "Reshape",
    "Squeeze",
    "StopGradient",
}
# Their results are counted with the state and the batch.
_GIVEN = {"Placeholder", "ReadVariableOp"}
_LOOPS = "StatelessWhile", "While"
#: Each with the place of the entry among its inputs.
_APPENDING = {"TensorListPushBack": 1, "TensorListSetItem": 2}


@dataclass(frozen=True)
class Sizes:
    """What is taken for a length that the trace has left open."""

    rows: int
    #: The batch's longest other axis.
    longest: int

    @classmethod
    def of(cls, batch: Tree, rows: int | None = None) -> Self:
        shapes = [[n or 1 for n in array.shape] or [1] for array in arrays_in(batch)]
        longest = max((n for shape in shapes for n in shape[1:]), default=1)
        return cls(rows or max(shape[0] for shape in shapes), longest)

    def numbers_in(self, tensor: Any) -> int:
        shape = tensor.shape
        if shape.rank is not None and (shape.is_fully_defined() or tensor.op.type not in _VIEWS):
            guesses = iter([self.rows, *[self.longest] * shape.rank])
            return math.prod(next(guesses) if n is None else n for n in shape)
        # As many as in the nearest input whose rank is known.
        while tensor.op.inputs and (tensor := tensor.op.inputs[0]).shape.rank is None:
            pass
        return 1 if tensor.shape.rank is None else self.numbers_in(tensor)

    def bytes_of(self, operation: Any) -> int:
        if operation.type in _GIVEN:
            return 0
        if operation.type in _LOOPS:  # What it carries stays in place, but its lists grow.
            inner = (op for body in _bodies(operation) for op in body.get_operations())
            entries = (op.inputs[_APPENDING[op.type]] for op in inner if op.type in _APPENDING)
            return self.turns(operation) * sum(map(self._tensor_bytes, entries))
        return sum(map(self._tensor_bytes, operation.outputs))

    def _tensor_bytes(self, tensor: Any) -> int:
        is_plain = tensor.dtype.is_numeric or tensor.dtype.is_bool
        return self.numbers_in(tensor) * int(tensor.dtype.size) if is_plain else 0

    def turns(self, operation: Any) -> int:
        if operation.type not in _LOOPS:
            return 1
        most = tf.get_static_value(operation.inputs[1])
        return self.longest if most is None or most < 0 else int(most)

    def node(self, item: Any, inputs: Sequence[Node], is_pure: bool = False) -> Node:
        scratch = max((self.peak(body) for body in _bodies(item)), default=0)
        return Node(item, inputs, self.bytes_of(item), is_pure, item.type in _VIEWS, scratch)

    def peak(self, graph: Any, elsewhere: Iterable[str] = ()) -> int:
        """Without the operations on the devices `elsewhere`."""
        nodes: dict[Any, Node] = {}
        for op in graph.get_operations():
            if not op.device.endswith((*elsewhere,)):
                nodes[op] = self.node(op, [nodes[t.op] for t in op.inputs if t.op in nodes])
        return peak([*nodes.values()], [nodes[t.op] for t in graph.outputs if t.op in nodes])

    def most_bytes(self, graph: Any) -> int:
        """As if nothing were ever freed."""
        operations = graph.get_operations()
        inner = (body for op in operations for body in _bodies(op))
        return sum(map(self.bytes_of, operations)) + sum(map(self.most_bytes, inner))

    def work(self, operation: Any) -> float:
        if bodies := _bodies(operation):
            inner = (op for body in bodies for op in body.get_operations())
            return self.turns(operation) * sum(map(self.work, inner))
        if operation.type in _VIEWS or operation.type in _GIVEN:
            return 0
        numbers = sum(map(self.numbers_in, operation.outputs))
        return numbers + self._multiplications(operation) / PRODUCT_SPEED

    def _multiplications(self, operation: Any) -> float:
        """Exact for one pair of matrices, and near enough for the rest."""
        if not operation.type.startswith(("BatchMatMul", "Conv", "Depthwise", "Einsum", "MatMul")):
            return 0
        arrays = [t for t in (*operation.inputs, *operation.outputs) if t.dtype.is_floating]
        return math.sqrt(math.prod(map(self.numbers_in, arrays[:3])))


def _bodies(operation: Any) -> list[Any]:
    is_call = operation.type.endswith(("Case", "If", "PartitionedCall", "While"))
    return keras_api.called_graphs(operation) if is_call else []
