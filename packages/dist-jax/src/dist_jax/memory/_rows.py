"""Follows the batch's rows through a graph, and finds the operations that can take some of them.

Each finding holds by its primitive's own rule, so a step cannot be misjudged: at worst, an
operation is computed on all rows.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import final

from dist_common.memory.graph import Node

from .. import keras_api
from ._axes import Split, splits_of
from ._graph import Graph, Value, is_zero, operands, results_of

Axis = tuple[Value, int]
#: How a value inside a loop differs between pieces: by rows along an axis, as a term of a sum, or
#: not at all.
Form = int | str
SAME = "same"
# With sums in all their operands, they give a sum.
_LINEAR = {"add", "add_any", "broadcast_in_dim", "concatenate", "copy", "neg", "pad"}
_LINEAR |= {"reduce_sum", "reshape", "sharding_constraint", "squeeze", "sub", "transpose"}
# A number or two per row is not worth a loop of its own.
_SMALL_ROW_BYTES = 8


@final
class Rows:
    def __init__(self, graph: Graph, batch: Iterable[Node], count: int) -> None:
        self._count = count
        self._parents: dict[Axis, Axis] = {}
        self._options: dict[Node, list[Split]] = {}
        self._link_graph(graph)
        given = (Value(node, 0) for node in batch)
        self._batch = {self._root((value, 0)) for value in given if value.shape[:1] == (count,)}
        #: For each operation that is computed in pieces, those in loops included.
        self.splits: dict[Node, Split] = {}
        for node in graph.nodes:
            follows = any(self.axis_of(value) is not None for value in operands(node))
            if (split := self._split_of(node)) and (
                follows or node.size > _SMALL_ROW_BYTES * count
            ):
                self.splits[node] = split

    def axis_of(self, value: Value) -> int | None:
        """Along which it is computed in pieces."""
        form = self.splits[value.node].outputs[value.slot] if value.node in self.splits else None
        return None if isinstance(form, str) else form

    def _root(self, axis: Axis) -> Axis:
        while (parent := self._parents.get(axis, axis)) != axis:
            self._parents[axis] = self._parents.get(parent, parent)
            axis = parent
        return axis

    def _link(self, axes: Sequence[Axis]) -> None:
        for axis in axes[1:]:
            self._parents[self._root(axis)] = self._root(axes[0])

    def _link_graph(self, graph: Graph) -> None:
        for node in graph.nodes:
            self._options[node] = splits_of(node)
            for split in self._options[node]:
                self._link(_axes_in(node, split))
            if node.operation.body:
                self._link_graph(node.operation.body)
                for outer, inner, shift in _passages(node):
                    for axis in range(len(inner.shape)):
                        self._link([(outer, axis + shift), (inner, axis)])

    def _holds_rows(self, axis: Axis) -> bool:
        size = axis[0].shape[axis[1]]
        return size > 0 and not size % self._count and self._root(axis) in self._batch

    def _split_of(self, node: Node) -> Split | None:
        if node.operation.body:
            return self._split_of_scan(node) if node.is_pure else None
        found = [s for s in self._options[node] if all(map(self._holds_rows, _axes_in(node, s)))]
        # With two, as in the similarities of all pairs, each row needs the others.
        return found[0] if len(found) == 1 else None

    def _split_of_scan(self, node: Node) -> Split | None:
        body, outer = node.operation.body, operands(node)
        fixed, carried = keras_api.scan_counts(node.operation.equation)
        forms: list[Form] = []
        for value in (Value(argument, 0) for argument in body.arguments):
            axes = [axis for axis in range(len(value.shape)) if self._holds_rows((value, axis))]
            forms.append(axes[0] if len(axes) == 1 else SAME)
        if all(form == SAME for form in forms):
            return None
        for place in range(fixed, fixed + carried):
            # A gradient is carried as a sum, to which each piece adds its own terms.
            is_float = "float" in outer[place].aval.dtype.name
            if forms[place] == SAME and is_float and is_zero(outer[place]):
                forms[place] = "add"
        ends = self._forms_of_results(body, forms)
        if ends is None or not all(map(_can_follow, forms[fixed : fixed + carried], ends)):
            return None
        inputs = [
            None if isinstance(f, str) else f + (i >= fixed + carried) for i, f in enumerate(forms)
        ]
        stacked = (form if isinstance(form, str) else form + 1 for form in ends[carried:])
        return Split(inputs, [*forms[fixed : fixed + carried], *stacked])

    def _forms_of_results(self, body: Graph, given: Sequence[Form]) -> list[Form] | None:
        """None if the body needs the other pieces."""
        forms = {Value(node, 0): form for node, form in zip(body.arguments, given, strict=True)}
        for node in body.nodes:
            inputs, split = operands(node), self._split_of(node)
            found = [forms[value] for value in inputs]
            self.splits.pop(node, None)
            if split and all(
                f in (SAME, axis) for f, axis in zip(found, split.inputs, strict=True)
            ):
                self.splits[node], made = split, split.outputs
            elif all(form == SAME for form in found):
                made = [SAME] * len(node.operation.avals)
            elif node.operation.name in _LINEAR and all(
                forms[v] == "add" or is_zero(v) for v in inputs
            ):
                made = ["add"]
            else:
                return None
            forms.update(zip(results_of(node), made, strict=True))
        return [forms[value] for value in body.results]


def _can_follow(before: Form, after: Form) -> bool:
    """In what a loop carries. Rows can be cut from a value that all pieces share."""
    return after == before or (after == SAME and not isinstance(before, str))


def _axes_in(node: Node, split: Split) -> list[Axis]:
    pairs = zip([*operands(node), *results_of(node)], [*split.inputs, *split.outputs], strict=True)
    return [(value, int(axis)) for value, axis in pairs if not isinstance(axis, str | None)]


def _passages(scan: Node) -> Iterator[tuple[Value, Value, int]]:
    """Each value outside, the one that it is inside, and by how much their axes are shifted."""
    body, (fixed, carried) = scan.operation.body, keras_api.scan_counts(scan.operation.equation)
    arguments = [Value(node, 0) for node in body.arguments]
    for place, (outer, inner) in enumerate(zip(operands(scan), arguments, strict=True)):
        yield outer, inner, int(place >= fixed + carried)
    for place, (outer, inner) in enumerate(zip(results_of(scan), body.results, strict=True)):
        yield outer, inner, int(place >= carried)
        if place < carried:
            yield outer, arguments[fixed + place], 0
