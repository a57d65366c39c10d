"""Every private Keras and TensorFlow name that dist-tf uses.

integration_tests/test_keras_contract.py reads this file and names what a release moved.
"""

import contextlib
import copy
import functools
import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from dist_common.context_vars import swapped
from dist_common.contract import Mode, Model, Rows, Tree
from dist_common.keras_api import (
    OPS,
    array_of,
    build_for,
    find,
    global_state,
    layers_of,
    overrides,
    require,
    shuffle,
    since,
)
from dist_common.model import with_inner
from dist_common.ranks import ProcessGroup

_BACKEND, _TF = "keras.src.backend.tensorflow", "tensorflow.python"
ag_ctx = find(f"{_TF}.autograph.core.ag_ctx")
distribute_lib = find(f"{_TF}.distribute.distribute_lib")
values_util = find(f"{_TF}.distribute.values_util")
ShardedVariable = find(f"{_TF}.distribute.sharded_variable.ShardedVariable")
DistributedVariable = find(f"{_TF}.distribute.values.DistributedVariable")
context = find(f"{_TF}.eager.context")
pywrap_tfe = find(f"{_TF}.pywrap_tfe")
memory_bytes = find(f"{_TF}.client.pywrap_tf_session.TF_DeviceListMemoryBytes")
autograph_util = find(f"{_TF}.eager.polymorphic_function.autograph_util")
auto_control_deps_utils = find(f"{_TF}.framework.auto_control_deps_utils")
func_graph = find(f"{_TF}.framework.func_graph")
op_def_registry = find(f"{_TF}.framework.op_def_registry")
ops = find(f"{_TF}.framework.ops")
random_seed = find(f"{_TF}.framework.random_seed")
handle_data_util = find(f"{_TF}.ops.handle_data_util")
get_mask = find("keras.src.backend.common.masking.get_keras_mask")
set_mask = find("keras.src.backend.common.masking.set_keras_mask")
concat = find(f"{_BACKEND}.trainer.concat")
ragged_concat = find(f"{_BACKEND}.trainer.potentially_ragged_concat")
supports_xla = find("keras.src.trainers.trainer.model_supports_jit")
_OPTIMIZER = "keras.src.optimizers.base_optimizer.BaseOptimizer"
make_slot_anywhere = find(f"{_OPTIMIZER}.add_variable_from_reference")
tf_variable = array_of
require(keras.Model, "_distribute_strategy _losses")
require(tf.Graph, "_distribution_strategy_stack _variable_creator_stack")
require(tf.distribute.MirroredStrategy, "_collective_key_base")
require(keras.Optimizer, "_distribution_strategy")
require(keras.Variable, "_aggregation _synchronization")
require(keras.metrics.MeanMetricWrapper, "_fn _fn_kwargs")

# The targets of patches.
VARIABLE = f"{_BACKEND}.{OPS}core.Variable"
ASSIGN, MAKE_VARIABLE = f"{VARIABLE}._direct_assign", f"{VARIABLE}._initialize"
MAKE_SLOT = f"{_BACKEND}.optimizer.TFOptimizer.add_variable_from_reference"
APPLY = [f"{_OPTIMIZER}.apply", "keras.optimizers.LossScaleOptimizer.apply"]
APPLY += ["keras.optimizers.MultiOptimizer.apply"] * since(3, 15)
CALL_LOSS = "keras.src.losses.losses.LossFunctionWrapper.call"
MOMENTS = "keras.layers.BatchNormalization._moments"
DRAW_SEED = f"{_BACKEND}.random.draw_seed"
TAKE = f"{_BACKEND}.{OPS}numpy.take"
HAS_GPU = f"{_BACKEND}.rnn._is_gpu_available"
HAS_ONLY_CPU = [f"{_BACKEND}.{OPS}nn._cpu_only"] * since(3, 15)
XLA_VETO = ["keras.src.trainers.trainer._uses_multi_replica_tf_distribute"] * since(3, 16)
USES_FIRST_COPY = f"{_TF}.distribute.values_util.is_saving_non_distributed"
DISTRIBUTED_VARIABLE = f"{_TF}.distribute.values.DistributedVariable"
CALL_FUNCTION = f"{_TF}.eager.polymorphic_function.polymorphic_function.Function.__call__"
OPERATION_SEED = f"{_TF}.framework.random_seed.get_seed"
DRAW_UNIFORM = f"{_TF}.ops.gen_stateless_random_ops_v2.stateless_random_uniform_v2"
START = f"{_TF}.eager.context.Context.ensure_initialized"
_WORKERS = f"{_TF}.distribute.collective_all_reduce_strategy.CollectiveAllReduceExtended"
INITIAL_VALUE = f"{_WORKERS}._get_variable_creator_initial_value"
LOCAL_DEVICES = f"{_WORKERS}._initialize_local_devices"

