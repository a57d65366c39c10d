"""Decides which layers of a step are split, and traces it accordingly."""

import functools
import re
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, final

import keras
import tensorflow as tf
from dist_common import verdicts
from dist_common.arrays import arrays_in, map_arrays, row_count
from dist_common.contract import Mode, Model, Topology, Tree, Way
from dist_common.keras_api import layers_of, overrides
from dist_common.log import logger
from dist_common.memory.stages import CannotSplitError
from dist_common.model import agree_on_values
from dist_common.proof.layers import is_row_wise, keeps_whole_batch, rounding_of
from dist_common.proof.randomness import PythonDraws

from .. import keras_api
from ..tracing import Step, UnsplitStep, graphs
from ..tracing.footprint import Sizes
from . import _comparison, _sums
from ._copies import Copies
from ._program import Program
from ._rows import Rows, cut, length
from ._splitter import Splitter
from ._survey import NO_ROWS, Survey

_MIN_COMPARED_ROWS, _MAX_COMPARED_ROWS = 4, 7
_GIVEN_THE_MODEL = ("compute_loss", "compute_metrics")


class Mirrored(Topology):
    """What a replicated step needs beyond the contract."""

    strategy: Any

    @abstractmethod
    def hold(self, model: Model, others: Sequence[Any]) -> bool:
        """Places the model, and those other variables that a strategy has. True if any moved."""


@dataclass
class _Plan:
    #: Each layer, and why it gets the whole batch; None where it may be split.
    obstacles: dict[Any, str | None] = field(default_factory=dict)
    #: Whether it is known only how the model itself calls its layers.
    within_model: bool = False
    shortcuts: bool = True
    is_sketch: bool = False


