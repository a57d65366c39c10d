"""Traces a step in which some layers get only this replica's rows."""

import contextlib
import functools
import itertools
from collections.abc import Collection, Iterator
from typing import Any, final

import keras
import tensorflow as tf
from dist_common.contract import Tree

from .. import keras_api
from ..tracing import OneDevice, Stock
from . import _calls
from ._rows import Rows, length

# A large odd step keeps a replica's seeds clear of those of layers seeded 1, 2, 3...
_SEED_STRIDE = 2_654_435_761
_ROW_MIXING_LOSSES = ("circle", "dice", "tversky")


@final
class Splitter(OneDevice):
    first_copies = True

    def __init__(self, rows: Rows, splittable: Collection[Any], only_within: Any | None) -> None:
        """With `only_within`, nothing is split once that model's call has ended."""
        super().__init__()
        self.rows = rows
        self._splittable = splittable
        self._only_within = only_within
        self._inside = False
        #: The positions in the graph of the operations that work on one replica's rows.
        self.regions: list[range] = []
        #: The layers in the midst of which the trace has failed, innermost first.
        self.failed: list[Any] = []
        #: Whether a gradient was taken of a tensor that `Rows` has passed over.
        self.needs_joins = False
        self._obstacle: str | None = None
        self._summed = 0
        self._differentiated: list[range] = []

    @property
    def obstacle(self) -> str | None:
        """Why, as the trace has shown, the step cannot be split after all."""
        if self.rows.crossings > self._summed:
            return "it takes a gradient in another way than by GradientTape.gradient"
        return self._obstacle

    @property
    def differentiates_python(self) -> bool:
        """TensorFlow keeps one tape per `tf.py_function`, which replicas cannot share."""
        operations = self.rows.graph.get_operations()
        spans = (operations[span.start : span.stop] for span in self._differentiated)
        return any(op.type == "EagerPyFunc" for span in spans for op in span)

    @contextlib.contextmanager
    def _noting(self, spans: list[range]) -> Iterator[None]:
        start = self.rows.graph.num_operations()
        yield
        spans.append(range(start, self.rows.graph.num_operations()))

    def call_layer(self, stock: Stock, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if layer in self._splittable and self._can_split((args, kwargs)):
                return self._split(functools.partial(stock, layer), args, kwargs)
            return stock(layer, *args, **kwargs)
        except Exception:
            self.failed.append(layer)
            raise
        finally:
            if layer is self._only_within:
                self._splittable = ()

    def _can_split(self, arguments: Tree) -> bool:
        if self._inside or not self.rows.can_exchange:
            return False
        tensors = _calls.tensors_in(arguments)
        return _calls.share_rows(tensors) and all(
            tf.is_symbolic_tensor(t) and (t.shape[0] is None or t.shape[0] >= self.rows.replicas)
            for t in tensors
        )

    def _split(self, function: Stock, args: Any, kwargs: Any) -> Tree:
        total = length(max(_calls.tensors_in((args, kwargs)), key=lambda t: t.shape[0] or 0))
        self._inside = True
        try:
            with self._noting(self.regions):
                args, kwargs = _calls.map_rows(self.rows.take, (args, kwargs))
                outputs = function(*args, **kwargs)
        finally:
            self._inside = False
        if not _calls.can_join(outputs, _calls.tensors_in((args, kwargs))):
            raise ValueError("its outputs are not dense numbers with one row per input row")
        return _calls.map_rows(lambda part: self.rows.join(part, total), outputs)

    def call_loss(self, stock: Stock, loss: Any, y_true: Any, y_pred: Any) -> Any:
        if self._is_worth_splitting(*keras_api.function_of(loss), y_true, y_pred):
            return self._split(functools.partial(stock, loss), (y_true, y_pred), {})
        return stock(loss, y_true, y_pred)

    def update_mean(
        self, stock: Stock, metric: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
    ) -> Any:
        function, options = keras_api.function_of(metric)
        if not self._is_worth_splitting(function, options, y_true, y_pred):
            return stock(metric, y_true, y_pred, sample_weight)
        with keras_api.computing_by(metric, lambda *ys, **k: self._split(function, ys, k)):
            return stock(metric, y_true, y_pred, sample_weight)

    def _is_worth_splitting(self, function: Any, options: Any, y_true: Any, y_pred: Any) -> bool:
        """With Keras's own functions of each row, no gradient waits for the outputs' joining."""
        return (
            self.rows.has_part(y_pred)
            and y_pred.shape.rank > 1
            and keras_api.is_built_in_function(function)
            and function.__name__ not in _ROW_MIXING_LOSSES
            and options.get("axis", -1) == -1
            and len(_calls.tensors_in((y_true, options))) == 1
            and self._can_split((y_true, y_pred))
        )

    def moments(self, stock: Stock, layer: Any, inputs: Any, mask: Any) -> Any:
        """From each replica's own mean and spread, in one exchange.

        A sum of plain squares would lose the variance of inputs with a large mean.
        """
        if not self._inside:
            return stock(layer, inputs, mask)
        if not self.rows.can_exchange:
            raise ValueError("it takes batch statistics inside a tf.cond or a loop")
        axes = [axis for axis in range(inputs.shape.rank) if axis != layer.axis % inputs.shape.rank]

        def masked_sum(values: Any) -> Any:
            if mask is not None:
                values = tf.where(tf.cast(mask, tf.bool)[..., None], values, 0)
            return tf.reduce_sum(values, axes, keepdims=True)

        total = masked_sum(inputs)
        if mask is None:
            count = tf.cast(tf.size(inputs, tf.int64) // tf.size(total, tf.int64), total.dtype)
        else:
            count = tf.stop_gradient(masked_sum(tf.ones_like(inputs)))
        own_mean = total / tf.maximum(count, 1)
        own = own_mean, masked_sum(tf.square(inputs - own_mean)), count + tf.zeros_like(total)
        joined = self.rows.join(
            tf.reshape(tf.stack(own), (1, 3, inputs.shape[layer.axis])), self.rows.replicas
        )
        means, spreads, counts = tf.unstack(joined, 3, axis=1)
        count = tf.reduce_sum(counts, 0) + (0 if mask is None else keras.config.epsilon())
        mean = tf.reduce_sum(counts * means, 0) / count
        variance = tf.reduce_sum(spreads + counts * tf.square(means - mean), 0) / count
        return mean, variance

    def run_cudnn(self, stock: Stock, /, **options: Any) -> Any:
        """A replica whose part of a few chosen rows is empty computes a blank one."""
        if not self._inside or options["time_major"] or options["input"].shape[0] is not None:
            return stock(**options)
        count = length(options["input"])
        blank = [0, tf.maximum(1 - count, 0)]
        names = ["input", "input_h", *["input_c"] * (options["rnn_mode"] == "lstm")]
        options |= {name: tf.pad(options[name], [blank, [0, 0], [0, 0]]) for name in names}
        options["sequence_lengths"] = tf.pad(options["sequence_lengths"], [blank], "CONSTANT", 1)
        results = stock(**options)
        return [r[:count] if i < len(names) else r for i, r in enumerate(results)]

    def draw_seed(self, stock: Stock, seed: Any) -> Any:
        """The generators' states stay equal on all replicas; only the drawn seed differs."""
        drawn = stock(seed)
        # An initializer, run on the side while the step is traced, is not the replica's own draw.
        if not self._inside or tf.executing_eagerly():
            return drawn
        offset = tf.cast(self.rows.replica, tf.int64) * _SEED_STRIDE
        return tf.cast(drawn, tf.int64) + tf.stack([offset, 0])

    def gradient(
        self,
        stock: Stock,
        tape: Any,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        if self._inside or not self.regions or not self.rows.can_exchange:
            return stock(tape, target, sources, output_gradients, unconnected_gradients)
        tensors = filter(tf.is_symbolic_tensor, tf.nest.flatten(sources))
        self.needs_joins |= any(tensor.name in self.rows.bypassed for tensor in tensors)
        # Divided ahead, so that a replica's rows get one device's gradients, and overflow alike.
        targets, before = tf.nest.flatten(target), self.rows.crossings
        given = itertools.zip_longest(targets, tf.nest.flatten(output_gradients))
        shares = [(tf.ones_like(t) if g is None else g) / self.rows.replicas for t, g in given]
        with self._noting(self._differentiated):
            gradients = stock(tape, targets, sources, shares, unconnected_gradients)
        self._summed += self.rows.crossings - before
        return tf.nest.pack_sequence_as(gradients, self._sum(tf.nest.flatten(gradients)))

    def _sum(self, gradients: list[Any]) -> list[Any]:
        dense = [gradient for gradient in gradients if isinstance(gradient, tf.Tensor)]
        totals = iter(self.rows.sum(*dense) if dense else ())
        return [
            next(totals) if isinstance(g, tf.Tensor) else g and self._sparse_sum(g)
            for g in gradients
        ]

    def _sparse_sum(self, gradient: Any) -> Any:
        """With one device's very entries: Keras's optimizers square each before adding them up."""
        rows, operations = self.rows, self.rows.graph.get_operations()
        local = {op for span in self.regions for op in operations[span.start : span.stop]}
        backward = set(operations[self._differentiated[-1].start :])
        all_values, all_indices = [], []
        for values, indices in _lookups(gradient.values, gradient.indices):
            origin = indices.op
            while origin in backward and origin.type in ("Cast", "Identity", "Reshape"):
                origin = origin.inputs[0].op
            values = tf.convert_to_tensor(values)
            if origin in local and (count := indices.shape[0]) is not None:
                values, indices = (rows.join(t, count * rows.replicas) for t in (values, indices))
            elif origin in local:
                own = tf.one_hot(rows.replica, rows.replicas, dtype=tf.int32) * tf.size(indices)
                counts = rows.sum(own)[0]
                place = tf.reduce_sum(counts), tf.reduce_sum(counts[: rows.replica])
                values, indices = rows.join(values, *place), rows.join(indices, *place)
            else:
                if origin in backward and origin.type != "Const":
                    self._obstacle = "it has a sparse gradient whose origin cannot be told"
                values = rows.sum(values)[0]
            all_values.append(values)
            all_indices.append(indices)
        values, indices = tf.concat(all_values, 0), tf.concat(all_indices, 0)
        return tf.IndexedSlices(values, indices, gradient.dense_shape)


def _lookups(values: Any, indices: Any) -> Iterator[tuple[Any, Any]]:
    """The tape concatenates the entries of each use of a table."""
    if not values.op.type == indices.op.type == "ConcatV2":
        yield values, indices
        return
    for pair in zip(values.op.inputs[:-1], indices.op.inputs[:-1], strict=True):
        yield from _lookups(*pair)