_CALL_STATE = "current_call_ctx", "autocast_scope"


def build(model: Model, mode: Mode, batch: Tree) -> None:
    """Creates the variables ahead of the trace, which would otherwise have to be made again.

    A step of the user's own may not call the model as Keras would, and builds as it goes.
    """
    if not overrides(model, f"{mode}_step"):
        build_for(model, mode, batch)


def build_optimizer(optimizer: Any, variables: Sequence[Any]) -> None:
    with keras.name_scope(optimizer.name, caller=optimizer):
        optimizer.build(variables)
    optimizer.built = True


def set_tf_variable(variable: Any, value: Any) -> None:
    variable._value = value


def components(value: Any) -> Sequence[Any]:
    """A distributed variable's copies in this process."""
    if isinstance(value, tf.distribute.DistributedValues):
        return tuple(value._values)
    return () if value is None else (value,)


def recreate(variable: Any, merges: bool) -> None:
    """Gives a Keras variable an equal `tf.Variable`, made under the open scope.

    Only with `merges` does it combine what replicas write, as Keras's own loop needs.
    """
    old = variable._value
    copies = [copy.numpy() for copy in components(old)]
    is_summed = merges_updates(old) and old.synchronization.name == "ON_READ"
    settings = {} if merges else {"_aggregation": "none", "_synchronization": "auto"}
    with swapped(variable, **settings):
        variable._initialize(sum(copies) if is_summed else copies[0])
    new, first = components(variable._value)[0], components(old)[0]
    is_plain = type(new).__name__ == type(first).__name__ == "ResourceVariable"
    if is_plain and new.device == first.device and "TPU" not in new.device:  # TPUs pack handles.
        # A `tf.function` that was traced before the move goes on reading this memory.
        first.assign(new)
        # A handle names the distributed variable that it is a copy of.
        vars(first.handle).pop("_distributed_container", None)
        if container_of(new.handle) is not None:
            first.handle._distributed_container = new.handle._distributed_container
        new._handle = first.handle
    # Optimizers file their slots under this id.
    inner = new.variables[0] if isinstance(new, ShardedVariable) else new
    getattr(inner, "_v", inner)._unique_id = old._unique_id


def merges_updates(value: Any) -> bool:
    return isinstance(value, DistributedVariable) and value.aggregation.name != "NONE"


def set_strategy(model: Model, optimizers: Sequence[Any], strategy: Any, moved: bool) -> None:
    for optimizer in optimizers:
        vars(optimizer)["_distribution_strategy"] = strategy or _default_strategy()
    model.__dict__["_distribute_strategy"] = strategy
    if moved and hasattr(model, "generate_function"):
        model.generate_function = None  # KerasHub's trace, of variables that may be elsewhere now.
    for layer in layers_of(model)[1:] if moved else ():
        if isinstance(layer, keras.Model):
            # Keras's traces of an inner model hold the variables that were just replaced.
            layer.train_function = layer.test_function = layer.predict_function = None


def _default_strategy() -> Any:
    return distribute_lib._get_default_strategy()


def in_default_strategy_scope() -> bool:
    """The default strategy's scope leaves no other mark than its variable creator."""
    creators = ops.get_default_graph()._variable_creator_stack
    owner = distribute_lib._DefaultDistributionContext.__name__
    return any(getattr(creator, "__qualname__", "").startswith(owner) for _, creator in creators)


_key_bases = itertools.count(1000, 1000)


def unused_collective_keys(kind: Any) -> AbstractContextManager[None]:
    """Every strategy numbers its groups from 1, so two of different sizes would collide."""
    return swapped(kind, _collective_key_base=next(_key_bases))


def outside_strategy_scope() -> AbstractContextManager[None]:
    graph = ops.get_default_graph()
    return swapped(graph, _distribution_strategy_stack=[], _variable_creator_stack=[])


def default_graph_restorer() -> Callable[[], None]:
    graph = ops._default_graph_stack._GetGlobalDefaultGraph()
    return lambda: setattr(ops._default_graph_stack, "_global_default_graph", graph)


