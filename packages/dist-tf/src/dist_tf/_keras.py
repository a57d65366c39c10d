"""Every private Keras and TensorFlow name that dist-tf uses.

integration_tests/test_keras_contract.py reads this file and names what a release moved.
"""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from dist_common import Mode, Model, Rows, Tree
from dist_common.training import layers_of, with_inner
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask as get_mask
from keras.src.backend.common.masking import set_keras_mask as set_mask
from keras.src.backend.tensorflow import random as tf_random
from keras.src.backend.tensorflow.ops import numpy as tf_numpy
from keras.src.backend.tensorflow.ops.core import Variable
from keras.src.backend.tensorflow.optimizer import TFOptimizer
from keras.src.backend.tensorflow.trainer import Trainer, concat
from keras.src.backend.tensorflow.trainer import potentially_ragged_concat as ragged_concat
from keras.src.losses import loss
from keras.src.losses.loss import apply_mask
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.random import seed_generator
from keras.src.trainers import trainer
from keras.src.trainers.trainer import model_supports_jit as supports_xla
from tensorflow.python.distribute import collective_all_reduce_strategy, distribute_lib, values_util
from tensorflow.python.distribute.sharded_variable import ShardedVariable
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry, ops

__all__ = [
    "ShardedVariable",
    "apply_mask",
    "concat",
    "get_mask",
    "ragged_concat",
    "set_mask",
    "supports_xla",
]

HOOK_POINTS: dict[str, list[tuple[Any, str]]] = {
    "loss": [(keras.losses.Loss, "__call__")],
    "reduce_loss": [(loss, "reduce_weighted_values")],
    "scale_loss": [(loss, "scale_loss_for_distribution")],
    "unscale_loss": [(loss, "unscale_loss_for_distribution")],
    "compute_loss": [(trainer.BaseTrainer, "compute_loss"), (trainer.BaseTrainer, "_compute_loss")],
    "additional_loss": [(Trainer, "_aggregate_additional_loss")],
    "mean": [(keras.metrics.Mean, "update_state")],
    "wrapped_mean": [(keras.metrics.MeanMetricWrapper, "update_state")],
    "metrics_result": [(trainer.BaseTrainer, "get_metrics_result")],
    "moments": [(keras.layers.BatchNormalization, "_moments")],
    "initialize": [(Variable, "_initialize_with_initializer")],
    "seed": [(tf_random, "draw_seed")],
    "apply": [
        (BaseOptimizer, "apply"),
        (keras.optimizers.LossScaleOptimizer, "apply"),
        (keras.optimizers.MultiOptimizer, "apply"),
    ],
    "sum_gradients": [(TFOptimizer, "_all_reduce_sum_gradients")],
}
WORKER_HOOK_POINTS: dict[str, list[tuple[Any, str]]] = {
    "assign": [(Variable, "_direct_assign")],
    "add": [(Variable, "assign_add")],
    "subtract": [(Variable, "assign_sub")],
    "take": [(tf_numpy, "take")],
    "gradient": [(tf.GradientTape, "gradient")],
    "apply": HOOK_POINTS["apply"],
}
MAKE_VARIABLE = Variable, "_initialize"
#: A method of a multi-worker strategy's `extended`.
INITIAL_VALUE = "_get_variable_creator_initial_value"
MAKE_SLOT = TFOptimizer, "add_variable_from_reference"
make_slot_anywhere = BaseOptimizer.add_variable_from_reference
TF_START = context.Context, "ensure_initialized"
#: What makes `compile` drop `jit_compile=True` under a strategy.
XLA_VETO = trainer, "_uses_multi_replica_tf_distribute"


