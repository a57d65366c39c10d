"""For each primitive, the axes along which it can be computed in parts.

A primitive that is not known here has none, and so is given whole arrays.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dist_common.memory.graph import Node

from . import _draws
from ._graph import is_zero, operands, results_of

Shapes = Sequence[tuple[int, ...]]


class Split(NamedTuple):
    #: The axis that is cut in each operand. None passes it whole.
    inputs: Sequence[int | None]
    #: For each result, its axis or how the parts combine: "add", "max", "min", "and" or "or".
    outputs: Sequence[int | str]
    #: A parameter that holds a shape, and the place of the axis's length in it.
    resized: tuple[str, int] | None = None


_ELEMENTWISE = """
abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi digamma div eq
eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac
imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi
name ne neg nextafter not one_minus_square or polygamma polynomial population_count pow real
reduce_precision regularized_incomplete_beta rem round rsqrt select_n sharding_constraint shift_left
shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stage stop_gradient sub
tan tanh tanpi threefry2x32 xor zeta
""".split()  # noqa: SIM905
_REDUCERS = {f"reduce_{name}": name for name in ("max", "min", "and", "or")} | {"reduce_sum": "add"}
_ALONG_ONE_AXIS = {"concatenate": "dimension", "sort": "dimension", "split": "axis"}
_ALONG_ONE_AXIS |= {f"cum{name}": "axis" for name in ("logsumexp", "max", "min", "prod", "sum")}
_WINDOWED = "reduce_window_max", "reduce_window_min", "reduce_window_sum"
_WINDOWED += "select_and_gather_add", "select_and_scatter_add"  # type: ignore[assignment]
_SCATTERS = "scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul"


def splits_of(node: Node) -> list[Split]:
    if (rule := _RULES.get(node.operation.name)) is None:
        return []
    ins, outs = ([value.shape for value in side] for side in (operands(node), results_of(node)))
    return list(rule(node, node.operation.equation.params, ins, outs))


def _alike(
    ins: Shapes, outs: Shapes, keeps: Callable[[int], bool] = lambda _: True
) -> Iterator[Split]:
    """Where each axis stays in its place. Operands may be scalars, or be broadcast."""
    for axis, size in enumerate(outs[0]):
        if keeps(axis):
            cut = [axis if s[axis : axis + 1] == (size,) else None for s in ins]
            yield Split(cut, [axis] * len(outs))


def _elementwise(node: Node, params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    return _alike(ins, outs)


def _bitcast(node: Node, params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    return _alike(ins, outs, lambda axis: axis < len(ins[0]))


def _along_one_axis(node: Node, params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    return _alike(ins, outs, lambda axis: axis != params[_ALONG_ONE_AXIS[node.operation.name]])


def _top_k(node: Node, params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    return _alike(ins, outs, lambda axis: axis != params.get("axis", -1) % len(ins[0]))


def _reverse(node: Node, params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    return _alike(ins, outs, lambda axis: axis not in params["dimensions"])


def _fourier(node: Node, params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    return _alike(ins, outs, lambda axis: axis < len(ins[0]) - len(params["fft_lengths"]))


def _pad(node: Node, params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    return _alike(ins, outs, lambda axis: not any(params["padding_config"][axis]))


def _windowed(node: Node, params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    names = "window_dimensions", "window_strides", "base_dilation"

    def keeps(axis: int) -> bool:
        steps = (params[name][axis] for name in names if name in params)
        return all(step == 1 for step in steps) and not any(params["padding"][axis])

    return _alike(ins, outs, keeps)


def _update_slice(node: Node, params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    """A start is clamped, so it is 0 along an axis that the update fills."""
    return _alike(ins, outs, lambda axis: ins[0][axis] == ins[1][axis])


def _resizing(name: str, keeps: Callable[[Any, int, int, int], bool]) -> Callable[..., Any]:
    """`keeps` gets the parameters, an axis, and its length before and after."""

    def rule(node: Node, params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
        for split in _alike(ins, outs):
            axis = int(split.outputs[0])
            if keeps(params, axis, ins[0][axis] if ins else 0, outs[0][axis]):
                yield Split(split.inputs, split.outputs, (name, axis))

    return rule


def _tile(node: Node, params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    for axis, (size, repeats) in enumerate(zip(ins[0], params["reps"], strict=True)):
        if repeats == 1:
            yield Split([axis], [axis])
        elif size == 1:
            yield Split([None], [axis], ("reps", axis))


def _broadcast(node: Node, params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    origins = {new: old for old, new in enumerate(params["broadcast_dimensions"])}
    for axis, size in enumerate(outs[0] if len(ins) == 1 else ()):
        is_kept = axis in origins and ins[0][origins[axis]] == size
        yield Split([origins[axis] if is_kept else None], [axis], ("shape", axis))


def _reshape(node: Node, params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    """Two axes with equally much before them are cut alike, though one may hold more."""
    before = {math.prod(ins[0][:axis]): axis for axis, size in enumerate(ins[0]) if size > 1}
    for axis, size in enumerate(outs[0] if params["dimensions"] is None else ()):
        if size > 1 and (origin := before.get(math.prod(outs[0][:axis]))) is not None:
            yield Split([origin], [axis], ("new_sizes", axis))


def _transpose(node: Node, params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    return (Split([old], [new]) for new, old in enumerate(params["permutation"]))


def _dropping(name: str) -> Callable[..., Any]:
    """The axes in that parameter go, and the others close up."""

    def rule(node: Node, params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
        gone = [params[name]] if name == "axis" else params[name]
        for new, old in enumerate(_others(len(ins[0]), gone)):
            yield Split([old], [new] * len(outs))
        if reducer := _REDUCERS.get(node.operation.name):
            yield from (Split([axis], [reducer]) for axis in gone)

    return rule


def _stack(node: Node, params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    kept = _others(len(outs[0]), [params["axis"]])
    return (Split([old] * len(ins), [new]) for old, new in enumerate(kept))


def _product(node: Node, params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    summed, shared = params["dimension_numbers"]
    left, right = (_others(len(ins[i]), [*summed[i], *shared[i]]) for i in (0, 1))
    kept = [*zip(*shared, strict=True), *((a, None) for a in left), *((None, a) for a in right)]
    yield from (Split(axes, [new]) for new, axes in enumerate(kept))
    yield from (Split(axes, ["add"]) for axes in zip(*summed, strict=True))


def _convolution(node: Node, params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    images, kernel, result = params["dimension_numbers"]
    if params["batch_group_count"] == 1:
        yield Split([images[0], None], [result[0]])
    if params["feature_group_count"] == 1:  # In a kernel's gradient, the rows are the features.
        yield Split([images[1], kernel[1]], ["add"])


def _lookups(
    shapes: Shapes, windows: Any, dropped: Any, tied: Any, tied_to: Any
) -> tuple[list[tuple[int | None, int, int]], list[tuple[int, int]]]:
    """For the table, indices and entries of a gather or scatter.

    Gives each axis of the indices, between the table's that is tied to it and the entries'. Then
    gives each axis of a window, in the table and in the entries.
    """
    table, indices, entries = map(len, shapes)
    ties = dict(zip(tied_to, tied, strict=True))
    places = zip(range(indices - 1), _others(entries, windows), strict=True)
    spans = zip(_others(table, [*dropped, *tied]), windows, strict=True)
    return [(ties.get(index), index, entry) for index, entry in places], list(spans)


def _gather(node: Node, params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    n = params["dimension_numbers"]
    places, spans = _lookups(
        (*ins, *outs),
        *(n.offset_dims, n.collapsed_slice_dims),
        *(n.operand_batching_dims, n.start_indices_batching_dims),
    )
    yield from (Split([tied, index], [entry]) for tied, index, entry in places)
    for axis, entry in spans:
        if ins[0][axis] == outs[0][entry] and axis not in n.start_index_map:
            yield Split([axis, None], [entry], ("slice_sizes", axis))


def _scatter(node: Node, params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    n = params["dimension_numbers"]
    places, spans = _lookups(
        ins,
        *(n.update_window_dims, n.inserted_window_dims),
        *(n.operand_batching_dims, n.scatter_indices_batching_dims),
    )
    is_sum = node.operation.name == "scatter-add" and is_zero(operands(node)[0])
    for tied, index, entry in places:
        if tied is not None or is_sum:
            yield Split([tied, index, entry], ["add" if tied is None else tied])
    for axis, entry in spans:
        if ins[0][axis] == ins[2][entry] and axis not in n.scatter_dims_to_operand_dims:
            yield Split([axis, None, entry], [axis])


def _random_bits(node: Node, params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    if outs[0] and _draws.can_draw_rows(node):
        yield Split([None], [0])


def _others(rank: int, axes: Any) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


_RULES: dict[str, Callable[[Node, Any, Shapes, Shapes], Iterator[Split]]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_ALONG_ONE_AXIS, _along_one_axis),
    **dict.fromkeys(_WINDOWED, _windowed),
    **dict.fromkeys(_SCATTERS, _scatter),
    **dict.fromkeys([*_REDUCERS, "argmax", "argmin", "reduce_prod"], _dropping("axes")),
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general": _product,
    "dynamic_slice": _resizing("slice_sizes", lambda params, axis, old, new: old == new),
    "dynamic_update_slice": _update_slice,
    "fft": _fourier,
    "gather": _gather,
    "iota": _resizing("shape", lambda params, axis, old, new: axis != params["dimension"]),
    "pad": _pad,
    "random_bits": _random_bits,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _resizing("limit_indices", lambda params, axis, old, new: old == new),
    "squeeze": _dropping("dimensions"),
    "stack": _stack,
    "tile": _tile,
    "top_k": _top_k,
    "transpose": _transpose,
    "unstack": _dropping("axis"),
}
