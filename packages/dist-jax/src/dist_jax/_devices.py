"""Devices, and the placing of state and data on them."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, final

import jax
import keras
from dist_common.context_vars import swapped
from dist_common.contract import (
    DeviceStats,
    Executor,
    Mode,
    Model,
    Rows,
    ShardStore,
    Topology,
    Tree,
)
from dist_common.keras_api import distribution_scope
from dist_common.model import variables_of
from dist_common.planning import Placement
from dist_common.ranks import ProcessGroup, check_same_devices

from . import keras_api
from ._transfers import is_readable
from .cluster import connect_processes
from .executor import JaxExecutor
from .sharding import DataSharding, JaxShardStore, OwnDistribution, Spreading


def topology_for(placement: Placement, group: ProcessGroup) -> "JaxTopology":
    devices = jax.local_devices(backend=placement.device_type)[: placement.num_devices]
    # On JAX's default device alone, arrays need no layout at all.
    if not placement.distributed and devices == jax.local_devices()[:1]:
        return JaxTopology(placement, devices, None, group)
    check_same_devices(str(placement), group)
    everyones = devices
    if group.size > 1:
        by_id = {device.id: device for device in jax.devices(placement.device_type)}
        ids = group.gather([device.id for device in devices], "the opening of a scope")
        everyones = [by_id[device_id] for own in ids for device_id in own]
    distribution = OwnDistribution(everyones, placement.shard)
    if group.size > 1:
        connect_processes(distribution, group)
    return JaxTopology(placement, devices, distribution, group)


def topology_of(distribution: Any, group: ProcessGroup) -> "JaxTopology":
    """For a distribution that the user made, such as a `ModelParallel`."""
    devices = distribution.device_mesh.backend_mesh.local_devices
    placement = Placement(devices[0].platform, len(devices), distributed=True)
    if group.size > 1:
        connect_processes(distribution, group)
    topology = JaxTopology(placement, devices, distribution, group)
    topology.user_defined = True
    # On TPUs, neither the processes' indices nor the devices' order follow the ranks.
    indices, mesh = group.gather(jax.process_index(), "the mesh"), distribution.device_mesh
    by_rows = mesh.backend_mesh.devices.swapaxes(
        0, mesh.axis_names.index(distribution.batch_dim_name)
    )
    parts = [{d.process_index for d in part} for part in by_rows.reshape(len(by_rows), -1)]
    if all(len(part) == 1 for part in parts):
        topology.row_holders = [indices.index(*part) for part in parts]
    return topology


@final
class JaxTopology(Topology):
    def __init__(
        self,
        placement: Placement,
        devices: Sequence[Any],
        distribution: Any | None,
        group: ProcessGroup,
    ) -> None:
        self.group = group
        self.placement = placement
        self.devices = devices
        self.num_replicas = keras_api.replicas_of(distribution) if distribution else 1
        self.distribution = distribution
        self.sharding = DataSharding(distribution)
        self._lone: JaxTopology | None = None

    @contextlib.contextmanager
    def scope(self) -> Iterator[Callable[[], None]]:
        with distribution_scope(self.distribution):
            yield self.make_default

    @contextlib.contextmanager
    def alone(self, model: Model) -> Iterator[Topology]:
        if self._lone is None:
            placement = Placement(self.placement.device_type, 1)
            self._lone = JaxTopology(placement, self.devices[:1], None, ProcessGroup())
        with keras_api.own_copies(model, self.devices[0]), self._lone.scope():
            yield self._lone

    def make_default(self) -> None:
        if keras.distribution.distribution() is None:
            keras.distribution.set_distribution(self.distribution)

    def device_stats(self) -> list[DeviceStats]:
        return list(map(_stats_of, self.devices))

    def share_of(self, variable: Any) -> float:
        if not isinstance(array := getattr(variable, "value", None), jax.Array):
            return 1
        return math.prod(array.sharding.shard_shape(array.shape)) / array.size if array.size else 1

    def shard_store(self) -> ShardStore | None:
        if self.distribution is None or not (self.placement.shard or self.user_defined):
            return None
        return JaxShardStore(self.distribution.device_mesh.backend_mesh)

    def as_if_whole(self) -> contextlib.AbstractContextManager[None]:
        return (
            swapped(self.distribution, is_pretending=True)
            if self.distribution
            else super().as_if_whole()
        )

    def spans_processes(self, variable: Any) -> bool:
        return not is_readable(variable.value)

    def place(self, model: Model) -> None:
        keras_api.sync(model)
        variables = variables_of(model)
        for variable in variables:
            keras_api.lay_out(variable, self.distribution)
        keras_api.unshare(variables)

    def executor(self, model: Model, mode: Mode) -> Executor:
        return JaxExecutor(
            model, mode, self, self.sharding, Spreading(model, mode, self.distribution)
        )

    def batches(self, adapter: Any) -> Callable[[], Iterable[Tree]]:
        return functools.partial(keras_api.batches_of, adapter)

    def row_order(self, adapter: Any) -> Callable[[], Rows]:
        return functools.partial(keras_api.row_order, adapter, self.group)

    def upload(self, table: Tree) -> Tree:
        return jax.block_until_ready(self.sharding.replicate(keras_api.keep_64_bits(table)))

    def wait(self) -> None:
        for array in jax.live_arrays(self.placement.device_type):
            # A failed computation is reported where its result is used.
            with contextlib.suppress(RuntimeError):
                array.block_until_ready()


def _stats_of(device: Any) -> DeviceStats:
    name, memory = "CPU" if device.platform == "cpu" else device.device_kind, device.memory_stats()
    if not memory:
        return DeviceStats(name)
    names = "peak_bytes_in_use", "bytes_limit", "bytes_in_use"
    return DeviceStats(name, *(memory.get(each, 0) for each in names))
