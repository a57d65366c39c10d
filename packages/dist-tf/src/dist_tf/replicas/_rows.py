"""Between a whole tensor and one replica's rows of it, in a step that is being traced.

Every exchange is a sum over replicas. In the trace it is only marked, and `_copies` makes it real,
so one whose result nothing uses costs nothing. The objective is the mean of all replicas' equal
losses, so a gradient is a sum too.
"""

from typing import Any, final

import tensorflow as tf

from ._sums import summable


@final
class Rows:
    def __init__(
        self, replica: Any, replicas: int, shortcuts: bool, on_tpu: bool, has_pieces: bool
    ) -> None:
        """A piece of a device's rows counts as a replica here."""
        self._has_pieces = has_pieces
        #: Whether all parts are made as large as the largest, so that every shape is known.
        self.is_sketch = False
        self.replica = replica
        self.replicas = replicas
        self.graph = replica.graph
        #: The names of the operations that stand for sums.
        self.exchanges: set[str] = set()
        #: Those of them that join rows, and those that are the gradient of another.
        self.joins: set[str] = set()
        self.gradients: set[str] = set()
        #: The names of the joined tensors that were passed over in favour of their parts.
        self.bypassed: set[str] = set()
        #: How often a gradient has gone through a sum.
        self.crossings = 0
        self._shortcuts = shortcuts
        self._on_tpu = on_tpu
        self._marked: dict[str, Any] = {}
        self._joined: dict[str, tuple[Any, Any]] = {}

    @property
    def can_exchange(self) -> bool:
        """Not inside a `tf.cond` or a loop."""
        return tf.compat.v1.get_default_graph() is self.graph

    def span(self, total: Any) -> tuple[Any, Any]:
        """This replica's first row and its row count. Replicas differ by one row at most."""
        if isinstance(total, int) and (self.is_sketch or not total % self.replicas):
            return self.replica * (total // self.replicas), -(-total // self.replicas)
        start = total * self.replica // self.replicas
        return start, total * (self.replica + 1) // self.replicas - start

    def take(self, whole: Any) -> Any:
        """Rows that a layer has just made here go on to the next without an exchange."""
        if self._shortcuts and whole.name in self._joined:
            self.bypassed.add(whole.name)
            return self._joined[whole.name][0]
        if self._shortcuts and whole.op.type == "Cast":
            self.bypassed.add(whole.name)
            return tf.cast(self.take(whole.op.inputs[0]), whole.dtype)
        return cut(whole, *self.span(length(whole)))

    def has_part(self, whole: Any) -> bool:
        return tf.is_symbolic_tensor(whole) and _before_casts(whole).name in self._joined

    def join(self, part: Any, total: Any, start: Any = None) -> Any:
        start = self.span(total)[0] if start is None else start
        shape = tf.concat([[total], self._row_shape(part)], 0)
        wide = tf.cast(part, summable(part.dtype))
        if self._on_tpu:  # Its one program takes no padding that depends on the core.
            spread = tf.scatter_nd((start + tf.range(length(part)))[:, None], wide, shape)
        else:
            others = [[0, 0]] * (part.shape.rank - 1)
            spread = tf.pad(wide, [[start, total - start - length(part)], *others])
        whole = tf.cast(
            self.sum(spread, noted_in=None if self._on_tpu else self.joins)[0], part.dtype
        )
        whole.set_shape([total if isinstance(total, int) else None, *part.shape[1:]])
        self._joined[whole.name] = part, shape
        return whole

    def _row_shape(self, part: Any) -> Any:
        if part.shape[1:].is_fully_defined():
            return tf.constant(part.shape[1:].as_list(), tf.int32)
        own = tf.shape(part)[1:]
        # What is computed once for all pieces cannot look into one of them.
        return self.sum(own)[0] // self.replicas if self._has_pieces else own

    def stand_ins(self) -> dict[str, Any]:
        """For each sum, itself alone; for a joined tensor's shape, one that needs no exchange."""
        readings = (op for op in self.graph.get_operations() if op.type == "Shape")
        return self._marked | {
            op.outputs[0].name: joined[1]
            for op in readings
            if (joined := self._joined.get(_before_casts(op.inputs[0]).name))
            and op.outputs[0].dtype == tf.int32
        }

    def sum(self, *values: Any, noted_in: set[str] | None = None) -> list[Any]:
        """Over all replicas, differentiably."""

        def backward(*gradients: Any) -> list[Any]:
            self.crossings += 1
            return self.sum(*map(tf.convert_to_tensor, gradients), noted_in=self.gradients)

        totals: list[Any] = []

        @tf.custom_gradient  # type: ignore[untyped-decorator]
        def marked(*parts: Any) -> Any:
            totals.extend(tf.identity_n(list(parts)))
            self.exchanges.add(totals[0].op.name)
            if noted_in is not None:
                noted_in.add(totals[0].op.name)
            return list(totals), backward

        # TensorFlow passes them through one operation with the terms, as if they depended on those.
        results = list(marked(*values))
        self._marked.update(zip((result.name for result in results), totals, strict=True))
        return results


def length(tensor: Any) -> Any:
    return tf.shape(tensor)[0] if tensor.shape[0] is None else tensor.shape[0]


def cut(whole: Any, start: Any, count: Any) -> Any:
    others = whole.shape.rank - 1
    part = tf.slice(whole, [start, *[0] * others], [count, *[-1] * others])
    part.set_shape([count if isinstance(count, int) else None, *whole.shape[1:]])
    return part


def _before_casts(tensor: Any) -> Any:
    while tensor.op.type == "Cast":
        tensor = tensor.op.inputs[0]
    return tensor
