"""What a bound model keeps between calls."""

import dataclasses
import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, final

from .. import keras_api
from ..contract import Executor, Mode, Model, Recipe, Tree
from ..data import Data, Feed, open_feed
from ..execution import ExecutionContext
from ..log import logger
from ..model import (
    agree_on_tables,
    agree_on_values,
    check_same_model,
    compile_choices,
    follow_weights,
    is_mixed,
    keep_outputs_in_float32,
    whole_state,
)
from ._locks import LoneModelLock, ModelLock
from ._runner import Runner


@final
class BoundModel:
    #: How often traces have gone stale. It is not kept per model, since models share layers.
    _generation = 0

    def __init__(self, model: Model, context: ExecutionContext) -> None:
        self.model = model
        self.context = context
        #: Taken for each training or test step, and for all of a rank's lone `evaluate`.
        self.metrics_lock = threading.RLock()
        self._runners: dict[Mode, tuple[object, int, Runner]] = {}
        self._lone: BoundModel | None = None
        #: In the binding for lone calls, what takes the model out of the joint topology.
        self.detach: Callable[[], AbstractContextManager[object]] | None = None
        self._has_advised = False

    def move_to(self, context: ExecutionContext) -> None:
        self.context, self._lone = context, None
        self._runners.clear()

    def alone(self) -> "BoundModel":
        """The binding for calls that this rank makes without the others."""
        if self._lone is None:
            detach = functools.partial(self.context.topology.alone, self.model)
            with ModelLock(keras_api.layers_of(self.model), lambda: None), detach() as topology:
                pass
            plan = dataclasses.replace(
                self.context.plan, placement=topology.placement, profile_dir=None
            )
            lone = BoundModel(self.model, ExecutionContext(self.context.framework, plan, topology))
            lone.detach, lone.metrics_lock = detach, self.metrics_lock
            self._lone = lone
        return self._lone

    def open_feed(
        self,
        data: Data,
        batch_size: int | None,
        steps: int | None,
        passes: int = 1,
        shuffle: bool | str = False,
        class_weight: Any = None,
        predicts: bool = False,
    ) -> Feed:
        return open_feed(
            *(self.context.topology, passes, data, predicts),
            is_saved=self.context.plan.checkpoint_dir is not None,
            batch_size=batch_size,
            steps_per_epoch=steps,
            shuffle=shuffle,
            class_weight=class_weight,
            steps_per_execution=self.model.steps_per_execution,
        )

    def runner(self, mode: Mode) -> Runner:
        """Compiled programs last as long as Keras's own would: until the next `compile`."""
        function, generation = keras_api.step_function(self.model, mode), self._generation
        made_for, made_in, runner = self._runners.get(mode, (None, None, None))
        if runner is None or made_for is not function or made_in != generation:
            if is_mixed(self.context.plan.policy):
                keep_outputs_in_float32(self.model)
            executor = self.context.topology.executor(self.model, mode)
            lock = self._model_lock(mode, executor)
            runner = Runner(self.model, mode, self.context, executor, lock, self._allows)
            self._runners[mode] = function, generation, runner
        return runner

    def _model_lock(self, mode: Mode, executor: Executor) -> ModelLock | LoneModelLock:
        locks = () if mode == "predict" else (self.metrics_lock,)
        lock = ModelLock(keras_api.layers_of(self.model), executor.sync, *locks)
        return LoneModelLock(lock, self.detach) if self.detach else lock

    def begin(self, mode: Mode, peek: Callable[[], Tree], checks_again: bool = True) -> Runner:
        """Readies the model for a call, with the chief's state on every rank, or raises.

        The ranks' models are compared at least the first time.
        """
        model, topology, runner = self.model, self.context.topology, self.runner(mode)
        if (group := topology.group).size == 1:
            runner.begin(peek)
            return runner
        own = runner.has_begun, keras_api.unbuilt_parts(model, mode)
        begun, unbuilt = map(
            set, zip(*group.gather(own, f"a call of the {mode} step"), strict=True)
        )
        # A rank that has used the model by itself has built more of it than the others.
        comparable = len(unbuilt) == 1
        if comparable and all(begun) and not checks_again:
            runner.begin(peek)
            return runner

        def check_settings() -> None:
            with runner.lock:
                check_same_model(model, mode, group)

        if comparable:
            check_settings()
        if agree_on_tables(model, topology) or len(begun) > 1:
            runner = self._retraced(mode)
        if comparable:
            runner.begin(peek)
        else:
            runner.build(peek())
            check_settings()
        with runner.lock:
            changed = agree_on_values(whole_state(model, mode, topology), group)
            is_stale = follow_weights(model, changed)
        if is_stale:
            runner = self._retraced(mode)
            runner.begin(peek)
        return runner

    def _retraced(self, mode: Mode) -> Runner:
        """On every rank, so that all go on to compile and tune in step."""
        BoundModel._generation += 1
        return self.runner(mode)

    def _allows(self, recipe: Recipe) -> bool:
        if compile_choices.allows(self.model, recipe):
            return True
        if not self._has_advised and compile_choices.was_compiled_unseen(self.model):
            self._has_advised = True
            if self.context.plan.tune and self.context.is_chief and not self.detach:
                logger.info(
                    "%s was compiled before the first scope, so its jit_compile and "
                    "steps_per_execution are kept. Compile it inside the scope for more tuning.",
                    self.model.name,
                )
        return False