@final
class ReplicatedStep(Step):
    compiles_whole = False
    traces_once = True

    def __init__(self, model: Model, mode: Mode, topology: Mirrored, way: Way, pieces: int) -> None:
        """Each replica computes its rows in so many `pieces`, one after another."""
        super().__init__(model, mode)
        self._way, self._pieces = way, pieces
        self._topology = topology
        self._strategy: Any = topology.strategy
        self._group = topology.group
        #: The parts that a batch is cut into.
        self._replicas: int = topology.num_replicas * pieces
        self._on_tpu = isinstance(self._strategy, tf.distribute.TPUStrategy)
        # XLA would merge a recomputation with the first.
        self.offers_xla = not self._on_tpu and not way.recomputes
        self._unsplit = UnsplitStep(model, mode)
        self._is_unsplit = False
        self._copies: dict[Hashable, Copies] = {}
        self._programs: dict[Any, Any] = {}
        self._proved: dict[Any, str | None] = {}
        self._said: set[str] = set()

    def forget(self) -> None:
        self._copies, self._programs, self._proved = {}, {}, {}

    def variant(self, batch: Tree, part: bool) -> bool:
        """Whether there are rows to split."""
        rows = (row_count(batch) or 0) * (self._group.size if part else 1)
        # A TPU runs one program on all cores, so their shapes must be equal.
        return rows >= self._replicas and not (self._on_tpu and rows % self._replicas)

    def trace(self, batch: Tree, specs: Tree, xla: bool, part: bool) -> Any:
        key = repr(specs), self.variant(batch, part), part
        if key not in self._copies and not self._is_unsplit:
            copies = self._copies_for(batch, specs, part)
            if copies.obstacle:
                self._give_up(copies.obstacle)
            self._copies[key] = copies

        if self._is_unsplit and self._way != Way():
            raise CannotSplitError("it is computed on one device")
        xla = xla and self.offers_xla

        def step(batch: Tree, exchanges: bool = True) -> Tree:
            if self._is_unsplit:
                return self._unsplit.run_eagerly(self._whole(batch, part))
            self._copies[key].refresh_shadows()
            return self._copies[key].run(batch, xla, exchanges)

        if xla and self._group.size > 1 and not (self._is_unsplit or self._model.jit_compile):
            self._try_alone(_traced(lambda batch: step(batch, exchanges=False), specs), batch)
        function = _traced(lambda batch: step(batch), specs)
        self._programs[function] = function if self._is_unsplit else self._copies[key].function
        return function

    def sketch(self, batch: Tree, specs: Tree, part: bool) -> Any:
        if self._is_unsplit:
            return super().sketch(batch, specs, part)
        copies = self._copies_for(batch, specs, part, is_sketch=True)

        def step(batch: Tree) -> Tree:
            copies.refresh_shadows()
            return copies.run(batch, xla=False)

        return _traced(step, specs)

    def _try_alone(self, function: Any, batch: Tree) -> None:
        """A step that XLA refuses would leave the collectives between processes broken for good."""
        failure = None
        with _comparison.restored(graphs.written_variables(function)):
            try:
                keras_api.call(function, batch)
            except tf.errors.OpError as error:
                failure = _summary(error)
        if failure := next(filter(None, self._group.gather(failure, "the trial of XLA")), None):
            raise RuntimeError(f"XLA cannot compile {self._label} ({failure}).")

    def program(self, function: Any) -> Any:
        """The same on every rank, unlike the copies."""
        return self._programs[function]

    def run_eagerly(self, batch: Tree, part: bool = False) -> Tree:
        self._say_unsplit("it runs eagerly")
        return self._unsplit.run_eagerly(self._whole(batch, part))

    def _whole(self, batch: Tree, part: bool) -> Tree:
        return (
            map_arrays(functools.partial(_sums.gathered, self._strategy), batch) if part else batch
        )

    def _copies_for(self, batch: Tree, specs: Tree, part: bool, is_sketch: bool = False) -> Copies:
        """Traces again, with less split, for as long as the trace shows an obstacle."""
        draws, plan = PythonDraws(), _Plan()
        with self._topology.scope():
            keras_api.build(self._model, self._mode, batch)
            if self._group.size == 1 and self._topology.num_replicas > 1 and not self._on_tpu:
                _sums.form_group(self._strategy)
        self._topology.place(self._model)
        if (self._replicas > 1 or self._on_tpu) and self.variant(batch, part):
            plan = self._plan(batch, specs, part, draws)
        plan.is_sketch = is_sketch
        while True:
            function, splitter = self._attempt(specs, part, plan, draws)
            if function is None:
                continue
            if splitter.differentiates_python:
                self._give_up("it takes a gradient through tf.py_function")
            if splitter.needs_joins:
                plan.shortcuts = False
            elif splitter.obstacle and splitter.regions:
                plan.obstacles = dict.fromkeys(plan.obstacles, splitter.obstacle)
            elif not self._hold(splitter.assigned):
                break
        if plan.obstacles and not self._is_unsplit:
            self._explain(plan, is_split=bool(splitter.regions))
        variables = map(keras_api.with_all_copies, graphs.variables_of(function))
        agree_on_values(list(variables), self._group)
        sizes = Sizes.of(
            batch, (row_count(batch) or 0) * (self._group.size if part else 1) // self._replicas
        )
        program = Program(function.graph, splitter.rows, self._pieces, self._way, sizes)
        return Copies(function, splitter, program, self._topology, self._pieces)

    def _hold(self, assigned: dict[int, Any]) -> bool:
        """Mirrors what a trace has made or found. True if that has outdated the trace."""
        self.assigned |= assigned
        return self._topology.hold(self._model, list(assigned.values()))

    def _attempt(self, specs: Tree, part: bool, plan: _Plan, draws: PythonDraws) -> Any:
        """The function, or None if it failed and the plan has been mended; and its splitter."""
        splitters: list[Splitter] = []
        splittable = {layer for layer, obstacle in plan.obstacles.items() if obstacle is None}

        def step(batch: Tree, replica: Any) -> Tree:
            rows = Rows(replica, self._replicas, plan.shortcuts, self._on_tpu, self._pieces > 1)
            rows.is_sketch = plan.is_sketch
            splitters.append(Splitter(rows, splittable, self._model if plan.within_model else None))
            if part:
                batch = map_arrays(functools.partial(self._joined, rows), batch)
            with splitters[-1].active():
                return getattr(self._model, self._name)(batch)

        try:
            with draws.tracing():
                return _traced(step, specs, tf.TensorSpec((), tf.int32)), splitters[-1]
        except Exception as error:
            if not splitters or not splittable:
                raise  # As in plain Keras.
            splitter = splitters[-1]
            if splitter.needs_joins:
                plan.shortcuts = False
                return None, splitter
            reason = f"it fails on a part of the rows ({_summary(error)})"
            failed = splittable & set(splitter.failed)
            alike = {layer for layer in splittable if type(layer) in map(type, splitter.failed[:1])}
            is_users = any(not is_row_wise(layer) for layer in splitter.failed[:1])
            blamed = failed | (alike if is_users else set()) or splittable
            plan.obstacles |= dict.fromkeys(blamed, reason)
            return None, splitter

    def _joined(self, rows: Rows, array: Any) -> Any:
        """From this process's part of a batch."""
        own, processes = length(array), self._group.size
        start, count = rows.span(own * processes)
        process = rows.replica // (self._replicas // processes)
        return rows.join(cut(array, start - process * own, count), own * processes)

    def _plan(self, batch: Tree, specs: Tree, part: bool, draws: PythonDraws) -> _Plan:
        model = self._model
        methods = [self._name, *(() if self._mode == "predict" else _GIVEN_THE_MODEL)]
        x = keras.utils.unpack_x_y_sample_weight(specs)[0]
        if (
            not any(overrides(model, method) for method in methods)
            and all(isinstance(s, tf.TensorSpec) and s.shape.rank > 1 for s in arrays_in(x))
            and is_row_wise(model)
        ):
            return _Plan({layer: keeps_whole_batch(layer) for layer in _outer(model)}, True)
        if part:
            size = self._group.size
            batch = map_arrays(lambda array: tf.concat([array] * size, 0), batch)
            specs = map_arrays(lambda spec: _times(spec, size), specs)
        surveys: list[Survey] = []

        def step(batch: Tree) -> Tree:
            surveys.append(Survey())
            with surveys[-1].active():
                return getattr(model, self._name)(batch)

        with draws.tracing():
            function = _traced(step, specs)
        found = surveys[-1].findings(function)
        if unproved := [layer for layer in found.unproved if layer not in self._proved]:
            reasons: Sequence[str | None] = [None] * len(unproved)
            if not found.is_repeatable:
                reasons = ["the step has effects that rule out a comparison"] * len(unproved)
            elif not self._group.rank:
                places = [list(found.obstacles).index(layer) for layer in unproved]
                with draws.tracing():
                    reasons = self._compare(function, batch, unproved, places)
            reasons = self._group.broadcast(list(reasons), "the comparison with one device")
            self._proved.update(zip(unproved, reasons, strict=True))
        self._hold(surveys[-1].assigned)
        return _Plan(found.obstacles | {layer: self._proved[layer] for layer in found.unproved})

    def _compare(
        self, function: Any, batch: Tree, layers: list[Any], places: list[int]
    ) -> Sequence[str | None]:
        """Remembered by the traced program, unless a part of that is Python."""
        key = repr(("split", graphs.digest(function), places, tf.__version__, keras.__version__))
        is_all_graph = not any("PyFunc" in kind for kind in graphs.operation_types(function))
        if is_all_graph and (known := verdicts.recall_obstacles(key, len(layers))):
            return known
        own_rows = (row_count(batch) or 0) // self._replicas
        rows = min(max(_MIN_COMPARED_ROWS, own_rows), _MAX_COMPARED_ROWS)
        step = getattr(self._model, self._name)
        try:
            with keras_api.losses_kept(self._model):
                reasons = _comparison.compare(
                    step, function, batch, rows, layers, rounding_of(self._model)
                )
        except Exception as error:  # Perhaps a passing one, so it is not remembered.
            return [f"it could not be compared with one device ({_summary(error)})"] * len(layers)
        if is_all_graph:
            verdicts.remember_obstacles(key, reasons)
        return reasons

    def _explain(self, plan: _Plan, is_split: bool) -> None:
        """Names the innermost layers that get the whole batch."""
        whole = {layer: why for layer, why in plan.obstacles.items() if why}
        causes = [
            f"{layer.name}, since {why}"
            for layer, why in whole.items()
            if not any(inner in whole and whole[inner] != NO_ROWS for inner in _inner(layer))
            and (why != NO_ROWS or not is_split)
        ]
        listing = "; ".join(causes[:3]) + (f"; and {len(causes) - 3} more" * (len(causes) > 3))
        if not is_split:
            self._say_unsplit(f"of {listing}" if causes else "it calls no layer on the rows")
        elif causes:
            message = f"Every device computes these on the whole batch: {listing}."
            self._say(logger.info, f"{self._label}: {message} The other layers are split.")

    def _give_up(self, reason: str) -> None:
        self._is_unsplit = True
        self._say_unsplit(reason)

    def _say_unsplit(self, reason: str) -> None:
        self._say(
            logger.warning,
            f"{self._label} is computed on the whole batch, because {reason}. The numbers are "
            "right, but more devices bring no speed.",
        )

    @property
    def _label(self) -> str:
        return f"{self._model.name}.{self._name}"

    def _say(self, log: Callable[..., None], message: str) -> None:
        if message not in self._said and not self._group.rank and self._way == Way():
            self._said.add(message)
            log("%s", message)


def _traced(step: Callable[..., Tree], *specs: Tree) -> Any:
    with keras_api.outside_strategy_scope():
        return tf.function(step, autograph=False).get_concrete_function(*specs)


def _outer(layer: Any) -> list[Any]:
    """It and the layers of the models in it, but not the parts of other layers."""
    held = layer.layers if isinstance(layer, keras.Model) else ()
    return [layer, *(found for inner in held for found in _outer(inner))]


def _inner(layer: Any) -> list[Any]:
    return layers_of(layer)[1:] if isinstance(layer, keras.Layer) else []


def _times(spec: Any, factor: int) -> Any:
    return tf.TensorSpec([spec.shape[0] and spec.shape[0] * factor, *spec.shape[1:]], spec.dtype)


def _summary(error: Exception) -> str:
    """Keras puts its own lines around the cause."""
    lines = [
        re.sub(r"\x1b\[\d+m", "", line).strip() for line in str(error).splitlines() if line.strip()
    ]
    wrapped = len(lines) > 1 and "Exception encountered" in lines[0]
    return f"{type(error).__name__}: {lines[wrapped][:160]}" if lines else type(error).__name__