@contextlib.contextmanager
def without_strategy(optimizer: Any, stand_in: Any) -> Iterator[None]:
    """Leaves the replica's context; the optimizer sends its updates through `stand_in`."""
    strategy = tf.distribute.get_strategy()
    optimizers = with_inner(optimizer)
    for member in optimizers:
        vars(member)["_distribution_strategy"] = stand_in
    distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()
        for member in optimizers:
            vars(member)["_distribution_strategy"] = strategy


@contextlib.contextmanager
def losses_kept(model: Model) -> Iterator[None]:
    saved = [(layer._losses, list(layer._losses)) for layer in layers_of(model)]
    try:
        yield
    finally:
        for losses, terms in saved:
            losses[:] = terms


def call_context() -> Callable[[], AbstractContextManager[None]]:
    """What puts back, for a block, the `training` flag and the casting of the layers now open."""
    noted = {name: copy.copy(global_state.get_global_attribute(name)) for name in _CALL_STATE}
    return lambda: swapped(global_state.GLOBAL_STATE_TRACKER, **noted)


def normalized_variables(layer: Any) -> list[Any]:
    layers = layers_of(layer) if isinstance(layer, keras.Layer) else []
    wrappers = (inner for inner in layers if isinstance(inner, keras.layers.SpectralNormalization))
    return [variable for wrapper in wrappers for variable in wrapper.weights]


def function_of(metric: Any) -> tuple[Any, dict[str, Any]]:
    """What a metric or a loss wraps, and its options."""
    return metric.fn if isinstance(metric, keras.Loss) else metric._fn, metric._fn_kwargs


def is_built_in_function(function: Any) -> bool:
    modules = "keras.src.losses.", "keras.src.metrics."
    return hasattr(function, "__name__") and function.__module__.startswith(modules)


@contextlib.contextmanager
def computing_by(metric: Any, function: Callable[..., Any]) -> Iterator[None]:
    own, vars(metric)["_fn"] = metric._fn, function
    try:
        yield
    finally:
        vars(metric)["_fn"] = own


def logits_of(probabilities: Any) -> Any | None:
    return getattr(probabilities, "_keras_logits", None)


def set_logits(probabilities: Any, logits: Any) -> None:
    probabilities._keras_logits = logits


def container_of(handle: Any) -> Any | None:
    """The distributed variable that has this handle for one of its copies."""
    container = getattr(handle, "_distributed_container", None)
    return None if container is None else container()


def with_all_copies(variable: Any) -> Any:
    container = container_of(variable.handle)
    return variable if container is None else container


def replica_number() -> int:
    return int(values_util.get_current_replica_id_as_int())


