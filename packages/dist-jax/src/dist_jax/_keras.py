"""Every private Keras and JAX name that dist-jax uses.

integration_tests/test_keras_contract.py reads this file and names what a release moved.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import keras
from dist_common import Mode, Model, Tree, setting
from dist_common.training import QuickToClose, hook, layers_of, variables_of
from jax._src import distributed, xla_bridge
from jaxlib import _jax
from keras.src.backend.jax import distribution_lib, rnn, trainer
from keras.src.backend.jax.ops import nn as jax_nn
from keras.src.backend.jax.ops import numpy as jax_numpy
from keras.src.layers.convolutional.base_conv import BaseConv
from keras.src.layers.pooling.base_pooling import BasePooling
from keras.src.models.model import Trainer
from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter

from ._transfers import put, to_host

State = tuple[list[Any], ...]

_PARTS = {
    "train": (
        "trainable_variables",
        "non_trainable_variables",
        "optimizer_variables",
        "metrics_variables",
    ),
    "test": ("trainable_variables", "non_trainable_variables", "metrics_variables"),
    "predict": ("trainable_variables", "non_trainable_variables"),
}
keep_64_bits: Callable[[Tree], Tree] = trainer._keep_64bit_dtypes
jax_has_started: Callable[[], bool] = xla_bridge.backends_are_initialized
LOWERING_POINTS = {
    "pool": (BasePooling, "call"),
    "depthwise": (jax_nn, "depthwise_conv"),
    "lstm": (rnn, "lstm"),
    "lstm_loop": (keras.layers.LSTM, "inner_loop"),
    "einsum": (jax_numpy, "einsum"),
    "matmul": (jax_numpy, "matmul"),
}
CONVOLUTION = BaseConv
JAX_START = xla_bridge, "backends"
PLACE_VALUE = distribution_lib, "distribute_tensor"


def coordinator_address() -> str | None:
    return distributed.global_state.coordinator_address


def bind_cpu_collectives(host: str) -> None:
    """Left alone, Gloo listens wherever the host's name resolves, reachable or not."""
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname=host
    )


def needs_building(model: Model, mode: Mode) -> bool:
    if mode == "predict":
        return not all(layer.built for layer in layers_of(model))
    return any(model._get_unbuilt_components())


def build(model: Model, mode: Mode, batch: Tree) -> None:
    if mode != "predict":
        model._symbolic_build(data_batch=batch)
        return
    with keras.StatelessScope():
        model(keras.utils.unpack_x_y_sample_weight(batch)[0])


def reports_own_metrics_only(model: Model) -> bool:
    """Whether a test step does nothing but update Keras's own metrics and return their results."""
    stock_step = all(
        getattr(getattr(model, name), "__func__", None) is getattr(Trainer, name)
        for name in ("test_step", "compute_loss", "compute_metrics", "get_metrics_result")
    )
    return stock_step and all(map(_is_built_in, model.metrics))


def _is_built_in(metric: Any) -> bool:
    parts = getattr(metric, "metrics", None) or metric._metrics
    return type(metric).__module__.startswith("keras.") and all(map(_is_built_in, parts))


def state_variables(model: Model, mode: Mode) -> list[list[Any]]:
    """In the order in which the mode's step takes them."""
    return [
        list(model.optimizer.variables if name == "optimizer_variables" else getattr(model, name))
        for name in _PARTS[mode]
    ]


def array_of(variable: Any) -> Any:
    return variable._value


def hold_state(model: Model, mode: Mode, state: State) -> None:
    """Between steps the state stays where `state_sync` finds it, should a callback ask."""
    model.__dict__.update(
        _jax_state=dict(zip(_PARTS[mode], state, strict=True)), _jax_state_synced=False
    )


def held_state(model: Model, mode: Mode) -> State | None:
    if model._jax_state_synced or tuple(model._jax_state) != _PARTS[mode]:
        sync(model)
        return None
    return tuple(model._jax_state.values())