def overrides(model: Model, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(Trainer, method)


def build(model: Model, mode: Mode, batch: Tree) -> None:
    """Creates the variables ahead of the trace, which would otherwise run twice on each replica.

    A step of the user's own may not call the model as Keras would, and builds as it goes.
    """
    if overrides(model, f"{mode}_step"):
        return
    if mode != "predict":
        model._symbolic_build(data_batch=batch)
    elif not all(layer.built for layer in layers_of(model)):
        with keras.StatelessScope():
            model(keras.utils.unpack_x_y_sample_weight(batch)[0])


def build_optimizer(optimizer: Any, variables: Sequence[Any]) -> None:
    with keras.name_scope(optimizer.name, caller=optimizer):
        optimizer.build(variables)
    optimizer.built = True


def tf_variable(variable: Any) -> Any:
    return variable._value


def set_tf_variable(variable: Any, value: Any) -> None:
    variable._value = value


def components(value: Any) -> Sequence[Any]:
    """A distributed variable's copies in this process."""
    if isinstance(value, tf.distribute.DistributedValues):
        return tuple(value._values)
    return () if value is None else (value,)


def recreate(variable: Any, is_chief: bool) -> None:
    """Gives a Keras variable an equal `tf.Variable`, made under the open scope."""
    old = variable._value
    copies = [copy.numpy() for copy in components(old)]
    value = sum(copies) if _is_summed(variable) else copies[0]
    variable._initialize(value)
    if _is_summed(variable):
        assign_total(variable, value, is_chief)
    new = components(variable._value)[0]
    # Optimizers file their slots under this id.
    inner = new.variables[0] if isinstance(new, ShardedVariable) else new
    getattr(inner, "_v", inner)._unique_id = old._unique_id


def _is_summed(variable: Any) -> bool:
    return bool(variable.synchronization == "on_read" and variable.aggregation == "sum")


def assign_total(variable: Any, value: Any, is_chief: bool) -> None:
    """A metric's copies add up to its value. Dividing it among them would round."""
    if not _is_summed(variable):
        variable.assign(value)
        return
    for index, copy in enumerate(components(variable._value)):
        copy.assign(value if is_chief and not index else tf.zeros_like(value))


def set_strategy(model: Model, optimizers: Sequence[Any], strategy: Any, moved: bool) -> None:
    for optimizer in optimizers:
        vars(optimizer)["_distribution_strategy"] = strategy or _default_strategy()
    model.__dict__["_distribute_strategy"] = strategy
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


@contextlib.contextmanager
def unused_collective_keys(kind: Any) -> Iterator[None]:
    """Every strategy numbers its groups from 1, so two of different sizes would collide."""
    outer, kind._collective_key_base = kind._collective_key_base, next(_key_bases)
    try:
        yield
    finally:
        kind._collective_key_base = outer


@contextlib.contextmanager
def outside_strategy_scope() -> Iterator[None]:
    graph = ops.get_default_graph()
    stacks = graph._distribution_strategy_stack, graph._variable_creator_stack
    graph._distribution_strategy_stack, graph._variable_creator_stack = [], []
    try:
        yield
    finally:
        graph._distribution_strategy_stack, graph._variable_creator_stack = stacks


def default_graph_restorer() -> Callable[[], None]:
    graph = ops._default_graph_stack._GetGlobalDefaultGraph()
    return lambda: setattr(ops._default_graph_stack, "_global_default_graph", graph)


@contextlib.contextmanager
def as_only_device(optimizer: Any) -> Iterator[None]:
    """Hides the strategy: the optimizer sees only this replica's copy of each variable."""
    strategy = tf.distribute.get_strategy()
    local_id = values_util.get_current_replica_id_as_int() % len(strategy.extended.worker_devices)
    variables = [*optimizer.variables, *optimizer._trainable_variables]
    distributed = [
        (variable, variable._value)
        for variable in variables
        if isinstance(getattr(variable, "_value", None), tf.distribute.DistributedValues)
    ]
    for variable, value in distributed:
        variable._value = value._values[local_id]
    try:
        with without_strategy(optimizer, _default_strategy()):
            yield
    finally:
        for variable, value in distributed:
            variable._value = value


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
def preserved_losses(layers: Sequence[Any]) -> Iterator[None]:
    saved = [(layer._losses, list(layer._losses)) for layer in layers]
    try:
        yield
    finally:
        for losses, terms in saved:
            losses[:] = terms


def added_losses(model: Model, x: Tree, training: bool) -> list[Any]:
    """The `add_loss` terms of one call, in the order of `model.losses`, with no state changed."""
    with keras.StatelessScope(collect_losses=True):
        model(x, **{"training": training} if model._call_has_training_arg else {})
        return [term for layer in layers_of(model) for term in layer._get_own_losses()]


def gives_one_number(metric: Any, y_true: Tree, y_pred: Tree) -> bool:
    """Whether a user's metric function reduces over the rows itself. Keras's own never do."""
    function = getattr(metric._fn, "__func__", metric._fn)
    if isinstance(function, keras.losses.Loss):
        return False
    if getattr(function, "__module__", "").startswith("keras.src.metrics"):
        return False
    y_true, y_pred = keras.tree.map_structure(lambda y: tf.cast(y, metric.dtype), (y_true, y_pred))
    return not getattr(metric._fn(y_true, y_pred, **metric._fn_kwargs), "ndim", 0)


def logits_of(probabilities: Any) -> Any | None:
    return getattr(probabilities, "_keras_logits", None)


def set_logits(probabilities: Any, logits: Any) -> None:
    probabilities._keras_logits = logits


def global_seed_generator(strategy: Any) -> Any:
    """With a copy of its state per replica. It serves all models, so it may have to move."""
    # Making one draws from `random`, which stock Keras would not do for a model that needs none.
    state = random.getstate()
    with tf.init_scope(), strategy.scope():
        generator = seed_generator.global_seed_generator()
        if getattr(tf_variable(generator.state), "distribute_strategy", None) is not strategy:
            recreate(generator.state, is_chief=True)
    random.setstate(state)
    return generator


def set_global_seed_generator(generator: Any) -> None:
    global_state.set_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR, generator)


