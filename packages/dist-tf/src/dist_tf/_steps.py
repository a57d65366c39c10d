"""A model's step as a function of the global batch, on one device or across replicas."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, final

import keras
import tensorflow as tf
from dist_common import Group, Mode, Model, Tree, logger
from dist_common.training import arrays_in, layers_of, map_arrays, row_count, variables_of

from . import _keras, _losses, _metrics
from ._replica import Replica, Shared


class Step(ABC):
    """With `part`, a batch holds only this process's rows."""

    #: Whether XLA is a choice here.
    offers_xla = True
    #: Whether XLA takes the whole step, and so a loop around it too.
    compiles_whole = True

    def __init__(self, model: Model, mode: Mode) -> None:
        self._model = model
        self._mode = mode
        self._name = f"{mode}_step"

    @abstractmethod
    def variant(self, batch: Tree, part: bool) -> Hashable:
        """Batches of different variants need different traces, even under one signature."""

    @abstractmethod
    def trace(self, batch: Tree, specs: Tree, xla: bool, part: bool) -> Any:
        """A concrete function of a batch that matches `specs`, of which `batch` is one."""

    @abstractmethod
    def run_eagerly(self, batch: Tree, part: bool = False) -> Tree: ...


@final
class LocalStep(Step):
    def __init__(
        self,
        model: Model,
        mode: Mode,
        strategy: Any | None,
        device: Callable[[], AbstractContextManager[None]],
    ) -> None:
        super().__init__(model, mode)
        self._strategy = strategy
        self._device = device

    def variant(self, batch: Tree, part: bool) -> Hashable:
        return None

    def trace(self, batch: Tree, specs: Tree, xla: bool, part: bool) -> Any:
        function = tf.function(
            lambda batch: self.run_eagerly(batch), jit_compile=xla, autograph=False
        )
        return function.get_concrete_function(specs)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def run_eagerly(self, batch: Tree, part: bool = False) -> Tree:
        step = getattr(self._model, self._name)
        with self._device():
            return self._strategy.run(step, (batch,)) if self._strategy else step(batch)


