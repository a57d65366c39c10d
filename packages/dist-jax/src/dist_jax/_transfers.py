"""Moves arrays between the host and devices that may belong to several processes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def is_readable(array: Any) -> bool:
    """Whether this process holds all of it."""
    return bool(
        not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated
    )


def to_host(array: Any) -> Any:
    if is_readable(array):
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)


def parked(array: Any) -> Callable[[], Any]:
    """Copies this process's shards to the host. The result puts them back as they were."""
    shape, sharding, is_committed = array.shape, array.sharding, array.committed
    shards = {str(shard.index): shard.data for shard in array.addressable_shards}
    copies = {index: np.array(data) for index, data in shards.items()}
    if not is_committed:  # A committed array would compile the step again.
        return lambda: jax.device_put(*copies.values())
    return lambda: jax.make_array_from_callback(shape, sharding, lambda index: copies[str(index)])


def put(array: Any, sharding: Any) -> Any:
    """Every process passes the same whole array, and takes its devices' pieces from it.

    `jax.device_put` would compare the processes' arrays first, in a collective.
    """
    if sharding.is_fully_addressable and is_readable(array):
        local = not isinstance(array, jax.Array) or array.is_fully_addressable
        return jax.device_put(array if local else to_host(array), sharding)
    if isinstance(array, jax.Array) and array.sharding.device_set == sharding.device_set:
        return jax.device_put(array, sharding)
    whole = to_host(array)
    # A CPU device would adopt a view, and so keep all of the array alive for its part.
    part = np.asarray if sharding.is_fully_replicated else np.array
    return jax.make_array_from_callback(whole.shape, sharding, lambda index: part(whole[index]))
