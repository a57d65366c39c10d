"""Gathers a fit's identity: most of it before the callbacks begin, the rest with a first batch."""

import contextlib
import weakref
from typing import Any, final

import keras
import numpy as np

from ... import keras_api
from ...arrays import map_arrays, short_digest, signature
from ...contract import Executor, LocalBatch, Model, Tree
from ...execution import ExecutionContext
from ...inspection.reach import Reach
from ...model import describe
from .._callbacks import Callbacks
from .._variables import Variables
from . import _configuration, _own_code
from ._behaviour import Behaviour, behaviour_of
from ._start import origins

#: A loop of fits takes the step once for as long as its program lasts.
_behaviours: weakref.WeakKeyDictionary[Any, dict[Any, Behaviour | None]]
_behaviours = weakref.WeakKeyDictionary()


@final
class Identity:
    """Every rank makes every call, since reading a variable may take them all."""

    def __init__(
        self,
        model: Model,
        context: ExecutionContext,
        variables: Variables,
        callbacks: Callbacks,
        arguments: dict[str, Any],
    ) -> None:
        self._model, self._context = model, context
        self._variables, self._callbacks, reach = variables, callbacks, variables.reach
        settings = {"backend": keras.backend.backend()} | describe("fit", arguments)
        settings |= _configuration.of_layers(model) | _configuration.of_compile(model)
        for name, part in (variables.optimizers() | variables.outside_layers()).items():
            settings |= _configuration.of_part(part, name)
        settings |= _configuration.of_callbacks(callbacks.all)
        steering = [*callbacks.steering.values(), Reach(self._schedules())]
        # One more trace of code that draws in Python would change what is drawn next.
        self._is_pure_own_code = bool(reach.code) and not reach.draws_in_python
        #: As it is stored.
        self.facts: dict[str, Any] = {
            "settings": settings,
            "numbers": short_digest(_own_code.numbers_of(reach), _own_code.constants_of(reach)),
            "code": _own_code.text_of(reach) if reach.code else None,
            "steering": short_digest(
                [(_own_code.text_of(r), _own_code.constants_of(r)) for r in steering]
            ),
            "inputs": {},
        }
        self._is_complete = False
        if all(layer.built for layer in keras_api.layers_of(model)):
            self._note_start()

    def _schedules(self) -> dict[str, Any]:
        """One step shows a single point of a learning rate's schedule."""
        kind = keras.optimizers.schedules.LearningRateSchedule
        return {
            n: part for n, part in self._variables.reach.parts.items() if isinstance(part, kind)
        }

    def _note_start(self) -> None:
        steering = self._callbacks.steering.values()
        holders = [
            part for reach in (self._variables.reach, *steering) for part in reach.parts.values()
        ]
        self.facts["start"] = origins(self._variables.at_start(steering), holders)

    @property
    def _needs_batch(self) -> bool:
        return not self._is_complete and ("start" not in self.facts or self._can_take_step)

    @property
    def _can_take_step(self) -> bool:
        # A callback that changes the model has done so by the first step, but not on a rerun.
        return self._is_pure_own_code and not self._callbacks.changes_model

    def complete(self, executor: Executor, sample: Tree | LocalBatch) -> None:
        """Builds the model, if its first step would."""
        if not self._needs_batch:
            return
        self._is_complete = True
        model, topology = self._model, self._context.topology
        if isinstance(sample, LocalBatch):
            sample = sample.batch
            sample = map_arrays(lambda a: np.repeat(a, topology.group.size, axis=0), sample)
        with contextlib.ExitStack() as stack:
            stack.callback(executor.begin, lambda: sample)
            # The step that trains must not be traced before the callbacks have had their say.
            builder = topology.executor(model, "train")
            builder = builder if self._callbacks.changes_model else executor
            builder.begin(lambda: sample)
            builder.build(sample)
            if "start" not in self.facts:
                self._note_start()
            if self._can_take_step:
                self.facts["behaviour"] = self._behaviour(executor, sample)

    def _behaviour(self, executor: Executor, sample: Tree) -> Behaviour | None:
        known = _behaviours.setdefault(executor, {})
        key = signature(sample), self.facts["numbers"], self.facts["code"]
        if key not in known:
            variables = list(self._variables.of_step().values())
            optimizers = list(self._variables.optimizers().values())
            known[key] = behaviour_of(self._model, self._context, sample, variables, optimizers)
        return known[key]
