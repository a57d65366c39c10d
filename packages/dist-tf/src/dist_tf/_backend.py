"""Starts TensorFlow and turns placements into strategies."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, final

import tensorflow as tf
from dist_common.contract import Backend, Strategies, Topology
from dist_common.detection import Cluster, Hardware, detect, installed_versions, missing_support
from dist_common.keras_api import install
from dist_common.planning import Inventory, Placement, Request
from dist_common.ranks import ProcessGroup, oldest_gpu, transport

from . import _patches, keras_api
from ._devices import TfTopology
from .cluster import Workers, all_to_all, initial_values
from .parameter_servers import ServerTopology

_NO_SHARDING = (
    "shard=True was requested, but TensorFlow's strategies keep a whole model on every device. "
    "Use KERAS_BACKEND=jax, which shards; get_strategy('ParameterServerStrategy') for large "
    "embeddings; or save memory with precision='auto' and gradient_accumulation_steps."
)


@final
class TfBackend(Backend, Strategies):
    name = "tensorflow"
    version = tf.__version__
    patches = _patches.PATCHES

    def __init__(self) -> None:
        self._topologies: dict[Any, TfTopology] = {}
        self._default: TfTopology | None = None
        self._tpu_resolver: Any = None
        self._tpu_obstacle: str | None = None
        self._workers: Workers | None = None
        self._servers: ServerTopology | None = None

    def start(self, request: Request, hardware: Hardware, cluster: Cluster) -> Inventory:
        if request.shard:
            raise ValueError(_NO_SHARDING)
        if request.device == "cpu" and not keras_api.tf_has_started():
            tf.config.set_visible_devices([], "GPU")  # It would reserve their memory as it starts.
        if request.gpu_memory_growth:
            _allocate_on_demand()
        if request.num_devices and request.device in ("auto", "cpu"):
            # Refused once TensorFlow runs. The plan then finds too few devices and explains.
            with contextlib.suppress(RuntimeError):
                tf.config.set_logical_device_configuration(
                    tf.config.list_physical_devices("CPU")[0],
                    [tf.config.LogicalDeviceConfiguration()] * request.num_devices,
                )
        if (request.parameter_servers or cluster.has_parameter_servers) and self._servers is None:
            install(_patches.OF_PARAMETER_SERVERS)
            self._servers = ServerTopology(cluster)
            self._topologies[self._servers.strategy] = self._servers
            self._servers.partition_with(...)
        if self._servers is not None:
            if request.parameter_servers:
                self._servers.partition_with(request.partitioner)
            return Inventory({self._servers.placement.device_type: 1})
        if request.device in ("auto", "tpu") and self._tpu_resolver is None:
            self._start_tpu(request.tpu.strip() or _named_tpu(), hardware)
        if cluster.world_size > 1 and self._workers is None:
            if tf.distribute.has_strategy():
                self.adopt(tf.distribute.get_strategy())
            self._workers = self._workers or Workers.meet(cluster, request, hardware)
        counts = {"cpu": _count("CPU"), "gpu": _count("GPU")}
        obstacles = {"tpu": self._tpu_obstacle or "TensorFlow finds no core on it"}
        if self._tpu_resolver is not None:
            counts["tpu"] = len(tf.config.list_logical_devices("TPU"))
        if hardware.gpus and not counts["gpu"]:
            obstacles["gpu"] = _gpu_obstacle(hardware)
        group = self._workers.group if self._workers else ProcessGroup()
        return Inventory(counts, obstacles, group.size, oldest_gpu(group, hardware))

    def before_first_use(self, callback: Callable[[], object]) -> None:
        def outside_any_graph() -> None:
            with tf.init_scope():
                callback()

        def make_mirrored(kind: type, /, *args: Any, **kwargs: Any) -> Any:
            if kind is tf.distribute.MirroredStrategy and detect().cluster.world_size > 1:
                outside_any_graph()
                jobs = (s for s, topology in self._topologies.items() if topology.group.size > 1)
                return next(jobs, None) or object.__new__(kind)
            return object.__new__(kind)

        install(_patches.of_launcher(outside_any_graph, make_mirrored))

    def _start_tpu(self, name: str, hardware: Hardware) -> None:
        remote = name not in ("", "local")
        if not remote and (hardware.tpu is None or self._tpu_obstacle):
            return
        try:
            # An attached TPU has to be called "local": no name means asking the metadata server.
            resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=name or "local")
            tf.config.experimental_connect_to_cluster(resolver)
            tf.tpu.experimental.initialize_tpu_system(resolver)
        except (tf.errors.OpError, RuntimeError, ValueError) as error:
            if remote:
                raise RuntimeError(
                    f"The TPU {name!r} could not be started ({error}). Check its name and state."
                ) from error
            self._tpu_obstacle = (
                f"TensorFlow could not start it ({error}). Install a TensorFlow build with TPU "
                "support, or use KERAS_BACKEND=jax"
            )
        else:
            self._tpu_resolver = resolver

    def topology(self, placement: Placement) -> Topology:
        if self._servers is not None:
            return self._servers
        if placement.multi_worker and placement.device_type != "tpu":
            workers = self._workers or Workers.alone()
            strategy = workers.strategy(placement)
            return self._register(placement, list(strategy.extended.worker_devices), strategy)
        devices = _logical_devices(placement.device_type.upper())
        if placement.device_type == "tpu":
            if placement.num_devices != len(devices):
                raise ValueError(
                    f"num_devices={placement.num_devices} was requested, but TPUStrategy uses all "
                    f"{len(devices)} cores. Leave num_devices out, or set TPU_VISIBLE_CHIPS."
                )
            return self._register(placement, devices, tf.distribute.TPUStrategy(self._tpu_resolver))
        devices = devices[: placement.num_devices]
        if not placement.distributed:
            return TfTopology(placement, devices, None, ProcessGroup())
        # Virtual CPUs share their memory, and need no collectives.
        reduction = tf.distribute.ReductionToOneDevice() if placement.device_type == "cpu" else None
        with keras_api.unused_collective_keys(tf.distribute.MirroredStrategy):
            strategy = tf.distribute.MirroredStrategy(devices, cross_device_ops=reduction)
        return self._register(placement, devices, strategy)

    def _register(self, placement: Placement, devices: list[str], strategy: Any) -> TfTopology:
        group = self._workers.group if self._workers else ProcessGroup()
        if group.size > 1 and not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            raise RuntimeError(
                f"The job has {group.size} processes, but a {type(strategy).__name__} spans only "
                "one. Use dist.scope() or dist.get_strategy in its place, or run one process."
            )
        if group.size > 1:
            initial_values.groups[strategy.extended] = group
        if group.size > 1 and not group.all_to_all:
            transport.connect(group, all_to_all(devices[0], group.size))
        self._topologies[strategy] = TfTopology(placement, devices, strategy, group)
        return self._topologies[strategy]

    def native_topology(self, adopt: bool) -> Topology | None:
        if not tf.distribute.has_strategy():
            return (
                self._default if self._default and keras_api.in_default_strategy_scope() else None
            )
        if adopt:
            self.adopt(tf.distribute.get_strategy())
        return self._topologies.get(tf.distribute.get_strategy())

    def adopt(self, strategy: Any) -> None:
        synchronous = (
            tf.distribute.MirroredStrategy,
            tf.distribute.MultiWorkerMirroredStrategy,
            tf.distribute.OneDeviceStrategy,
            tf.distribute.TPUStrategy,
        )
        if isinstance(strategy, synchronous) and strategy not in self._topologies:
            devices = list(strategy.extended.worker_devices)
            if self._workers is None and isinstance(strategy, synchronous[1]):
                self._workers = Workers.adopt(strategy)
            device_type = tf.DeviceSpec.from_string(devices[0]).device_type.lower()
            self._register(
                Placement(device_type, len(devices), distributed=True), devices, strategy
            )

    def strategy(self, topology: Topology) -> Any:
        assert isinstance(topology, TfTopology)
        if topology.strategy is None:
            self._default = topology
        return topology.strategy or tf.distribute.get_strategy()

    def accelerator_handle(self, topology: Topology) -> Any:
        if topology.placement.device_type == "tpu":
            return self._tpu_resolver
        return tf.config.list_logical_devices("GPU")

    def profile(self, folder: Path) -> contextlib.AbstractContextManager[object]:
        profile: contextlib.AbstractContextManager[object]
        profile = tf.profiler.experimental.Profile(str(folder))
        return profile

    def enable_auto_clustering(self) -> None:
        tf.config.optimizer.set_jit("autoclustering")


def _named_tpu() -> str:
    if address := os.environ.get("COLAB_TPU_ADDR", "").strip():
        return f"grpc://{address}"
    return os.environ.get("TPU_NAME", "").strip()


def _count(kind: str) -> int:
    """Of logical devices, without listing them, which would start TensorFlow."""
    return sum(
        len(tf.config.get_logical_device_configuration(device) or [device])
        for device in tf.config.get_visible_devices(kind)
    )


def _logical_devices(kind: str) -> list[str]:
    return [device.name for device in tf.config.list_logical_devices(kind)]


def _allocate_on_demand() -> None:
    try:
        for gpu in tf.config.get_visible_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)
    except RuntimeError as error:
        raise RuntimeError(
            "GPU memory growth was requested, but TensorFlow has already started and reserved "
            "its memory. Ask before any other scope, tensor or model, or set "
            "TF_FORCE_GPU_ALLOW_GROWTH=true instead."
        ) from error


def _gpu_obstacle(hardware: Hardware) -> str:
    if tf.config.list_physical_devices("GPU"):
        return (
            "tf.config.set_visible_devices or a first scope with device='cpu' has hidden it. "
            "Remove that call, or open the GPU's scope first"
        )
    return missing_support("tensorflow", "gpu", hardware, installed_versions()) or (
        'TensorFlow could not start it. Run `pip install --upgrade "tensorflow[and-cuda]"`'
    )
