"""Exchanges between replicas, in the few types that collectives take.

NCCL takes float16, float32, float64 and int64, and a GPU sums no int32. A TPU sums no int64.
"""

from collections import defaultdict
from typing import Any

import tensorflow as tf

# On a TPU an int64 goes as four digits of 16 bits, whose sums over 32,768 cores fit an int32.
_SHIFTS, _DIGIT = (0, 16, 32, 48), 0xFFFF
# To copy a larger tensor costs more than its own collective.
_MOST_JOINED = 1 << 20


def summable(dtype: Any) -> Any:
    """It holds every value of the type. One of uint64 wraps around, and back."""
    if dtype.is_complex or dtype in (tf.float16, tf.float32, tf.float64):
        return dtype
    return tf.float32 if dtype.size <= 2 else tf.int64


def _packed(value: Any, on_tpu: bool = False) -> Any:
    value = tf.cast(value, summable(value.dtype))
    if value.dtype.is_complex:
        return tf.stack([tf.math.real(value), tf.math.imag(value)], -1)
    if on_tpu and value.dtype == tf.int64:
        return tf.cast(tf.bitwise.right_shift(value[..., None], _SHIFTS) & _DIGIT, tf.int32)
    return value


def _unpacked(value: Any, dtype: Any) -> Any:
    if dtype.is_complex:
        return tf.complex(value[..., 0], value[..., 1])
    if value.dtype == tf.int32:
        value = tf.reduce_sum(tf.bitwise.left_shift(tf.cast(value, tf.int64), _SHIFTS), -1)
    return tf.cast(value, dtype)


def over_replicas(values: list[Any], on_tpu: bool, in_one: bool = False) -> list[Any]:
    """A collective takes one type, and sends its result to its input's device."""
    groups: dict[Any, dict[int, Any]] = defaultdict(dict)
    for place, value in enumerate(values):
        packed = tf.identity(_packed(value, on_tpu))
        groups[packed.dtype][place] = packed
    totals: dict[int, Any] = {}
    for group in groups.values():
        totals |= _sum_in_one(group) if in_one else _sum(group)
    return [_unpacked(totals[place], value.dtype) for place, value in enumerate(values)]


def _sum(values: Any) -> Any:
    return tf.distribute.get_replica_context().all_reduce("SUM", values)


def _sum_in_one(values: dict[int, Any]) -> dict[int, Any]:
    """Each collective between processes costs several round trips, however little it carries."""
    sizes = {place: value.shape.num_elements() for place, value in values.items()}
    small = {p: size for p, size in sizes.items() if size is not None and size <= _MOST_JOINED}
    if len(small) < 2:
        return dict(_sum(values))
    joined = tf.concat([tf.reshape(values[place], [-1]) for place in small], 0)
    joined, others = _sum((joined, {p: value for p, value in values.items() if p not in small}))
    parts = zip(small, tf.split(joined, list(small.values())), strict=True)
    return {place: tf.reshape(part, values[place].shape) for place, part in parts} | dict(others)


def gathered(strategy: Any, array: Any) -> Any:
    """All processes' rows, from outside the replicas."""
    parts = tf.split(_packed(array), devices := len(strategy.extended.worker_devices))
    own = strategy.experimental_distribute_values_from_function(
        lambda context: parts[context.replica_id_in_sync_group % devices]
    )
    return _unpacked(strategy.gather(own, axis=0), array.dtype)


def form_group(strategy: Any) -> None:
    """A step that fails while the replicas first meet breaks all collectives until a restart.

    Once they have met, a failure cancels only its own step's.
    """
    zeros = strategy.experimental_distribute_values_from_function(lambda _: tf.zeros(1))
    strategy.reduce("SUM", zeros, axis=None)
