"""Traces a step into TensorFlow functions: one batch, or a compiled loop over a block."""

import collections
import concurrent.futures
import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, final

import numpy as np
import tensorflow as tf
from dist_common.arrays import arrays_in, map_arrays, row_count, signature, size_in_bytes
from dist_common.contract import (
    Block,
    FrugalExecutor,
    LocalBatch,
    Mode,
    Model,
    Need,
    Recipe,
    Topology,
    Tree,
    Way,
    own_rows,
)
from dist_common.keras_api import traces_any_rows
from dist_common.memory.stages import CannotSplitError
from dist_common.model import state_bytes, variables_of
from dist_common.proof.randomness import PythonDraws

from .. import keras_api
from .._tensors import as_tensors, concatenate, to_numpy
from ..tracing import Step, graphs
from ..tracing.footprint import Sizes
from ..xla import checks, draws
from . import _loops

# TensorFlow calls block, so blocks run here while the caller's thread reads the next batches.
_worker = ThreadPoolExecutor(1, thread_name_prefix="keras-dist-step")
_WHOLE = Way()
# glibc's heaps hold up to twice what smaller tensors take. In any other way, it is told not to.
_MAX_HEAP_GAPS = 256 << 20


@final
class TfExecutor(FrugalExecutor):
    knows_need = False
    dispatch_seconds = 4e-4

    def __init__(
        self,
        model: Model,
        mode: Mode,
        topology: Topology,
        step_for: Callable[[Way, int], Step],
        device: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        super().__init__(model, mode, topology)
        self._step_for = step_for
        self._step = step_for(Way(), 1)
        self._device = device
        self._pending: Future[Any] | None = None
        self._forget()

    def _forget(self) -> None:
        self._step.forget()
        self._frugal_steps: dict[tuple[Way, int], Step] = {}
        self._any_rows = traces_any_rows(self._model, self._mode)
        self._captured: list[tuple[Any, Any]] = []
        self._functions: dict[Hashable, Any] = {}
        self._traces: dict[Hashable, Any] = {}
        self._draws: dict[Any, PythonDraws] = collections.defaultdict(PythonDraws)
        self._has_run: set[Any] = set()
        self._checks: dict[Any, checks.Check | None] = {}
        # Says how Keras's own function would generalise the shapes seen so far. That bounds
        # retracing, and Keras's per-output loss logs depend on it.
        self._shapes = tf.function(lambda batch: (), reduce_retracing=True, autograph=False)

    def begin(self, peek: Callable[[], Tree]) -> None:
        self._topology.place(self._model)
        has_moved = any(keras_api.tf_variable(v) is not value for v, value in self._captured)
        if has_moved or self._any_rows != traces_any_rows(self._model, self._mode):
            self._forget()

    def build(self, batch: Tree) -> None:
        if not self._eager:
            self._stock_function(batch)
        else:
            with self._topology.scope():
                keras_api.build(self._model, self._mode, batch)

    def _rows(self, batch: Tree | LocalBatch) -> int:
        ranks = self._topology.group.size if isinstance(batch, LocalBatch) else 1
        return (row_count(batch) or 0) * ranks

    def _pieces(self, batch: Tree | LocalBatch, way: Way) -> int:
        own = self._rows(batch) // self._topology.num_replicas
        return max(1, -(-own // way.rows)) if way.rows else 1

    def _step_in(self, way: Way, batch: Tree | LocalBatch) -> Step:
        if (pieces := self._pieces(batch, way)) == 1 and not way.recomputes:
            return self._step
        if (way, pieces) not in self._frugal_steps:
            self._frugal_steps[way, pieces] = self._step_for(way, pieces)
        return self._frugal_steps[way, pieces]

    def _function(self, batch: Tree | LocalBatch, xla: bool, way: Way = _WHOLE) -> Any:
        """The traced step for this batch's shapes."""
        key = signature(batch), isinstance(batch, LocalBatch), xla, way
        if key not in self._functions:
            self._functions[key] = self._traced(batch, self._specs(batch), xla, way)
            self.compilations += 1
        return self._functions[key]

    def _specs(self, batch: Tree | LocalBatch) -> Tree:
        """As far as Keras's own function would know the shapes by now."""
        ranks = self._topology.group.size if isinstance(batch, LocalBatch) else 1
        if (key := (signature(batch), ranks, "shapes")) not in self._functions:
            specs = map_arrays(tf.type_spec_from_value, as_tensors(own_rows(batch)))
            if self._any_rows or ranks > 1:
                specs = _with_rows(specs, None if self._any_rows else self._rows(batch))
            specs = self._shapes.get_concrete_function(specs).structured_input_signature[0][0]
            if ranks > 1 and arrays_in(specs)[0].shape[0] is not None:
                specs = _with_rows(specs, row_count(batch))
            self._functions[key] = specs
        return self._functions[key]

    def _traced(self, batch: Tree | LocalBatch, specs: Tree, xla: bool, way: Way) -> Any:
        step, part = self._step_in(way, batch), isinstance(batch, LocalBatch)
        variant = step, repr(specs), step.variant(own_rows(batch), part), xla, part
        if variant not in self._traces:
            self._traces[variant] = self._trace(step, batch, specs, xla)
            variables = [*variables_of(self._model), *self._step.assigned.values()]
            self._captured = [(v, keras_api.tf_variable(v)) for v in variables]
        return self._traces[variant]

    def _trace(self, step: Step, batch: Tree | LocalBatch, specs: Tree, xla: bool) -> Any:
        self.sync()  # Tracing may read and move variables.
        is_tuners = xla and not self._model.jit_compile and not step.traces_once
        same_draws, python = draws.as_without_xla(is_tuners), self._draws[repr(self._specs(batch))]
        with self.while_tracing(), python.tracing(), same_draws, self._device():
            return step.trace(
                as_tensors(own_rows(batch)), specs, xla, isinstance(batch, LocalBatch)
            )

    def _call(self, function: Any, arguments: Tree) -> Any:
        with self._device():
            return keras_api.call(function, arguments)

    def _stock_function(self, batch: Tree) -> Any:
        return self._function(batch, bool(self._model.jit_compile))

    def _check(self, batch: Tree) -> checks.Check | None:
        if (function := self._stock_function(batch)) not in self._checks:
            self._checks[function] = checks.check_of(function)
        return self._checks[function]

    def _keeps_checks(self, data: Tree, rows: Any, count: Any) -> bool:
        """Whether XLA, which the user did not ask for, would hide no error in this block."""
        key = signature((data, rows)), "checks"
        if key not in self._functions:
            check = self._check(_loops.batch_at(0, data, rows))
            self._functions[key] = check and _loops.for_all(check, (data, rows, count))
        keeps = bool(self._functions[key] and self._call(self._functions[key], (data, rows, count)))
        # Each has seen only its own rows, and all have to run the same program.
        return (
            self._topology.group.reduce(keeps, all, "a step")
            if isinstance(data, LocalBatch)
            else keeps
        )

    @property
    def _eager(self) -> bool:
        return bool(self._model.run_eagerly or tf.config.functions_run_eagerly())

    def stock_recipe(self) -> Recipe:
        return Recipe(fused=False, xla=bool(self._model.jit_compile) and not self._eager)

    def other_recipes(self, batch: Tree) -> list[Recipe]:
        if self._eager:
            return []
        stock = bool(self._model.jit_compile)
        may_switch = stock or (
            self._step.offers_xla and keras_api.supports_xla(self._model) and self._check(batch)
        )
        if drawn := draws.among(graphs.operation_types(self._stock_function(batch))):
            # The timing must not decide which numbers are drawn.
            reproducible = draws.can_reproduce(drawn) and not self._step.traces_once
            may_switch = may_switch and reproducible and not stock
        recipes = [Recipe(True, True), Recipe(True, False), Recipe(False, not stock)]
        fusable = graphs.has_fixed_shapes(
            self._stock_function(batch).structured_outputs, any_rows=self._mode == "predict"
        )
        return [r for r in recipes if (may_switch or r.xla == stock) and (fusable or not r.fused)]

    def fingerprint(self, batch: Tree | LocalBatch) -> str | None:
        return None if self._eager else graphs.digest(self._stock_program(batch))

    def _stock_program(self, batch: Tree | LocalBatch) -> Any:
        return self._step.program(self._stock_function(batch))

    def has_outdated_trace(self, batch: Tree) -> bool:
        if not self._has_run or self._step.traces_once:
            return False
        fresh = self._trace(self._step, batch, self._specs(batch), bool(self._model.jit_compile))
        return graphs.digest(fresh) != self.fingerprint(batch)

    def most_bytes(self, batch: Tree | LocalBatch) -> int | None:
        if self._eager:
            return None
        sizes = Sizes.of(batch, self._rows(batch))
        return self._fixed_bytes(batch) + sizes.most_bytes(self._stock_program(batch).graph)

    def need(self, batch: Tree | LocalBatch, recipe: Recipe) -> Need | None:
        """From a trace in which every length is known."""
        way, is_stock = recipe.way, recipe.xla == bool(self._model.jit_compile)
        stock = self._stock_function(batch)
        if (
            not is_stock
            and way != _WHOLE
            and (way.recomputes or draws.among(graphs.operation_types(stock)))
        ):
            return None
        specs = map_arrays(tf.type_spec_from_value, as_tensors(own_rows(batch)))
        parts = self._topology.num_replicas * self._pieces(batch, way)
        rows = self._rows(batch)
        try:
            step = self._step_in(way, batch)
            graph = self._function(batch, bool(self._model.jit_compile), way).graph
            if rows % parts or specs != self._specs(batch):
                with self.while_tracing(), self._draws[repr(self._specs(batch))].tracing():
                    part = isinstance(batch, LocalBatch)
                    graph = step.sketch(as_tensors(own_rows(batch)), specs, part).graph
        except CannotSplitError:
            return None
        sizes, fixed = Sizes.of(batch, rows // parts), self._fixed_bytes(batch)
        others = [device.rpartition("/")[2] for device in self._topology.devices[1:]]
        work = sum(map(sizes.work, graph.get_operations()))
        peak = sizes.peak(graph, elsewhere=others)
        has_gaps = self._topology.placement.device_type == "cpu" and way == _WHOLE
        gaps = min(peak, _MAX_HEAP_GAPS) * has_gaps
        return Need(fixed + peak + gaps, fixed, work)

    def _fixed_bytes(self, batch: Tree | LocalBatch) -> int:
        dense = [array for array in arrays_in(batch) if isinstance(array, np.ndarray | tf.Tensor)]
        variables = variables_of(self._model, None if self._mode == "train" else ())
        return state_bytes(variables) + size_in_bytes(dense)

    def result_bytes(self, batch: Tree) -> int:
        results, rows = arrays_in(self._stock_function(batch).structured_outputs), self._rows(batch)
        return sum(math.prod(n or rows or 1 for n in r.shape) * r.dtype.size for r in results)

    def has_side_effects(self, batch: Tree) -> bool:
        return graphs.has_side_effects(graphs.operation_types(self._stock_function(batch)))

    def hidden_state(self, batch: Tree | LocalBatch) -> str | None:
        if self._eager:
            return None
        if not (draws := graphs.seeded_draws(self._stock_program(batch))):
            return None
        return (
            f"{self._model.name}'s step draws from tf.random ({', '.join(draws)}) under a seed, "
            "and TensorFlow hides how far it has drawn. Use keras.random with a SeedGenerator."
        )

    @contextlib.contextmanager
    def rehearsal(self, batch: Tree) -> Iterator[None]:
        # The function's own list adds state from outside the model, such as the global seed.
        used = graphs.variables_of(self._step.program(self._stock_function(batch)))
        variables = [*map(keras_api.with_all_copies, used), *(v for _, v in self._captured)]
        copies = {id(c): c for variable in variables for c in keras_api.components(variable)}
        saved = [(copy, copy.numpy()) for copy in copies.values()]
        try:
            yield
        finally:
            with contextlib.suppress(tf.errors.OpError):
                self.sync()
            for copy, value in saved:
                copy.assign(value)

    def run_batch(self, batch: Tree | LocalBatch, recipe: Recipe) -> Any:
        self.sync()
        batch = as_tensors(batch)
        if self._eager:
            with self._device():
                return self._step.run_eagerly(own_rows(batch), isinstance(batch, LocalBatch))
        xla = recipe.xla
        if xla and not self._model.jit_compile:
            xla = self._keeps_checks(map_arrays(lambda a: a[None], batch), None, tf.constant(1))
        function = self._function(batch, xla, recipe.way)
        if function not in self._has_run:  # It is compiled as it first runs.
            self._has_run.add(function)
            self.compilations += 1
        return self._call(function, batch)

    def run_block(self, block: Block, recipe: Recipe) -> Any:
        arguments = as_tensors((block.data, block.rows, np.int32(block.count)))
        xla = recipe.xla and bool(self._model.jit_compile or self._keeps_checks(*arguments))
        key = signature(arguments), xla, recipe.way, recipe.stops_at_nan
        if is_new := key not in self._functions:
            step = self._function(_loops.batch_at(0, *arguments[:2]), xla, recipe.way)
            self._has_run.add(step)
            compiled = xla and self._step.compiles_whole and recipe.way == _WHOLE
            self._functions[key] = _loops.over_block(
                step, self._mode, compiled, recipe.stops_at_nan, arguments
            )
        self.sync()
        self._pending = _worker.submit(self._call, self._functions[key], arguments)
        if is_new:  # It is compiled as it first runs.
            self.compilations += 1
            concurrent.futures.wait([self._pending])
        return self._pending

    def is_busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def fetch(self, result: Any) -> Tree:
        if isinstance(result, Future):
            if result is self._pending:
                self._pending = None
            result = result.result()
        return to_numpy(result)

    def concatenate(self, parts: Sequence[Any]) -> Any:
        return concatenate(parts)

    def sync(self) -> None:
        if self._pending is not None:
            try:
                self._pending.result()
            finally:
                if self._pending.done():
                    self._pending = None


def _with_rows(specs: Tree, rows: int | None) -> Tree:
    def resized(spec: Any) -> Any:
        is_dense = isinstance(spec, tf.TensorSpec) and spec.shape.rank
        return tf.TensorSpec((rows, *spec.shape[1:]), spec.dtype) if is_dense else spec

    return map_arrays(resized, specs)
