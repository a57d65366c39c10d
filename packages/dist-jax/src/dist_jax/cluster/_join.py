"""Connects this process's JAX to the others', or adopts a connection that is already up."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras
import numpy as np
from dist_common.detection import Address, Cluster, Hardware, free_ports
from dist_common.planning import Request
from dist_common.ranks import (
    FRAMEWORK_GRACE_SECONDS,
    ProcessGroup,
    check_not_started,
    meet,
    own_gpus,
    transport,
)
from jax.sharding import NamedSharding, PartitionSpec

from .. import keras_api
from .._transfers import is_readable, put, to_host
from ._adopt import adopt
from ._transport import all_to_all


def join(cluster: Cluster, request: Request, hardware: Hardware) -> ProcessGroup:
    if cluster.world_size == 1 or jax.distributed.is_initialized():
        # Only JAX can tell that a TPU host belongs to a pod.
        if jax.process_count() == 1:
            return ProcessGroup()
        group = adopt(request.timeout)
        if not jax.distributed.is_initialized():  # A pod runs without it, but Orbax does not.
            chief = Address(group.hosts[0], group.broadcast(free_ports(1)[0], "the start"))
            _coordinate(keras_api.start_coordination, chief, group, None, request.timeout)
        return group
    check_not_started(cluster, "JAX", keras_api.jax_has_started())
    assert cluster.coordinator is not None
    group = meet(cluster, request.timeout)
    gpus = list(own_gpus(group, hardware)) if request.device != "cpu" else None
    _coordinate(jax.distributed.initialize, cluster.coordinator, group, gpus, request.timeout)
    return group


def start_gloo_as_batch(stock: Callable[..., Any], /, **options: Any) -> Any:
    """Its thread inherits the policy, and so lets a running one finish when it wakes."""
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with contextlib.suppress(OSError):  # Some sandboxes have one policy only.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        return stock(**options)


def _coordinate(
    start: Callable[..., None],
    coordinator: Address,
    group: ProcessGroup,
    gpus: list[int] | None,
    timeout: float,
) -> None:
    own = Address(group.hosts[group.rank], coordinator.port)
    seconds = int(timeout) + FRAMEWORK_GRACE_SECONDS
    if keras_api.HAS_PREEMPTION_SETTING:  # The service would swallow SIGTERM.
        jax.config.update("jax_enable_preemption_service", False)
    start(
        str(Address(group.hosts[0], own.port) if own.is_loopback else coordinator),
        group.size,
        group.rank,
        local_device_ids=gpus or None,
        cluster_detection_method="deactivate",
        initialization_timeout=seconds,
        heartbeat_timeout_seconds=seconds,
        coordinator_bind_address=str(own) if coordinator.is_loopback else None,
    )


def connect_processes(distribution: Any, group: ProcessGroup) -> None:
    """Readies the collectives for a mesh that spans processes."""
    # Gloo gives the ranks 30 s to reach its first collective, which a slow compile would miss.
    mesh = distribution.device_mesh.backend_mesh
    ones = put(np.ones(mesh.size, np.float32), NamedSharding(mesh, PartitionSpec(mesh.axis_names)))
    total = jax.jit(jax.numpy.sum, out_shardings=NamedSharding(mesh, PartitionSpec()))
    group.barrier("the opening of a scope")
    with _output_as_errors():  # Gloo announces each connection, in the midst of the script's data.
        total(ones).block_until_ready()
        if not group.all_to_all:
            transport.connect(group, all_to_all(mesh))


@contextlib.contextmanager
def _output_as_errors() -> Iterator[None]:
    sys.stdout.flush()
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(output, 1)
        os.close(output)


def place_value(stock: Callable[..., Any], value: Any, layout: Any) -> Any:
    sharding = getattr(layout, "backend_layout", layout)
    from_one_process = not isinstance(value, jax.core.Tracer) and (
        not isinstance(value, jax.Array) or value.is_fully_addressable
    )
    if from_one_process and isinstance(sharding, NamedSharding):
        return put(value, sharding)
    return stock(value, layout)


def read_whole(
    group: ProcessGroup, stock: Callable[..., Any], array: Any, *args: Any, **kwargs: Any
) -> Any:
    """Any array and not only a variable's, since a kernel is saved with its adapter added."""
    try:
        return stock(array, *args, **kwargs)
    except RuntimeError:
        if is_readable(array):
            raise
    group.barrier("the reading of a sharded weight")
    return np.asarray(to_host(array), *args, **kwargs)


def write_own_copy(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A layer may compute what it saves, as one with LoRA does."""
    model = next((a for a in (*args, *kwargs.values()) if isinstance(a, keras.Model)), None)
    if model is None:
        return stock(*args, **kwargs)
    keras_api.sync(model)
    arrays = [keras_api.array_of(variable) for variable in model.variables]
    shared = [a for a in arrays if isinstance(a, jax.Array) and not a.is_fully_addressable]
    if not shared or not all(map(is_readable, shared)):
        return stock(*args, **kwargs)
    with keras_api.own_copies(model, shared[0].addressable_shards[0].device):
        return stock(*args, **kwargs)
