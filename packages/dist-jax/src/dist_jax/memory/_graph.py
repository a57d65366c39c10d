"""A jaxpr as one list of operations, with the calls in it opened."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from dist_common.contract import Tree
from dist_common.memory.graph import PRODUCT_SPEED, Node
from jax.extend.core import Jaxpr, Literal

from .. import keras_api

_CALLS = {"checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"}


class Value(NamedTuple):
    node: Node
    slot: int

    @property
    def aval(self) -> Any:
        return self.node.operation.avals[self.slot]

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())


@dataclass(frozen=True, eq=False)
class Operation:
    """Without an equation, it is an argument or a constant."""

    avals: Sequence[Any]
    equation: Any = None
    #: Which result of each of its node's inputs it takes.
    slots: Sequence[int] = ()
    constant: Any = None
    #: Of a scan.
    body: "Graph | None" = None

    @property
    def name(self) -> str:
        return self.equation.primitive.name if self.equation else ""


class Graph(NamedTuple):
    arguments: Sequence[Node]
    #: Without the arguments.
    nodes: Sequence[Node]
    results: Sequence[Value]


def operands(node: Node) -> list[Value]:
    return list(map(Value, node.inputs, node.operation.slots))


def results_of(node: Node) -> list[Value]:
    return [Value(node, slot) for slot in range(len(node.operation.avals))]


def traced(function: Callable[..., Tree], *arguments: Tree) -> tuple[Graph, Any]:
    """Also the structure of its result."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return graph_of(closed), jax.tree.structure(shapes)


def graph_of(closed: Any) -> Graph:
    nodes: list[Node] = []
    effects: list[Node] = []

    def constant(value: Any, aval: Any) -> Value:
        nodes.append(Node(Operation([aval], constant=value), []))
        return Value(nodes[-1], 0)

    def add(equation: Any, inputs: list[Value]) -> Sequence[Value]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return open_call(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], inputs)
        avals = [variable.aval for variable in equation.outvars]
        body = graph_of(params["jaxpr"]) if name == "scan" else None
        operation = Operation(avals, equation, [value.slot for value in inputs], body=body)
        # Effects keep their order by following each other.
        sources = [value.node for value in inputs] + effects[-1:] * bool(equation.effects)
        is_pure = not equation.effects and not _calls_back(equation)
        nodes.append(Node(operation, sources, sum(map(size_of, avals)), is_pure))
        effects.extend(nodes[-1:] * bool(equation.effects))
        return results_of(nodes[-1])

    def open_call(closed: Any, inputs: Sequence[Value]) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            values[variable] = constant(value, variable.aval)

        def read(atom: Any) -> Value:
            return constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            made = add(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, made, strict=True))
        return list(map(read, jaxpr.outvars))

    arguments = [Node(Operation([variable.aval]), []) for variable in closed.jaxpr.invars]
    results = open_call(closed, [Value(node, 0) for node in arguments])
    needed = {*effects, *(value.node for value in results)}
    for node in reversed(nodes):
        needed.update(node.inputs if node in needed else ())
    return Graph(arguments, [node for node in nodes if node in needed], results)


def compute(node: Node, inputs: Sequence[Any], changes: Mapping[str, Any] = {}) -> Sequence[Any]:
    operation = node.operation
    if operation.equation is None:
        return [operation.constant]
    return keras_api.bind(operation.equation, inputs, changes)


def size_of(aval: Any) -> int:
    return math.prod(aval.shape) * int(aval.dtype.itemsize) if hasattr(aval, "dtype") else 0


def is_zero(value: Value) -> bool:
    operation = value.node.operation
    if operation.name in ("broadcast_in_dim", "convert_element_type"):
        return is_zero(operands(value.node)[0])
    constant = operation.constant
    return constant is not None and not isinstance(constant, jax.Array) and not np.any(constant)


def most_bytes(jaxpr: Any) -> int:
    """As if nothing were ever freed."""
    return sum(size_of(variable.aval) for variable in jaxpr.invars) + _made_in(jaxpr)


def _made_in(jaxpr: Any) -> int:
    own = sum(size_of(v.aval) for equation in jaxpr.eqns for v in equation.outvars)
    return own + sum(_made_in(inner) for equation in jaxpr.eqns for inner in _inner(equation))


def work_of(jaxpr: Any) -> float:
    return sum(map(work_in, jaxpr.eqns))


def work_in(equation: Any) -> float:
    name, params = equation.primitive.name, equation.params
    if inner := list(_inner(equation)):
        return float(params.get("length", 1) * sum(map(work_of, inner)))
    numbers = sum(math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars)
    if name == "dot_general":
        shape, axes = equation.invars[0].aval.shape, params["dimension_numbers"][0][0]
    elif name == "conv_general_dilated":
        shape, axes = equation.invars[1].aval.shape, params["dimension_numbers"].rhs_spec[1:]
    else:
        return float(numbers) / 4  # Most are fused with their neighbours.
    return float(numbers * (1 + math.prod(shape[axis] for axis in axes) / PRODUCT_SPEED))


def _inner(equation: Any) -> Iterable[Any]:
    found = (p for v in equation.params.values() for p in (v if isinstance(v, tuple) else (v,)))
    return [jaxpr for p in found if isinstance(jaxpr := getattr(p, "jaxpr", p), Jaxpr)]


def _calls_back(equation: Any) -> bool:
    nested = (other for inner in _inner(equation) for other in inner.eqns)
    return "callback" in equation.primitive.name or any(map(_calls_back, nested))
