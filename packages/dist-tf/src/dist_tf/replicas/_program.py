"""The order in which a replica computes a traced step: what once, what per piece, and its sums."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, final

from dist_common.contract import Way
from dist_common.memory.graph import Node
from dist_common.memory.recomputation import with_recomputation
from dist_common.memory.stages import CannotSplitError, Stage, in_stages

from .. import keras_api
from ..tracing.footprint import Sizes
from ._rows import Rows


@dataclass(frozen=True, eq=False)
class Exchange:
    """Sums that wait for none of each other, and so share a collective."""

    sums: Sequence[Any]
    #: What is computed for each piece, if there are several.
    body: Sequence[Node] | None = None


@dataclass(frozen=True)
class _Effect:
    """Stands for all runs of an operation in a piece, as something to wait for."""

    operation: Any


@final
class Program:
    """Each of `nodes` holds an operation or an `Exchange`."""

    def __init__(self, graph: Any, rows: Rows, pieces: int, way: Way, sizes: Sizes) -> None:
        self._graph, self._rows, self._way, self._sizes = graph, rows, way, sizes
        self._stand_ins = rows.stand_ins()
        ends = [*(tensor.op for tensor in graph.outputs), *graph.control_outputs]
        self.operations = self.leading_to(ends)
        #: Sums of a value that every replica has, which are just so many times that value.
        self.multiples: set[Any] = set()
        self._sums: set[Any] = set()
        #: The operations whose results differ between replicas.
        self._local = {rows.replica.op}
        for op in self.operations:
            is_local = any(tensor.op in self._local for tensor in self.inputs_of(op))
            is_local |= op.type == "Const" and not self._local.isdisjoint(_awaited_by(op))
            if op.name in rows.exchanges:
                is_multiple = op.name in rows.gradients and not is_local
                (self.multiples if is_multiple else self._sums).add(op)
            elif is_local:
                self._local.add(op)
        items = self._in_loops(ends) if pieces > 1 else self._at_once()
        self.nodes = self._nodes(items, ends, way.recomputes * (pieces == 1))

    def inputs_of(self, operation: Any) -> list[Any]:
        return [self._stand_ins.get(tensor.name, tensor) for tensor in operation.inputs]

    def terms_of(self, total: Any, in_loop: bool) -> list[Any]:
        """A loop takes the rows that a join pads, and their place."""
        inputs = self.inputs_of(total)
        return self.inputs_of(inputs[0].op) if in_loop and self.is_join(total) else inputs

    def is_join(self, total: Any) -> bool:
        return total.name in self._rows.joins

    def _sources(self, operation: Any) -> list[Any]:
        return [*(tensor.op for tensor in self.inputs_of(operation)), *_awaited_by(operation)]

    def leading_to(self, ends: Iterable[Any]) -> list[Any]:
        """Each after its sources, and otherwise in the order of their making."""
        sources: dict[Any, list[Any]] = {}
        waiting = list(ends)
        while waiting:
            if (op := waiting.pop()) not in sources:
                sources[op] = self._sources(op)
                waiting += sources[op]
        # Differentiating a loop gives it inputs that were made after it.
        ordered: dict[Any, None] = {}
        waiting = [op for op in reversed(self._graph.get_operations()) if op in sources]
        while waiting:
            if missing := [op for op in sources[waiting[-1]] if op not in ordered]:
                waiting += missing
            else:
                ordered[waiting.pop()] = None
        return list(ordered)

    def _at_once(self) -> list[Any]:
        stages = in_stages({op: self._sources(op) for op in self.operations}, self._sums)
        return [item for s in stages for item in (*s.once, *[Exchange(s.totals)] * bool(s.totals))]

    def _in_loops(self, ends: Sequence[Any]) -> list[Any]:
        local = self._local & {*self.operations}
        results = {tensor.op for tensor in self._graph.outputs}
        if local & results or any(map(keras_api.written_resources, local)):
            raise CannotSplitError("a piece changes a variable, or is a result")
        sources: dict[Any, list[Any]] = {}

        def waited_for(op: Any) -> Any:
            if op not in local:
                return op
            sources.setdefault(_Effect(op), [op])
            return _Effect(op)

        for op in self.operations:
            inputs = self.terms_of(op, True) if op in self._sums else self.inputs_of(op)
            before = _awaited_by(op) if op in local else map(waited_for, _awaited_by(op))
            sources[op] = [*(tensor.op for tensor in inputs), *before]
        for op in ends:
            waited_for(op)
        totals = self._sums | {item for item in sources if isinstance(item, _Effect)}
        stages = in_stages(sources, totals, local, self._sizes.work)
        _check_order(stages, sources)
        items = []
        for stage in stages:
            sums = [total for total in stage.totals if total in self._sums]
            terms = [tensor.op for total in sums for tensor in self.terms_of(total, True)]
            body = self._nodes(stage.body, terms, self._way.recomputes)
            items += [*stage.once, *[Exchange(sums, body)] * bool(stage.totals)]
        return items

    def _nodes(
        self, items: Sequence[Any], ends: Collection[Any], recomputes: int
    ) -> Sequence[Node]:
        made_by: dict[Any, Node] = {}
        nodes = []
        for item in items:
            members = item.sums if isinstance(item, Exchange) else [item]
            sources = (source for member in members for source in self._sources(member))
            inputs = [made_by[source] for source in sources if source in made_by]
            if isinstance(item, Exchange) or not recomputes:
                nodes.append(Node(item, inputs))
            else:
                nodes.append(self._sizes.node(item, inputs, _is_pure(item)))
            made_by.update(dict.fromkeys(members, nodes[-1]))
        results = [made_by[op] for op in ends if op in made_by]
        return with_recomputation(nodes, results, recomputes)[0]


def _awaited_by(operation: Any) -> list[Any]:
    """Gradients make constants wait for other values, which only steers an old scheduler."""
    is_constant = operation.type == "Const"
    return [
        op for op in operation.control_inputs if not is_constant or keras_api.is_stateful(op.type)
    ]


def _is_pure(operation: Any) -> bool:
    return (
        bool(operation.inputs)
        and not keras_api.is_stateful(operation.type)
        and "PyFunc" not in operation.type
    )


def _check_order(stages: Sequence[Stage[Any]], sources: Mapping[Any, Sequence[Any]]) -> None:
    """A variable that a piece reads must not be changed before that piece's last run."""
    last_run = {op: number for number, stage in enumerate(stages) for op in stage.body}
    for number, stage in enumerate(stages):
        waited = (s for op in stage.once for s in sources[op] if isinstance(s, _Effect))
        if any(last_run[effect.operation] >= number for effect in waited):
            raise CannotSplitError("a layer is needed again after its weights have changed")
