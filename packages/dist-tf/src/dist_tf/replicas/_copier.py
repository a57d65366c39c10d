"""Copies a program into the graph that is being traced, for one replica."""

import collections
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, final

import tensorflow as tf
from dist_common.memory.graph import Node

from ._program import Exchange, Program
from ._sums import summable

#: By the name of a tensor of the original, what stands for it.
Values = MutableMapping[str, Any]


class Setting(NamedTuple):
    #: The name of the argument that numbers the parts, and how many there are on all replicas.
    number: str
    parts: int
    pieces: int
    xla: bool
    #: Over the replicas. None where there is only one.
    sum: Callable[[list[Any]], list[Any]] | None
    #: Copies an operation, given its inputs and what it has to follow. Also gives its results.
    copy: Callable[[Any, list[Any], list[Any]], tuple[Any, Sequence[Any]]]


@final
class Copier:
    def __init__(self, program: Program, setting: Setting) -> None:
        self._program, self._setting = program, setting

    def copy(self, nodes: Sequence[Node], values: Values) -> None:
        """A recomputed tensor takes the place of the first, which is not used after it."""
        given, copies, anchors = set(values), dict[Any, Any](), dict[Node, Any]()
        for node in nodes:
            if isinstance(op := node.operation, Exchange):
                values.update(self._exchange(op, values))
                anchors[node] = values[op.sums[0].outputs[0].name].op if op.sums else None
                continue
            if op.outputs and op.outputs[0].name in given:
                continue
            inputs = [values[tensor.name] for tensor in self._program.inputs_of(op)]
            with tf.xla.experimental.jit_scope() if self._setting.xla else tf.name_scope(""):
                if op in self._program.multiples:
                    outputs: Sequence[Any] = [value * self._setting.parts for value in inputs]
                    anchors[node] = outputs[0].op
                else:
                    after = [copies[other] for other in op.control_inputs if other in copies]
                    after += filter(None, [node.after and anchors.get(node.after)])
                    anchors[node], outputs = self._setting.copy(op, inputs, after)
                    copies[op] = anchors[node]
            values.update((old.name, new) for old, new in zip(op.outputs, outputs, strict=True))

    def _exchange(self, exchange: Exchange, values: Values) -> Mapping[str, Any]:
        if exchange.body is None:
            terms = (t for total in exchange.sums for t in self._program.terms_of(total, False))
            own = [values[tensor.name] for tensor in terms]
        else:
            own = self._over_pieces(exchange.sums, exchange.body, values)
        results = [tensor for total in exchange.sums for tensor in total.outputs]
        for old, new in zip(results, own, strict=True):
            new.set_shape(old.shape)
        totals = self._setting.sum(own) if self._setting.sum and own else own
        return {old.name: new for old, new in zip(results, totals, strict=True)}

    def _over_pieces(self, sums: Sequence[Any], body: Sequence[Node], values: Values) -> list[Any]:
        program, pieces, number = self._program, self._setting.pieces, self._setting.number
        terms = [
            (t, program.is_join(total)) for total in sums for t in program.terms_of(total, True)
        ]

        def advance(piece: Any, totals: list[Any]) -> Any:
            own = collections.ChainMap({number: values[number] * pieces + piece}, values)
            self.copy(body, own)
            found = zip(totals, ((own[t.name], is_listed) for t, is_listed in terms), strict=True)
            return piece + 1, [
                total.write(piece, part) if is_listed else total + tf.cast(part, total.dtype)
                for total, (part, is_listed) in found
            ]

        empty = [_empty(tensor, pieces if is_listed else None) for tensor, is_listed in terms]
        shapes = [tf.TensorShape(None) if is_listed else _invariant(t) for t, is_listed in terms]
        found = iter(
            tf.while_loop(
                *(lambda piece, _: piece < pieces, advance, (0, empty)),
                shape_invariants=(tf.TensorShape(()), shapes),
                parallel_iterations=1,
                maximum_iterations=pieces,
            )[1]
        )
        results = []
        for total in sums:
            if program.is_join(total):
                results.append(self._joined(next(found), next(found)))
            else:
                results += [tf.cast(next(found), result.dtype) for result in total.outputs]
        return results

    def _joined(self, rows: Any, paddings: Any) -> Any:
        """With zeros for the other replicas' rows."""
        if not self._setting.sum:
            return rows.concat()
        first, last = paddings.read(0), paddings.read(self._setting.pieces - 1)
        return tf.pad(rows.concat(), tf.stack([first[:, 0], last[:, 1]], 1))


def _invariant(tensor: Any) -> Any:
    return tensor.shape if tensor.shape.is_fully_defined() else tf.TensorShape(None)


def _empty(tensor: Any, entries: int | None) -> Any:
    if entries:
        return tf.TensorArray(tensor.dtype, entries, infer_shape=False)
    # In 16 bits, a long sum would lose its later terms.
    dtype = tf.float32 if tensor.dtype == tf.float16 else summable(tensor.dtype)
    return tf.zeros(tensor.shape if tensor.shape.is_fully_defined() else (), dtype)