def release_state(model: Model, mode: Mode, variables: list[list[Any]]) -> None:
    """`state_sync`, without checking again what a compiled step has just produced."""
    if state := held_state(model, mode):
        for part, values in zip(variables, state, strict=True):
            for variable, value in zip(part, values, strict=True):
                if isinstance(value, jax.Array) and value.dtype == variable._value.dtype:
                    variable._value = value
                else:
                    variable.assign(value)
    model.__dict__.update(_jax_state=None, _jax_state_synced=True)


def sync(model: Model) -> None:
    model.state_sync()


def lay_out(variable: Any, distribution: Any | None) -> None:
    """Moves a variable under a distribution, or with None to the default device."""
    layout = variable._layout
    if layout is not None and not isinstance(layout, keras.distribution.TensorLayout):
        return  # A raw JAX layout, which a layer chose for itself.
    if distribution is None:
        if layout is not None:
            variable._layout = None
            variable._value = jax.device_put(to_host(variable._value))
        return
    if layout is None or layout.device_mesh is not distribution.device_mesh:
        variable._layout = None
        variable._layout = distribution.get_variable_layout(variable)
    if variable._value is not None and variable._value.sharding != sharding_of(variable):
        variable._value = put(variable._value, sharding_of(variable))


@contextlib.contextmanager
def own_copies(model: Model, device: Any) -> Iterator[None]:
    """Inside, each replicated variable is just its copy on one device. No value is moved."""
    sync(model)
    taken = []
    for variable in variables_of(model):
        whole = variable._value
        if isinstance(whole, jax.Array) and not whole.is_fully_addressable:
            own = next(shard.data for shard in whole.addressable_shards if shard.device == device)
            taken.append((variable, variable._layout, whole, own))
            variable._layout, variable._value = None, own
    try:
        yield
    finally:
        sync(model)
        for variable, layout, whole, own in taken:
            if variable._value is not own:
                devices = whole.sharding.addressable_devices
                copies = [jax.device_put(variable._value, each) for each in devices]
                whole = jax.make_array_from_single_device_arrays(
                    whole.shape, whole.sharding, copies
                )
            variable._layout, variable._value = layout, whole


def unshare(variables: Iterable[Any]) -> None:
    """After `a.assign(b)`, as with EMA, both hold one array, which a step on `a` would consume."""
    seen = set()
    for variable in variables:
        if id(variable._value) in seen and variable._value is not None:
            variable._value = jax.numpy.copy(variable._value)
        seen.add(id(variable._value))


def sharding_of(variable: Any) -> Any:
    return getattr(variable._layout, "backend_layout", variable._layout)


def batches_of(adapter: Any) -> Iterator[Tree]:
    if isinstance(adapter, TFDatasetAdapter):
        adapter = copy.copy(adapter)
        adapter._dataset = QuickToClose(adapter.get_tf_dataset())
    yield from adapter.get_jax_iterator()


def shuffle_settings(adapter: Any) -> tuple[int, int, bool]:
    """An array adapter's row count, its seed for this epoch, and whether batches stay put."""
    return adapter._num_samples, adapter._epoch, adapter._shuffle == "batch"


_in_bound_step = ContextVar("in_bound_step", default=False)
in_bound_step = functools.partial(setting, _in_bound_step, True)


def _cudnn_in_float32_only(
    stock: Callable[..., Any], /, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """JAX's cuDNN LSTM fails on 16-bit input only when lowered, too late for Keras's fallback."""
    if _in_bound_step.get() and inputs.dtype.itemsize < 4:
        raise NotImplementedError("cuDNN's LSTM takes no 16-bit input")
    return stock(inputs, *args, **kwargs)


hook(rnn, "lstm", _cudnn_in_float32_only)
hook(rnn, "bidirectional_lstm", _cudnn_in_float32_only)
