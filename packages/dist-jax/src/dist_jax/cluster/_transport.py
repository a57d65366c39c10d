"""Carries bytes between the processes, through one device of each."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def all_to_all(mesh: Any) -> Callable[[Any], Any]:
    one_each = {device.process_index: device for device in mesh.devices.flat}
    processes, spec = Mesh(list(one_each.values()), "processes"), PartitionSpec("processes")
    sharding = NamedSharding(processes, spec)
    swap = jax.jit(
        jax.shard_map(
            lambda rows: jax.lax.all_to_all(rows, "processes", 0, 0, tiled=True),
            mesh=processes,
            in_specs=spec,
            out_specs=spec,
        )
    )

    def carry(rows: Any) -> Any:
        sent = jax.make_array_from_process_local_data(sharding, rows)
        return np.asarray(swap(sent).addressable_data(0))

    return carry
