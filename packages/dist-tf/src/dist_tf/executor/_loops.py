"""Functions of a whole block: its data, its rows if the data is a table, and its step count.

The count is an argument, not a constant, so one program serves blocks of any length.
"""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf
from dist_common.arrays import arrays_in, map_arrays
from dist_common.contract import STEPS_DONE, Mode, Tree, own_rows


def batch_at(index: Any, data: Tree, rows: Any) -> Tree:
    return map_arrays(lambda a: tf.gather(a, index if rows is None else rows[index]), data)


def over_block(step: Any, mode: Mode, xla: bool, stops_at_nan: bool, block: Any) -> Any:
    """Gives the last step's logs, or all predictions."""
    outputs = step.structured_outputs
    stops_at_nan = stops_at_nan and isinstance(outputs, dict) and "loss" in outputs

    def packed(results: Iterable[Any]) -> Tree:
        remaining = iter(results)
        return map_arrays(lambda _: next(remaining), outputs)

    def loop(data: Tree, rows: Any, count: Any) -> Tree:
        def advance(index: Any, carried: list[Any]) -> Any:
            results = arrays_in(step(own_rows(batch_at(index, data, rows))))
            if mode == "predict":
                results = [s.write(index, new) for s, new in zip(carried, results, strict=True)]
            return index + 1, results

        if mode == "predict":
            # XLA needs a constant size; TensorFlow needs at least one step to learn the shape.
            count = tf.maximum(count, 1)
            size = (arrays_in(data)[0] if rows is None else rows).shape[0] if xla else count
            empty = [tf.TensorArray(o.dtype, size, infer_shape=False) for o in arrays_in(outputs)]
        else:
            empty = [tf.zeros(output.shape, output.dtype) for output in arrays_in(outputs)]

        def goes_on(index: Any, carried: list[Any]) -> Any:
            if not stops_at_nan:
                return index < count
            return (index < count) & tf.reduce_all(tf.math.is_finite(packed(carried)["loss"]))

        done, results = tf.while_loop(goes_on, advance, (0, empty), parallel_iterations=1)
        final = packed(r.stack() if mode == "predict" else r for r in results)
        return final | {STEPS_DONE: done} if stops_at_nan else final

    return tf.function(loop, jit_compile=xla, autograph=False).get_concrete_function(*block)


def for_all(test: Callable[[Tree], Any], block: Any) -> Any:
    """Gives whether every batch passes the test."""

    def loop(data: Tree, rows: Any, count: Any) -> Any:
        def advance(index: Any, passed: Any) -> Any:
            return index + 1, passed & test(batch_at(index, data, rows))

        return tf.while_loop(lambda index, _: index < count, advance, (0, True))[1]

    return tf.function(loop, jit_compile=True, autograph=False).get_concrete_function(*block)