def run_inline(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs what a `tf.function` would trace."""
    if not wrapper._autograph or tf.executing_eagerly():
        return wrapper.python_function(*args, **kwargs)
    with ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED):
        return autograph_util.py_func_from_autograph(wrapper.python_function)(*args, **kwargs)


def written_resources(operation: Any) -> list[Any]:
    return list(auto_control_deps_utils.get_read_write_resource_inputs(operation)[1])


def called_graphs(operation: Any) -> list[Any]:
    """The bodies of a loop, branch or call."""
    values = operation.node_def.attr.values()
    names = (f.name for value in values for f in (value.func, *value.list.func) if f.name)
    functions = map(operation.graph._get_function, names)
    return [function.graph for function in functions if hasattr(function, "graph")]  # No Defun has.


def add_inner_functions(graph: Any) -> None:
    """Gives the graph that is being traced the bodies of another's loops and branches."""
    for inner in graph._functions.values():
        ops.get_default_graph()._add_function_recursive(inner)


def copy_operation(operation: Any, inputs: list[Any], after: list[Any]) -> Any:
    """Into the graph that is being traced, on the current device."""
    graph, definition = ops.get_default_graph(), operation.node_def
    # Those tie it to other operations of its own graph.
    attributes = {k: v for k, v in definition.attr.items() if not k.startswith(("_class", "_acd"))}
    with graph.control_dependencies(after):
        made = graph._create_op_internal(
            operation.type,
            inputs,
            [output.dtype for output in operation.outputs],
            name=operation.name,
            attrs=attributes,
        )
    for old, new in zip(operation.outputs, made.outputs, strict=True):
        new.set_shape(old.shape)
        handle_data_util.copy_handle_data(old, new)
    return made


def packed_like(outputs: Tree, tensors: list[Any]) -> Tree:
    """A traced function's outputs, made of other tensors."""
    remaining = iter(tensors)
    flat = [None if old is None else next(remaining) for old in func_graph.flatten(outputs)]
    return func_graph.pack_sequence_as(outputs, flat)


def row_order(adapter: Any, group: ProcessGroup) -> Callable[[], Rows]:
    """Of an array adapter's current epoch. Only where nothing is seeded do the epochs differ."""
    state = adapter.shuffle_state
    if state:
        own = secrets.randbits(63) if context.global_seed() is None else random_seed.get_seed(0)
        state["seed"] = group.broadcast(own, "the shuffle")

    def unseeded(lengths: list[int]) -> Iterator[Rows]:
        generator = np.random.default_rng([state["seed"], shuffle.epoch_of(adapter)])
        return map(generator.permutation, lengths)

    @functools.cache
    def seeded(seeds: tuple[int, ...]) -> Rows:
        with tf.device("CPU:0"):
            permutations = functools.partial(_drawn, seeds) if seeds else _of_epoch_zero
            return shuffle.shuffled_rows(adapter, permutations)

    def order() -> Rows:
        if isinstance(seeds := state.get("seed", ()), int):
            return shuffle.shuffled_rows(adapter, unseeded)
        return seeded(tuple(seeds))

    return order


def _of_epoch_zero(lengths: list[int]) -> Iterator[Rows]:
    """Keras traces its shuffle before the first epoch, and never again."""
    shuffled = tf.random.experimental.stateless_shuffle
    found = {n: shuffled(tf.range(n, dtype=tf.int64), [0, 0]).numpy() for n in set(lengths)}
    return map(found.__getitem__, lengths)


def _drawn(seeds: tuple[int, ...], lengths: list[int]) -> Any:
    """As in Keras, a dataset makes the operation anew, which starts it from its seeds."""

    def shuffled(length: Any) -> Any:
        return tf.raw_ops.RandomShuffle(value=tf.range(length), seed=seeds[0], seed2=seeds[1])

    dataset = tf.data.Dataset.from_tensor_slices(np.array(lengths, np.int64))
    return dataset.map(tf.autograph.experimental.do_not_convert(shuffled)).as_numpy_iterator()


def is_stateful(operation_type: str) -> bool:
    definition = op_def_registry.get(operation_type)
    return definition is not None and bool(definition.is_stateful)


def tf_has_started() -> bool:
    return bool(context.context()._initialized)


def memory_limit(device: str) -> int:
    """Of "GPU:0", say: what was free as TensorFlow started, or a logical device's own limit."""
    devices = pywrap_tfe.TFE_ContextListDevices(context.context()._handle)
    try:
        count = pywrap_tfe.TF_DeviceListCount(devices)  # This process's come first.
        names = [pywrap_tfe.TF_DeviceListName(devices, index) for index in range(count)]
        return int(memory_bytes(devices, [n.rpartition("device:")[2] for n in names].index(device)))
    finally:
        pywrap_tfe.TF_DeleteDeviceList(devices)


def configure_coordination(leader: str, tasks: dict[str, int], seconds: float) -> None:
    """As the multi-worker strategy would, but with our patience instead of its 10 seconds."""
    jobs = [
        context.coordination_config_pb2.CoordinatedJob(name=n, num_tasks=c)
        for n, c in tasks.items()
    ]
    context.context().configure_coordination_service(
        "standalone", leader, heartbeat_timeout_in_ms=int(1000 * seconds), coordinated_jobs=jobs
    )


def preempted_task(seconds: int) -> str:
    """The first whose SIGTERM the coordination service has caught. Raises if none comes in time."""
    key = "TF_DEFAULT_PREEMPTION_NOTICE_KEY"
    return str(context.context().get_config_key_value(key, 1000 * seconds))


def set_partitioner(strategy: Any, partitioner: Any) -> None:
    strategy.extended._variable_partitioner = partitioner


def call(function: Any, batch: Tree) -> Any:
    """Calls a traced function without checking the batch's types, which chose that function."""
    return function._call_flat(flat_tensors(batch), function.captured_inputs)


def flat_tensors(batch: Tree) -> list[Any]:
    """In the order of a traced function's inputs."""
    return [t for t in tf.nest.flatten(batch, expand_composites=True) if t is not None]