@final
class DistributedStep(Step):
    """Each replica gets its rows. Where rows cannot be split, each computes the whole batch."""

    compiles_whole = False

    def __init__(self, model: Model, mode: Mode, strategy: Any, group: Group) -> None:
        super().__init__(model, mode)
        self._group = group
        self._strategy = strategy
        self._on_tpu = isinstance(strategy, tf.distribute.TPUStrategy)
        # A candidate that fails would leave the collectives between processes broken for good.
        self.offers_xla = not self._on_tpu and group.size == 1
        self._summed_losses: list[bool] | None = None
        self._seed_states: dict[int, Any] = {}
        self._splittable = True
        if any(getattr(layer, "stateful", False) for layer in layers_of(model)):
            self._stop_splitting("a stateful layer keeps one state per row of the batch")

    def _stop_splitting(self, reason: str) -> None:
        self._splittable = False
        logger.warning(
            "Every device computes the whole batch in %s.%s, because %s. The numbers are right, "
            "but more devices bring no speed.",
            self._model.name,
            self._name,
            reason,
        )

    def variant(self, batch: Tree, part: bool) -> bool:
        """Whether the batch is split."""
        rows, replicas = row_count(batch) or 0, self._strategy.num_replicas_in_sync
        rows *= self._group.size if part else 1
        # A TPU runs one program on all cores, so their shapes must be equal.
        return self._splittable and rows >= replicas and not (self._on_tpu and rows % replicas)

    def trace(self, batch: Tree, specs: Tree, xla: bool, part: bool) -> Any:
        shared = self._prepare(batch, part)
        variable_count = len(variables_of(self._model))
        run = functools.partial(self._run, shared, xla, part)
        function = tf.function(lambda batch: run(batch), autograph=False).get_concrete_function(
            specs
        )
        if len(variables_of(self._model)) > variable_count:
            # A custom step has only now built the model, so the trace knew too little of it.
            self._examine_losses(batch)
            return self.trace(batch, specs, xla, part)
        if shared.obstacle and shared.split:
            self._stop_splitting(shared.obstacle)
            return self.trace(batch, specs, xla, part)
        return function

    def _examine_losses(self, batch: Tree) -> None:
        with self._strategy.scope():
            found = _losses.find_summed(self._model, self._mode, batch)
        self._summed_losses = self._group.broadcast(found, "the tracing of a step")

    def run_eagerly(self, batch: Tree, part: bool = False) -> Tree:
        return self._run(self._prepare(batch, part), False, part, batch)

    def _prepare(self, batch: Tree, part: bool) -> Shared:
        if self._summed_losses is None:
            with self._strategy.scope():
                _keras.build(self._model, self._mode, batch)
            self._examine_losses(batch)
        seeds = _keras.global_seed_generator(self._strategy)
        # A trace holds its variables weakly, and the generator lets go of this one if it moves.
        self._seed_states[id(seeds.state.value)] = seeds.state.value
        return Shared(self._model, self.variant(batch, part), self._summed_losses or [], seeds)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def _run(self, shared: Shared, xla: bool, part: bool, batch: Tree) -> Tree:
        shared.obstacle = None
        strategy = self._strategy
        share = tf.constant(1 / strategy.num_replicas_in_sync, tf.float64)
        if shared.split or part:
            processes = self._group.size if part else 1
            cut = functools.partial(_rows_for, batch, processes)
            batch, rows_share = strategy.experimental_distribute_values_from_function(cut)
            batch, share = (batch, rows_share) if shared.split else (self._gather(batch), share)
        with _metrics.global_results(self._model):
            results = strategy.run(
                functools.partial(self._replica_step, shared, xla), (batch, share)
            )
        if self._mode == "predict" and shared.split and not shared.obstacle:
            return self._gather(results)
        return strategy.experimental_local_results(results)[0]

    def _replica_step(self, shared: Shared, xla: bool, batch: Tree, share: Any) -> Tree:
        step = getattr(self._model, self._name)
        # A tf.function around a step would hide it from the other replicas.
        step = getattr(step, "python_function", step)
        clusters = tf.xla.experimental.jit_scope() if xla and not self._on_tpu else None
        with Replica(shared, share).active() as replica, clusters or contextlib.nullcontext():
            if self._mode == "predict":
                outputs = step(batch)
                if not all(_has_rows_of(batch, output) for output in arrays_in(outputs)):
                    shared.obstacle = "an output does not have one row per input row"
                return outputs
            with _metrics.counted_once(replica):
                logs = step(batch)
            return (
                _metrics.average(replica, logs)
                if _keras.overrides(self._model, self._name)
                else logs
            )

    def _gather(self, outputs: Tree) -> Tree:
        if self._group.size > 1:
            return map_arrays(lambda output: self._strategy.gather(output, axis=0), outputs)
        parts = self._strategy.experimental_local_results(outputs)
        return map_arrays(lambda *pieces: _keras.concat(list(pieces)), *parts)


def _rows_for(batch: Tree, processes: int, replica: Any) -> tuple[Tree, Any]:
    """A replica's rows, and their share of all. The replicas differ by one row at most.

    The batch is one of as many equal parts as there are `processes`.
    """
    first = arrays_in(batch)[0]
    rows = first.shape[0] or keras.ops.shape(first)[0]
    replicas = replica.num_replicas_in_sync // processes
    index = replica.replica_id_in_sync_group % replicas
    start, stop = rows * index // replicas, rows * (index + 1) // replicas
    share = tf.cast(stop - start, tf.float64) / tf.cast(rows * processes, tf.float64)
    return map_arrays(lambda array: _rows(array, start, stop), batch), share


def _rows(array: Any, start: Any, stop: Any) -> Any:
    if not isinstance(array, tf.SparseTensor):
        return array[start:stop]
    offset = tf.one_hot(0, array.shape.rank, dtype=tf.int64) * tf.cast(start, tf.int64)
    size = tf.concat([[tf.cast(stop - start, tf.int64)], array.dense_shape[1:]], 0)
    part = tf.sparse.slice(array, offset, size)
    part.set_shape((None, *array.shape[1:]))
    return part


def _has_rows_of(batch: Tree, output: Any) -> bool:
    shape = getattr(output, "shape", tf.TensorShape(()))
    return shape.rank != 0 and shape[0] in (None, arrays_in(batch)[0].shape[0])
