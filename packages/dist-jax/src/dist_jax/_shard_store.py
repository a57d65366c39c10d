"""Sharded variables in a checkpoint, through Orbax: each process handles its own parts."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, final

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import tensorstore
from dist_common import ShardStore, StoredArray
from jax.sharding import NamedSharding, PartitionSpec, make_single_device_sharding

from ._distributions import axis_to_shard

_ARRAYS = "arrays"


@final
class OrbaxStore(ShardStore):
    def __init__(self, mesh: Any | None) -> None:
        self._mesh = mesh
        self._checkpointer = ocp.StandardCheckpointer()

    def write(
        self, folder: Path, variables: Sequence[Any]
    ) -> tuple[list[StoredArray], Callable[[], None]]:
        arrays = [variable.value for variable in variables]
        stored = [
            (array.shape, array.dtype.name, int(checksum))
            for array, checksum in zip(arrays, _checksums(arrays), strict=True)
        ]
        self._checkpointer.save(folder / _ARRAYS, arrays)
        return stored, self._checkpointer.wait_until_finished

    def read(self, folder: Path, stored: Sequence[StoredArray]) -> list[Any]:
        """With TensorStore, which Orbax writes through.

        On damaged files Orbax's own `restore` abandons reads in flight, and skips a barrier at
        which the other ranks wait.
        """
        files = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder / _ARRAYS}/"}}
        opening = [
            tensorstore.open({"driver": "zarr", "kvstore": files, "path": str(number)}, read=True)
            for number in range(len(stored))
        ]
        return [self._read_own_parts(source.result()) for source in opening]

    def _read_own_parts(self, source: Any) -> Any:
        sharding = self._sharding_for(source.shape)
        parts = sharding.addressable_devices_indices_map(source.shape)
        reading = {device: source[part].read() for device, part in parts.items()}
        pieces = [jax.device_put(piece.result(), device) for device, piece in reading.items()]
        return jax.make_array_from_single_device_arrays(source.shape, sharding, pieces)

    def are_whole(self, arrays: Sequence[Any], stored: Sequence[StoredArray]) -> bool:
        return [int(found) for found in _checksums(arrays)] == [saved for *_, saved in stored]

    def _sharding_for(self, shape: Sequence[int]) -> Any:
        """The variables may not exist yet, so arrays arrive spread as thinly as they can be."""
        if self._mesh is None:
            return make_single_device_sharding(jax.local_devices()[0])
        chosen = axis_to_shard(shape, self._mesh.size)
        axes = [self._mesh.axis_names if axis == chosen else None for axis in range(len(shape))]
        return NamedSharding(self._mesh, PartitionSpec(*axes))


@jax.jit
def _checksums(arrays: Sequence[Any]) -> list[Any]:
    """Orbax keeps none for the values. This one is the same however an array is split."""
    words = (jax.lax.bitcast_convert_type(a, f"uint{min(32, 8 * a.itemsize)}") for a in arrays)
    return [part.sum(dtype=jnp.uint32) for part in words]
