"""Every private Keras and JAX name that dist-jax uses.

integration_tests/test_keras_contract.py reads this file and names what a release moved.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import keras
import numpy as np
from dist_common.contract import Mode, Model, Rows, Tree
from dist_common.data import QuickToClose
from dist_common.keras_api import (
    OPS,
    TFDatasetAdapter,
    find,
    overrides,
    require,
    shuffle,
    since,
)
from dist_common.keras_api import array_of as array_of
from dist_common.model import variables_of
from dist_common.ranks import ProcessGroup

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
keep_64_bits: Callable[[Tree], Tree] = (
    find("keras.src.backend.jax.trainer._keep_64bit_dtypes") if since(3, 16) else lambda tree: tree
)
jax_has_started: Callable[[], bool] = find("jax._src.xla_bridge.backends_are_initialized")
_ARRAY = find("jaxlib._jax.ArrayImpl")
_distributed = find("jax._src.distributed.global_state")
#: `jax.distributed.initialize`, without its refusal to start once the devices have.
start_coordination = _distributed.initialize
CONVOLUTION = find("keras.src.layers.convolutional.base_conv.BaseConv")
#: Before 0.8.1, XLA's CPU backend has no YNNPACK, and refuses the options that name it.
HAS_YNNPACK = jax.__version_info__ >= (0, 8, 1)
require(keras.Model, "_jax_state _jax_state_synced")
require(keras.Variable, "_layout")

# The targets of patches.
_BACKEND = "keras.src.backend.jax"
_RECURRENT = f"{_BACKEND}.rnn" if since(3, 16) else "keras.src.backend"
LSTM = f"{_RECURRENT}.lstm"
CUDNN_LSTM = "jax.experimental.rnn.lstm"
ATTENTION = f"{_BACKEND}.{OPS}nn.dot_product_attention"
#: Each with the number of axes that one signal has.
FOURIER = {f"{_BACKEND}.{OPS}math.{name}": 1 for name in ("fft", "rfft", "irfft", "stft")}
FOURIER |= {f"{_BACKEND}.{OPS}math.{name}": 2 for name in ("fft2", "ifft2", "istft")}
has_flash: Callable[..., bool] = find(f"{_BACKEND}.{OPS}nn._can_use_flash_attention")
POOL = "keras.src.layers.pooling.base_pooling.BasePooling.call"
DEPTHWISE = f"{_BACKEND}.{OPS}nn.depthwise_conv"
CONVOLUTIONS = [DEPTHWISE, *(f"{_BACKEND}.{OPS}nn.{name}" for name in ("conv", "conv_transpose"))]
EQUALIZE_TILES = "keras.layers:ContrastLimitedAdaptiveHistogramEqualization.transform_images"
EINSUM, MATMUL = (f"{_BACKEND}.{OPS}numpy.{name}" for name in ("einsum", "matmul"))
PLACE_VALUE = f"{_BACKEND}.distribution_lib.distribute_tensor"
READ_ARRAY = "jaxlib._jax.ArrayImpl.__array__"
CAUSAL_LM = "keras_hub.src.models.causal_lm:CausalLM"
START = "jax._src.xla_bridge.backends"
START_GLOO = "jaxlib._jax.make_gloo_tcp_collectives"
HAS_PREEMPTION_SETTING = jax.__version_info__ >= (0, 8, 2)
_START_PREEMPTION = "jax._src.distributed.State.initialize_preemption_sync_manager"
START_PREEMPTION = [] if HAS_PREEMPTION_SETTING else [_START_PREEMPTION]


def coordination() -> tuple[str, int] | None:
    """The coordinator's address, and this process's number, which on TPUs is not its index."""
    address = _distributed.coordinator_address
    return (address, _distributed.process_id) if address else None


def bind(equation: Any, inputs: Sequence[Any], changes: Mapping[str, Any]) -> Sequence[Any]:
    """Computes a jaxpr's equation, with some of its parameters changed."""
    primitive = equation.primitive
    found = primitive.get_bind_params(equation.params | changes)
    functions, params = found if isinstance(found, tuple) else ((), found)  # As older ones give it.
    with equation.ctx.manager:
        results = primitive.bind(*functions, *inputs, **params)
    return list(results) if primitive.multiple_results else [results]


