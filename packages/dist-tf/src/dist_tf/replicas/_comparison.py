"""Runs a step once in plain Keras, and compares each layer on some rows with it on parts of them.

All runs eagerly, on a few rows, so nothing is compiled and one device has room.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, final

import numpy as np
import tensorflow as tf
from dist_common.arrays import map_arrays, row_count
from dist_common.contract import Tree, is_out_of_memory
from dist_common.proof.randomness import constant_draws
from dist_common.proof.tolerance import OUTPUT_TOLERANCE, differs, sample, scales, size

from .. import keras_api
from ..tracing import OneDevice, Stock, graphs
from . import _calls

# One activation on the other side of a kink changes a gradient by more than rounding.
_GRADIENT_FACTOR = 10
_ROUNDING_FACTOR = 2
_NEAR_ZERO = 0.01


def compare(
    step: Stock, surveyed: Any, batch: Tree, rows: int, layers: Sequence[Any], rounding: float
) -> list[str | None]:
    """For each layer, why it cannot be split, if so. No variable is changed in the end."""
    written = graphs.written_variables(surveyed)
    # A gate that starts at zero would hide what lies behind it.
    dormant = [
        variable
        for variable in graphs.variables_of(surveyed)
        if variable.dtype.is_floating and np.abs(variable.numpy()).max(initial=0) < _NEAR_ZERO
    ]
    tolerance = max(OUTPUT_TOLERANCE, _ROUNDING_FACTOR * rounding)
    with restored([*written, *dormant]), _in_full_precision():
        rng = np.random.default_rng(0)
        for variable in dormant:
            variable.assign(tf.cast(rng.uniform(0.05, 0.1, variable.shape), variable.dtype))
        recorder = _record(step, batch, rows, layers)
        return [recorder.judge(layer, tolerance) for layer in layers]


def _record(step: Stock, batch: Tree, rows: int, layers: Sequence[Any]) -> "_Recorder":
    def run(batch: Tree) -> _Recorder:
        recorder = _Recorder(layers)
        with recorder.active():
            step(batch)
        return recorder

    if (total := row_count(batch)) and _calls.share_rows(_calls.tensors_in(batch)):
        chosen = np.linspace(0, total - 1, rows).astype(int)
        chosen[2] = chosen[0]  # For layers that relate only rows which are alike.
        with contextlib.suppress(Exception):  # The step may insist on its batch size.
            return run(map_arrays(lambda array: tf.gather(array, chosen), batch))
    return run(batch)


@contextlib.contextmanager
def restored(variables: Sequence[Any]) -> Iterator[Callable[[], None]]:
    saved = [(variable, variable.numpy()) for variable in variables]

    def restore() -> None:
        for variable, value in saved:
            variable.assign(value)

    try:
        yield restore
    finally:
        restore()


@contextlib.contextmanager
def _in_full_precision() -> Iterator[None]:
    """A GPU uses TensorFloat-32 for some row counts and not for others."""
    enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(enabled)


@final
class _Recorder(OneDevice):
    first_copies = True

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        self._calls: dict[Any, list[Any]] = {layer: [] for layer in layers}
        self._judging = False
        #: Those of the run on all rows, which the runs on parts use too.
        self._moments: list[Any] = []
        self._moments_used = 0

    def update(self, *args: Any, **kwargs: Any) -> None:
        """The optimizer has no bearing on this."""

    def operation_seed(self, stock: Stock, seed: Any) -> tuple[int, int]:
        """Leaves the script's own sequence of `tf.random` draws where it is."""
        return 1, 1

    def call_layer(self, stock: Stock, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if layer in self._calls and not self._judging:
            call = functools.partial(stock, layer), (args, kwargs), keras_api.call_context()
            self._calls[layer].append(call)
        return stock(layer, *args, **kwargs)

    def moments(self, stock: Stock, /, *args: Any) -> Any:
        if not self._judging:
            return stock(*args)
        if self._moments_used == len(self._moments):
            self._moments.append([tf.stop_gradient(moment) for moment in stock(*args)])
        self._moments_used += 1
        return self._moments[self._moments_used - 1]

    def judge(self, layer: Any, tolerance: float) -> str | None:
        self._judging = True
        if not self._calls[layer]:
            return "the comparison did not reach it"
        try:
            for function, arguments, context in self._calls[layer]:
                with self.active(), context():
                    if reason := self._judge_call(layer, function, arguments, tolerance):
                        return reason
        except Exception as error:  # Whatever fails on a part of the rows is given all of them.
            if is_out_of_memory(error):
                raise
            return f"it fails on a part of the rows ({type(error).__name__})"
        return None

    def _judge_call(self, layer: Any, call: Stock, arguments: Tree, tolerance: float) -> str | None:
        inputs = _calls.tensors_in(arguments)
        if not _calls.share_rows(inputs) or (rows := len(inputs[0])) < 2:
            return "its inputs do not all have one entry per row"
        draws: list[Sequence[Any]] = []
        self._moments = []
        weights = [keras_api.tf_variable(w) for w in getattr(layer, "trainable_weights", ())]
        # Spectral normalization changes its kernel in every call.
        with restored(keras_api.normalized_variables(layer)) as restore:
            with constant_draws(draws.append):
                whole = self._run(call, arguments, weights, [(0, rows)], restore)
            with constant_draws(lambda shape: None):
                parts = self._run(call, arguments, weights, [(0, 1), (1, rows)], restore)
        if any(not len(s) or (s[0] is not None and int(s[0]) % rows) for s in draws):
            return "it draws one random value for many rows"
        outputs = zip(parts[0], whole[0], strict=True)
        if any(differs(ours, stock, tolerance * size(stock)) for ours, stock in outputs):
            return "a row's result depends on the other rows"
        for found, expected in zip(parts[1:], whole[1:], strict=True):
            for ours, stock, scale in zip(found, expected, scales(expected), strict=True):
                if differs(ours, stock, _GRADIENT_FACTOR * tolerance * scale):
                    return "its gradient depends on how the rows are grouped"
        return None

    def _run(
        self,
        call: Stock,
        arguments: Tree,
        weights: list[Any],
        spans: list[tuple[int, int]],
        restore: Callable[[], None],
    ) -> list[list[Any]]:
        """The outputs, the inputs' gradients, the weights', and the sparse ones' squares."""
        inputs = [t for t in _calls.tensors_in(arguments) if t.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            pieces = []
            for start, stop in spans:
                restore()
                self._moments_used = 0
                args, kwargs = _calls.map_rows(lambda t: t[start:stop], arguments)  # noqa: B023
                results = _calls.tensors_in(call(*args, **kwargs))
                masks = [mask for mask in map(keras_api.get_mask, results) if mask is not None]
                pieces.append([*results, *masks])
            outputs = [tf.concat(list(parts), 0) for parts in zip(*pieces, strict=True)]
            floats = [tf.cast(t, tf.float32) for t in outputs if t.dtype.is_floating]
            # No two elements count alike, so that rows which are equal still tell.
            target = sum(tf.reduce_sum(t * _pattern(t)) for t in floats) + tf.zeros(())
        of_inputs, of_weights = tape.gradient(target, [inputs, weights])
        squares = [
            tf.IndexedSlices(tf.square(g.values), g.indices, g.dense_shape)
            for g in of_weights
            if isinstance(g, tf.IndexedSlices)
        ]
        return [
            [sample(tf.convert_to_tensor(t)) for t in group if t is not None]
            for group in (outputs, of_inputs, of_weights, squares)
        ]


def _pattern(like: Any) -> Any:
    return tf.random.stateless_normal(like.shape, (1, 1))
