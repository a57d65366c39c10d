"""Devices, and the placing of state and data on them."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, final

import keras
import tensorflow as tf
from dist_common.arrays import map_arrays
from dist_common.contract import DeviceStats, Executor, Mode, Model, Rows, Topology, Tree, Way
from dist_common.data import QuickToClose
from dist_common.detection import detect
from dist_common.keras_api import python_batches, shuffle
from dist_common.memory.stages import CannotSplitError
from dist_common.model import compile_choices, optimizers_of, variables_of
from dist_common.planning import Placement
from dist_common.ranks import ProcessGroup
from dist_common.runtime.binding import runs_in_our_loop

from . import _kernels, _reading, keras_api
from .cluster import made_by_each_rank
from .executor import TfExecutor
from .replicas import Mirrored, ReplicatedStep
from .tracing import LocalStep, Step, UnsplitStep


class TfTopology(Mirrored):
    snapshots_arrays = True

    def __init__(
        self,
        placement: Placement,
        devices: Sequence[str],
        strategy: Any | None,
        group: ProcessGroup,
    ) -> None:
        self.group = group
        self.placement = placement
        self.devices = devices
        self.strategy = strategy
        self.num_replicas = strategy.num_replicas_in_sync if strategy else 1
        # Left alone, TensorFlow would put the work on the GPU.
        self._shuns_gpu = placement.device_type == "cpu" and bool(
            tf.config.get_visible_devices("GPU")
        )
        # Keras's "auto" means XLA on any host with an accelerator, unless a strategy is open.
        self._drops_xla = (strategy is not None or placement.device_type == "cpu") and any(
            device.device_type != "CPU" for device in tf.config.list_physical_devices()
        )

    def _device(self) -> AbstractContextManager[None]:
        return _kernels.on_cpu(self.devices[0]) if self._shuns_gpu else contextlib.nullcontext()

    @contextlib.contextmanager
    def scope(self) -> Iterator[Callable[[], None]]:
        # TensorFlow keeps open scopes on the default graph, which `clear_session` replaces.
        restore = keras_api.default_graph_restorer()
        mirroring = self.strategy.scope() if self.strategy else contextlib.nullcontext()
        with self._device(), mirroring, made_by_each_rank():
            try:
                yield restore
            finally:
                restore()

    def outside_scope(self) -> AbstractContextManager[None]:
        return keras_api.outside_strategy_scope()

    def device_stats(self) -> list[DeviceStats]:
        if self.placement.device_type != "gpu":
            return [DeviceStats(self.placement.device_type.upper())] * len(self.devices)
        found = ((tf.config.experimental.get_memory_info(g), n, most) for g, n, most in self._gpus)
        return [DeviceStats(name, use["peak"], limit, use["current"]) for use, name, limit in found]

    @functools.cached_property
    def _gpus(self) -> list[tuple[str, str, int]]:
        name = next((gpu.name for gpu in detect().hardware.gpus), "GPU")
        local = (device.rpartition("device:")[2] for device in self.devices)
        return [(gpu, name, keras_api.memory_limit(gpu)) for gpu in local]

    def place(self, model: Model) -> None:
        self.hold(model, [])

    def hold(self, model: Model, others: Sequence[Any]) -> bool:
        optimizers = optimizers_of(model)
        distributed = (v for v in others if _is_distributed(keras_api.tf_variable(v)))
        variables = {id(v): v for v in [*variables_of(model, optimizers), *distributed]}
        # In our loop every replica makes the whole update to its own copy.
        merges = not self._replicates or not runs_in_our_loop(model)
        strays = [v for v in variables.values() if not self._holds(v, merges)]
        if strays:
            with self.outside_scope(), self.scope():
                for variable in strays:
                    keras_api.recreate(variable, merges)
        if self._drops_xla:
            compile_choices.drop_automatic_xla(model)
        keras_api.set_strategy(model, optimizers, self.strategy, moved=bool(strays))
        return bool(strays)

    @property
    def _replicates(self) -> bool:
        return self.num_replicas > 1 or self.placement.device_type == "tpu"

    def _holds(self, variable: Any, merges: bool) -> bool:
        value = keras_api.tf_variable(variable)
        if value is None or isinstance(self.strategy, tf.distribute.OneDeviceStrategy):
            return True
        if _is_distributed(value):
            wanted = merges and variable.aggregation != "none"
            is_ours = value.distribute_strategy is self.strategy
            return is_ours and keras_api.merges_updates(value) == wanted
        return self.strategy is None and not (self._shuns_gpu and "CPU" not in value.device)

    def executor(self, model: Model, mode: Mode) -> Executor:
        def step_for(way: Way, pieces: int) -> Step:
            if self._replicates or way != Way():
                return ReplicatedStep(model, mode, self, way, pieces)
            return LocalStep(model, mode, self.strategy)

        return TfExecutor(model, mode, self, step_for, self._device)

    @contextlib.contextmanager
    def alone(self, model: Model) -> Iterator[Topology]:
        self.place(model)
        with self.outside_scope():
            yield self._alone

    @functools.cached_property
    def _alone(self) -> Topology:
        return _Alone(
            Placement(self.placement.device_type, 1), self.devices[:1], None, ProcessGroup()
        )

    def batches(self, adapter: Any) -> Callable[[], Iterable[Tree]]:
        order, opened = (
            keras_api.row_order(adapter, ProcessGroup()),
            functools.lru_cache(1)(self._batches),
        )
        if not adapter.shuffle_state:
            opened(adapter)  # Now, as Keras does.
        return lambda: opened(shuffle.in_known_order(adapter, order))()

    def _batches(self, adapter: Any) -> Callable[[], Iterable[Tree]]:
        dataset = adapter.get_tf_dataset()
        distributed = isinstance(dataset, tf.distribute.DistributedDataset)
        if distributed and self.group.size > 1:
            raise ValueError(
                "The input was already distributed by the strategy, which hides whether each "
                "process has all rows. Pass the plain dataset, or dist.per_process(its part)."
            )
        if (read := python_batches(adapter)) and _reading.are_plain_numbers(dataset.element_spec):
            return lambda: _reading.directly(read(), dataset.element_spec)
        specs = keras.tree.flatten(dataset.element_spec)
        if distributed or any(isinstance(spec, tf.OptionalSpec) for spec in specs):
            return lambda: (map_arrays(_plain, batch) for batch in QuickToClose(dataset))
        return lambda: QuickToClose(dataset)

    def row_order(self, adapter: Any) -> Callable[[], Rows]:
        return keras_api.row_order(adapter, self.group)

    def upload(self, table: Tree) -> Tree:
        with tf.device(self.devices[0]):
            return map_arrays(tf.identity, table)

    def wait(self) -> None:
        tf.test.experimental.sync_devices()


@final
class _Alone(TfTopology):
    """One rank by itself, on variables that stay where the whole job has them."""

    def place(self, model: Model) -> None:
        pass

    def executor(self, model: Model, mode: Mode) -> Executor:
        def step_for(way: Way, pieces: int) -> Step:
            if way != Way():
                raise CannotSplitError("its variables have copies on other devices")
            return UnsplitStep(model, mode)

        return TfExecutor(model, mode, self, step_for, self._device)


def _is_distributed(value: Any) -> bool:
    return isinstance(value, tf.distribute.DistributedValues)


def _plain(value: Any) -> Any:
    """A missing input as None, and the parts of an already distributed batch joined again."""
    if isinstance(value, tf.experimental.Optional):
        return None
    if isinstance(value, tf.distribute.DistributedValues):
        return keras_api.concat(list(value.values))
    return value