def shuffle_settings(adapter: Any) -> tuple[Callable[[int], Rows], int, bool]:
    """An array adapter's permutation by length, its row count, and whether batches stay put."""

    def shuffled(length: int) -> Any:
        with tf.device("CPU:0"):
            return adapter._tf_shuffle(tf.range(length, dtype=tf.int64)).numpy()

    return shuffled, adapter._num_samples, adapter._shuffle == "batch"


def is_stateful(operation_type: str) -> bool:
    definition = op_def_registry.get(operation_type)
    return definition is not None and bool(definition.is_stateful)


def tf_has_started() -> bool:
    return bool(context.context()._initialized)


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


@contextlib.contextmanager
def worker_devices(device_type: str, count: int) -> Iterator[None]:
    """Left alone, a multi-worker strategy takes all GPUs, or else a single CPU device."""
    extended = collective_all_reduce_strategy.CollectiveAllReduceExtended
    stock = extended._initialize_local_devices

    def chosen(_: Any, resolver: Any, worker: str) -> tuple[tuple[str, ...], str]:
        return tuple(f"{worker}/device:{device_type}:{i}" for i in range(count)), device_type

    extended._initialize_local_devices = chosen
    try:
        yield
    finally:
        extended._initialize_local_devices = stock


def set_partitioner(strategy: Any, partitioner: Any) -> None:
    strategy.extended._variable_partitioner = partitioner


def call(function: Any, batch: Tree) -> Any:
    """Calls a traced function without checking the batch's types, which chose that function."""
    return function._call_flat(flat_tensors(batch), function.captured_inputs)


def flat_tensors(batch: Tree) -> list[Any]:
    """In the order of a traced function's inputs."""
    return [t for t in tf.nest.flatten(batch, expand_composites=True) if t is not None]