def scan_counts(equation: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many it carries."""
    if "ft_in" not in (params := equation.params):
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def reports_own_metrics_only(model: Model) -> bool:
    """Whether a test step does nothing but update Keras's own metrics and return their results."""
    names = "test_step", "compute_loss", "compute_metrics", "get_metrics_result"
    return not any(overrides(model, n) for n in names) and all(map(_is_built_in, model.metrics))


def _is_built_in(metric: Any) -> bool:
    inner = getattr(metric, "metrics", None) or metric._metrics
    return type(metric).__module__.startswith("keras.") and all(map(_is_built_in, inner))


def state_variables(model: Model, mode: Mode) -> list[list[Any]]:
    """In the order in which the mode's step takes them."""
    return [
        list(model.optimizer.variables if name == "optimizer_variables" else getattr(model, name))
        for name in _PARTS[mode]
    ]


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
    (model.state_sync if since(3, 16) else model.jax_state_sync)()


def replicas_of(distribution: Any) -> int:
    return int(distribution.device_mesh.backend_mesh.shape[distribution.batch_dim_name])


_FROM_A_DISTRIBUTION = keras.distribution.TensorLayout if since(3, 15) else jax.NamedSharding


def _is_from(distribution: Any, layout: Any) -> bool:
    if since(3, 15):
        return layout.device_mesh is distribution.device_mesh
    # Two data-parallel ones may have equal meshes and other rules. They can safely be asked again.
    is_data_parallel = isinstance(distribution, keras.distribution.DataParallel)
    return not is_data_parallel and layout.mesh == distribution.device_mesh.backend_mesh


def lay_out(variable: Any, distribution: Any | None, anew: bool = False) -> None:
    """Moves a variable under a distribution, or with None to the default device."""
    layout = variable._layout
    if layout is not None and not isinstance(layout, _FROM_A_DISTRIBUTION):
        return  # A raw JAX layout, which a layer chose for itself.
    if distribution is None:
        if layout is not None:
            variable._layout = None
            variable._value = jax.device_put(to_host(variable._value))
        return
    if anew or layout is None or not _is_from(distribution, layout):
        variable._layout = None
        layout = distribution.get_variable_layout(variable)
        variable._layout = layout if since(3, 15) else getattr(layout, "backend_layout", layout)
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


@contextlib.contextmanager
def laid_out_like(variables: Sequence[Any], layouts: Iterable[Any]) -> Iterator[None]:
    """For the optimizer that is built inside, which copies each weight's layout."""
    own = [variable._layout for variable in variables]
    try:
        for variable, layout in zip(variables, layouts, strict=True):
            variable._layout = layout if since(3, 15) else layout.backend_layout
        yield
    finally:
        for variable, layout in zip(variables, own, strict=True):
            variable._layout = layout


def assign_in_shards(stock: Callable[..., Any], variable: Any, /, value: Any) -> Any:
    array = variable._value
    # In a traced step, `variable.value` is the step's own.
    is_held = isinstance(array, _ARRAY) and variable.value is array
    is_from_host = is_held and not isinstance(value, jax.Array | keras.Variable)
    if is_from_host and not array.sharding.is_fully_replicated and np.shape(value) == array.shape:
        value = put(np.asarray(value, array.dtype), array.sharding)
    return stock(variable, value)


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
    ahead = 0
    if not since(3, 16) and hasattr(adapter, "py_dataset") and not hasattr(adapter, "was_opened"):
        adapter.was_opened = True
        if not vars(adapter)["_within_epoch"]:
            # Keras begins an epoch for its build. What that leaves unread goes into the next.
            type(adapter).on_epoch_begin(adapter)
            ahead = 1 if since(3, 15) and jax.default_backend() == "cpu" else 2
    adapter = shuffle.in_known_order(adapter, lambda: row_order(adapter, ProcessGroup()))
    if isinstance(adapter, TFDatasetAdapter):
        adapter = copy.copy(adapter)
        adapter._dataset = QuickToClose(adapter.get_tf_dataset())
    batches = adapter.get_jax_iterator()
    yield from list(itertools.islice(batches, ahead)) if ahead else ()
    yield from batches


def row_order(adapter: Any, group: ProcessGroup) -> Rows:
    """Of an array adapter's current epoch."""
    state, epoch = adapter.shuffle_state, shuffle.epoch_of(adapter)

    def by_epoch(lengths: list[int]) -> Iterator[Rows]:
        return (np.random.default_rng(epoch + i).permutation(n) for i, n in enumerate(lengths))

    if not state:
        return shuffle.shuffled_rows(adapter, by_epoch)
    if state["epoch"] < epoch:
        chiefs = group.broadcast(np.random.get_state(legacy=False), "the shuffle")
        state.update(epoch=epoch, numpy=chiefs)
        shuffle.shuffled_rows(adapter, functools.partial(map, np.random.permutation))  # As Keras.
    generator = np.random.RandomState(getattr(np.random, state["numpy"]["bit_generator"])(0))
    generator.set_state(state["numpy"])
    return shuffle.shuffled_rows(adapter, functools.partial(map, generator.permutation))
