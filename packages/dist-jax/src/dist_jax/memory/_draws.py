"""Some rows of a random array, so that a piece draws the very numbers of the whole batch.

JAX's default generator makes each number from the key and the number's position alone.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from dist_common.memory.graph import Node
from jax.extend.random import threefry2x32_p

from ._graph import operands


def can_draw_rows(node: Node) -> bool:
    key, result = operands(node)[0].aval, node.operation.avals[0]
    is_plain = not key.shape and key.dtype == jax.eval_shape(_trial_key).dtype
    is_one_stream = node.operation.equation.params.get("num_streams", 1) == 1
    is_counted = result.dtype.itemsize <= 4 and math.prod(result.shape[1:]) < 1 << 32
    return is_plain and is_one_stream and is_counted and _agrees(result.dtype, _is_by_position())


def rows_of(key: Any, rows: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """`shape` is that of one row."""
    size = math.prod(shape)
    high, start = _wide_product(rows.astype(jnp.uint32)[:, None], size)
    low = start + jnp.arange(size, dtype=jnp.uint32)
    words = jnp.broadcast_arrays(*jax.random.key_data(key), high + (low < start), low)
    first, second = threefry2x32_p.bind(*words)
    return (first ^ second).astype(dtype).reshape(len(rows), *shape)


def _wide_product(a: Any, b: int) -> tuple[Any, Any]:
    """The high and the low word, where 64 bits may be switched off."""
    (a1, a0), (b1, b0) = (a >> 16, a & 0xFFFF), map(np.uint32, divmod(b, 1 << 16))
    middle = a1 * b0 + (a0 * b0 >> 16)
    carried = a0 * b1 + (middle & 0xFFFF)
    return a1 * b1 + (middle >> 16) + (carried >> 16), a * np.uint32(b)


def _trial_key() -> Any:
    return jax.random.key(1, impl="threefry2x32")


def _is_by_position() -> bool:
    return bool(jax.config.values.get("jax_threefry_partitionable", True))


@functools.cache
def _agrees(dtype: Any, setting: bool) -> bool:
    """With this release of JAX, under that setting."""
    with jax.ensure_compile_time_eval():
        ours = rows_of(_trial_key(), jnp.array([2, 0]), (3, 5), dtype)
        return np.array_equal(
            ours, np.asarray(jax.random.bits(_trial_key(), (3, 3, 5), dtype))[[2, 0]]
        )
