"""Runs a step in loops over pieces of its rows."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, final

import jax
import jax.numpy as jnp
from dist_common.arrays import row_count
from dist_common.contract import Tree, Way
from dist_common.memory.graph import Node
from dist_common.memory.stages import Stage, in_stages

from .. import keras_api
from . import _draws
from ._graph import Graph, Value, compute, operands, results_of, traced, work_in
from ._recomputed import recomputed
from ._rows import SAME, Rows

_COMBINE = {"max": jnp.maximum, "min": jnp.minimum, "and": jnp.bitwise_and, "or": jnp.bitwise_or}
_COMBINE |= {SAME: lambda total, part: part}  # type: ignore[dict-item]


def in_pieces(step: Callable[..., Tree], way: Way, replicas: int, state: Tree, batch: Tree) -> Tree:
    count = row_count(batch) or 0
    if not way.rows or count <= way.rows * replicas:
        return recomputed(step, way.recomputes, state, batch)
    graph, structure = traced(step, state, batch)
    rows = Rows(graph, graph.arguments[len(jax.tree.leaves(state)) :], count)
    # Each device's own rows are cut, so that none has to move.
    devices = 1 if count % replicas else replicas
    first = _Piece(count, devices, 0, way.rows * replicas // devices)
    given = zip(graph.arguments, jax.tree.leaves((state, batch)), strict=True)
    whole = {Value(node, 0): leaf for node, leaf in given}
    for stage in _stages(graph, rows):
        for node in stage.once:
            if node not in graph.arguments:
                made = compute(node, [whole[value] for value in operands(node)])
                whole.update(zip(results_of(node), made, strict=True))
        if stage.totals:
            totals = _Loop(stage, rows, whole, way.recomputes).run(first)
            whole.update(zip(stage.totals, totals, strict=True))
    return jax.tree.unflatten(structure, [whole[value] for value in graph.results])


def _stages(graph: Graph, rows: Rows) -> list[Stage[Any]]:
    """Their operations are nodes, and their totals are values."""
    sources: dict[Any, list[Any]] = {node: [] for node in graph.arguments}

    def source_of(value: Value, axis: int | None) -> Any:
        if value.node not in rows.splits or (axis is not None and rows.axis_of(value) == axis):
            return value.node
        sources.setdefault(value, [value.node])
        return value

    for node in graph.nodes:
        inputs = operands(node)
        axes = rows.splits[node].inputs if node in rows.splits else [None] * len(inputs)
        sources[node] = [*map(source_of, inputs, axes), *node.inputs[len(inputs) :]]
    for value in graph.results:
        source_of(value, None)
    totals = {value for value in sources if isinstance(value, Value)}
    work = {n: work_in(n.operation.equation) for n in graph.nodes if n in rows.splits}
    return in_stages(sources, totals, work, work.__getitem__)


@dataclass(frozen=True)
class _Piece:
    """The same span of each device's rows. An axis may hold several entries for each row."""

    total: int
    devices: int
    start: Any
    count: int

    def by_device(self, shape: Sequence[int], axis: int) -> tuple[int, ...]:
        return (*shape[:axis], self.devices, shape[axis] // self.devices, *shape[axis + 1 :])

    def length(self, whole: int) -> int:
        return whole // self.total * self.devices * self.count

    def take(self, whole: Any, axis: int) -> Any:
        shape = jnp.shape(whole)
        each, view = shape[axis] // self.total, jnp.reshape(whole, self.by_device(shape, axis))
        part = jax.lax.dynamic_slice_in_dim(view, self.start * each, self.count * each, axis + 1)
        return part.reshape(*shape[:axis], self.length(shape[axis]), *shape[axis + 1 :])

    def put(self, view: Any, part: Any, axis: int) -> Any:
        part = part.reshape(self.by_device(part.shape, axis))
        start = self.start * (part.shape[axis + 1] // self.count)
        return jax.lax.dynamic_update_slice_in_dim(view, part, start, axis + 1)


@final
class _Loop:
    def __init__(
        self, stage: Stage[Any], rows: Rows, whole: Mapping[Value, Any], recomputes: int
    ) -> None:
        self._stage, self._rows, self._whole, self._recomputes = stage, rows, whole, recomputes
        self._forms = [rows.splits[node].outputs[slot] for node, slot in stage.totals]

    def run(self, first: _Piece) -> list[Any]:
        def advance(totals: list[Any], start: Any, count: int = first.count) -> Any:
            piece = _Piece(first.total, first.devices, start, count)
            return recomputed(functools.partial(self._add, piece), self._recomputes, totals), None

        pairs = zip(self._stage.totals, self._forms, strict=True)
        empty = [_empty(value.aval, form, first) for value, form in pairs]
        pieces, rest = divmod(first.total // first.devices, first.count)
        totals = jax.lax.scan(advance, empty, jnp.arange(pieces) * first.count)[0]
        if rest:
            # Its start comes from the loop's results, or XLA might compute the two at once.
            totals, start = jax.lax.optimization_barrier((totals, jnp.int32(pieces * first.count)))
            totals = advance(totals, start, rest)[0]
        return [
            jax.lax.convert_element_type(total.reshape(value.shape), value.aval.dtype)
            for value, total in zip(self._stage.totals, totals, strict=True)
        ]

    def _add(self, piece: _Piece, totals: list[Any]) -> list[Any]:
        parts: dict[Value, Any] = {}

        def read(value: Value, axis: int | None) -> Any:
            if axis is not None and self._rows.axis_of(value) == axis:
                return parts[value]
            return self._whole[value] if axis is None else piece.take(self._whole[value], axis)

        for node in self._stage.body:
            inputs = list(map(read, operands(node), self._rows.splits[node].inputs))
            parts.update(zip(results_of(node), self._compute(node, inputs, piece), strict=True))
        found = zip(totals, map(parts.__getitem__, self._stage.totals), self._forms, strict=True)
        return [_combined(total, part, form, piece) for total, part, form in found]

    def _compute(self, node: Node, inputs: list[Any], piece: _Piece) -> Sequence[Any]:
        operation, resized = node.operation, self._rows.splits[node].resized
        if operation.body:
            return self._scan(node, inputs, piece)
        if operation.name == "random_bits":
            (length, *shape), dtype = operation.avals[0].shape, operation.avals[0].dtype
            return [_draws.rows_of(inputs[0], piece.take(jnp.arange(length), 0), (*shape,), dtype)]
        if operation.name == "conv_general_dilated":
            return [_convolve(node, inputs)]
        if not resized:
            return compute(node, inputs)
        sizes = list(operation.equation.params[resized[0]])
        sizes[resized[1]] = piece.length(sizes[resized[1]])
        return compute(node, inputs, {resized[0]: tuple(sizes)})

    def _scan(self, scan: Node, inputs: list[Any], piece: _Piece) -> list[Any]:
        body, params, splits = (
            scan.operation.body,
            scan.operation.equation.params,
            self._rows.splits,
        )
        fixed, carried = keras_api.scan_counts(scan.operation.equation)
        arguments = [Value(node, 0) for node in body.arguments]

        def advance(carry: list[Any], entries: list[Any]) -> Any:
            values = dict(zip(arguments, [*inputs[:fixed], *carry, *entries], strict=True))

            def read(value: Value, axis: Any) -> Any:
                is_cut = isinstance(axis, str | None) or jnp.shape(values[value]) != value.shape
                return values[value] if is_cut else piece.take(values[value], axis)

            for node in body.nodes:
                if split := splits.get(node):
                    made = self._compute(node, list(map(read, operands(node), split.inputs)), piece)
                else:
                    made = compute(node, [values[value] for value in operands(node)])
                values.update(zip(results_of(node), made, strict=True))
            ends = list(map(read, body.results[:carried], splits[scan].outputs))
            return ends, [values[value] for value in body.results[carried:]]

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        carry, stacks = jax.lax.scan(
            advance, inputs[fixed : fixed + carried], inputs[fixed + carried :], **options
        )
        return [*carry, *stacks]


def _convolve(node: Node, inputs: Sequence[Any]) -> Any:
    """With channels last. XLA's CPU backend sees to that outside loops only, and is 30 times slower
    without it."""
    images, kernel, result = node.operation.equation.params["dimension_numbers"]
    last = len(images) - 1
    rows_first, outputs_last = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    moved = [
        jnp.moveaxis(inputs[0], images, rows_first),
        jnp.moveaxis(inputs[1], kernel, outputs_last),
    ]
    numbers = jax.lax.ConvDimensionNumbers(rows_first, outputs_last, rows_first)
    return jnp.moveaxis(compute(node, moved, {"dimension_numbers": numbers})[0], rows_first, result)


def _empty(aval: Any, form: int | str, piece: _Piece) -> Any:
    if not isinstance(form, str):
        return jnp.zeros(piece.by_device(aval.shape, form), aval.dtype)
    # In 16 bits, a long sum would lose its later terms.
    is_narrow = form == "add" and jnp.issubdtype(aval.dtype, jnp.floating)
    return jnp.zeros(
        aval.shape, jnp.promote_types(aval.dtype, "float32") if is_narrow else aval.dtype
    )


def _combined(total: Any, part: Any, form: int | str, piece: _Piece) -> Any:
    if not isinstance(form, str):
        return piece.put(total, part, form)
    if form == "add":
        return total + part.astype(total.dtype)
    return jnp.where(piece.start == 0, part, _COMBINE[form](total, part))
