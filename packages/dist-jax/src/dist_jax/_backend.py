"""Starts JAX and turns placements into topologies."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, final

import jax
import keras
from dist_common.contract import Backend, Topology
from dist_common.detection import (
    Cluster,
    Hardware,
    installed_versions,
    left_out_by,
    missing_support,
)
from dist_common.keras_api import install
from dist_common.planning import DEVICE_TYPES, Inventory, Placement, Request
from dist_common.ranks import ProcessGroup, oldest_gpu

from . import _patches, keras_api
from ._devices import JaxTopology, topology_for, topology_of
from .cluster import join
from .executor import enable_compile_cache
from .sharding import OwnDistribution

_CPU_ONLY = (
    "JAX started without it, since the first scope asked for device='cpu'. To use both in one "
    "process, open the accelerator's scope first"
)


@final
class JaxBackend(Backend):
    name = "jax"
    version = jax.__version__
    patches = _patches.PATCHES

    def __init__(self) -> None:
        self._adopted: dict[Any, JaxTopology] = {}
        self._group: ProcessGroup | None = None
        self._is_cpu_only = False

    def start(self, request: Request, hardware: Hardware, cluster: Cluster) -> Inventory:
        if request.parameter_servers or cluster.has_parameter_servers:
            raise ValueError(
                "Parameter servers were requested, but JAX has none. Use scope(shard=True) to "
                "spread a large model over the workers, or KERAS_BACKEND=tensorflow."
            )
        if request.tpu not in ("", "local"):
            raise ValueError(
                f"tpu={request.tpu!r} names a remote TPU, but JAX only drives the chips of the "
                "machine that it runs on. Run the script on the TPU VM, without `tpu`."
            )
        if request.gpu_memory_growth and hardware.gpus:
            _allocate_on_demand()
        if request.num_devices and request.device in ("auto", "cpu"):
            # Refused once JAX runs. The plan then finds too few devices and explains.
            with contextlib.suppress(RuntimeError):
                jax.config.update("jax_num_cpu_devices", request.num_devices)
        is_accelerated = hardware.preferred_device_type != "cpu"
        if request.device == "cpu" and is_accelerated and not keras_api.jax_has_started():
            jax.config.update("jax_platforms", "cpu")  # JAX would reserve every accelerator.
            self._is_cpu_only = True
        if self._group is None:
            install(_patches.BEFORE_JOINING if cluster.world_size > 1 or hardware.tpu else [])
            self._group = join(cluster, request, hardware)
            install(_patches.of_several_processes(self._group) if self._group.size > 1 else [])
        jax.devices()  # A broken plugin raises here with its cause, instead of counting as absent.
        counts, obstacles = {}, {}
        for kind in DEVICE_TYPES:
            try:
                counts[kind] = len(jax.local_devices(backend=kind))
            except RuntimeError as error:
                if kind == hardware.preferred_device_type or (kind == "gpu" and hardware.gpus):
                    found = _obstacle(kind, hardware, error)
                    obstacles[kind] = _CPU_ONLY if self._is_cpu_only else found
        # XLA tunes a program's GPU kernels on all of its processes together, so one that missed
        # the cache would wait for good for one that hit it.
        if request.tune and (self._group.size == 1 or "gpu" not in counts):
            enable_compile_cache()
        return Inventory(counts, obstacles, self._group.size, oldest_gpu(self._group, hardware))

    def before_first_use(self, callback: Callable[[], object]) -> None:
        install(_patches.of_launcher(callback))

    def topology(self, placement: Placement) -> Topology:
        return topology_for(placement, self._group or ProcessGroup())

    def native_topology(self, adopt: bool) -> Topology | None:
        distribution = keras.distribution.distribution()
        if not adopt or distribution is None or isinstance(distribution, OwnDistribution):
            return None
        if distribution not in self._adopted:
            self._adopted[distribution] = topology_of(distribution, self._group or ProcessGroup())
        return self._adopted[distribution]

    def profile(self, folder: Path) -> contextlib.AbstractContextManager[object]:
        return jax.profiler.trace(folder)


def _allocate_on_demand() -> None:
    setting = "XLA_PYTHON_CLIENT_PREALLOCATE"
    if keras_api.jax_has_started() and os.environ.get(setting, "").lower() not in ("false", "0"):
        raise RuntimeError(
            "GPU memory growth was requested, but JAX has already started and reserved its "
            f"memory. Ask before any other scope, array or model, or set {setting}=false."
        )
    os.environ[setting] = "false"


def _obstacle(kind: str, hardware: Hardware, error: Exception) -> str:
    return (
        left_out_by(jax.config.jax_platforms, kind)
        or missing_support("jax", kind, hardware, installed_versions())
        or f"JAX could not start it ({error}). Check that the driver suits this JAX release"
    )
