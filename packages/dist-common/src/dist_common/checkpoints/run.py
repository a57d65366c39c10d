"""One `fit` call's entry in the checkpoint folder: finds it, and saves to it."""

import functools
import time
from collections.abc import Mapping
from typing import Any, Literal, final

from .. import keras_api
from ..contract import Mode, Model, Recipe
from ..execution import ExecutionContext
from ..log import logger
from . import _legacy
from ._callbacks import Callbacks
from ._runs import Runs
from ._variables import Variables, shapes_of
from .identity import Identity, is_reproducible
from .inputs import Inputs
from .state import Content, State
from .storage import Store

Phase = Literal["training", "validating", "finished"]
# The time between saves is at least this many times what the last one took.
_SPACING = 100


@final
class Run:
    def __init__(
        self,
        model: Model,
        context: ExecutionContext,
        inputs: Inputs,
        callbacks: Any,
        epochs: int,
        arguments: dict[str, Any],
    ) -> None:
        topology, folder = context.topology, context.plan.checkpoint_dir
        assert folder is not None
        self._model, self._context, self._inputs = model, context, inputs
        self._arguments, self._epochs = arguments, epochs
        self.store = Store(folder, topology)
        self.runs = Runs(self.store, folder, model, epochs)
        variables = Variables(model)
        parts = [*variables.reach.parts.values(), *inputs.holders()]
        self.callbacks = Callbacks(callbacks, model, parts, inputs.arrays(), topology.group)
        self.state = State(model, context, variables, self.callbacks)
        arguments = arguments | {"epochs": epochs if self.callbacks.reads_epochs else None}
        self.identity = Identity(model, context, variables, self.callbacks, arguments)
        inputs.describe(self.identity, arguments["shuffle"] is True, self.runs.read_in_full())
        self.first_epoch: int = arguments["initial_epoch"]
        self.epoch = -1
        self._started = time.monotonic()

    def load(self, has_candidate: bool) -> Content | None:
        """What an earlier run of the same work has saved, if there was one."""
        old = functools.partial(
            _legacy.identity_of, self._model, self._inputs.feed, self._arguments
        )
        if not (name := self.runs.take(self.identity.facts, has_candidate, old)):
            return None
        saved = self.store.load(name)
        facts = saved.setdefault("facts", saved.copy())  # Formats 1 and 2 keep them at the top.
        self._started -= facts.get("seconds", 0)
        self.first_epoch, self.epoch = facts.get("first_epoch", self.first_epoch), facts["epoch"]
        self._inputs.follow(saved.get("inputs", {}))
        return saved

    def epochs_after(self, saved: Content) -> range:
        facts = saved["facts"]
        first = facts["epoch"] + (is_finished := facts["phase"] == "finished")
        return range(first, first if is_finished and facts["stopped"] else self._epochs)

    def announce(self, saved: Content) -> None:
        where = f"{self.runs.continues or self.runs.name} in {self._context.plan.checkpoint_dir}"
        if left := self.epochs_after(saved):
            step = saved["facts"]["step"]
            logger.info(f"Resuming from {where} in epoch {left.start + 1}, after step {step}.")
        else:
            logger.info(f"This fit was finished as {where}, and is not trained again.")

    def is_save_due(self) -> bool:
        if not self._context.is_chief or not (latest := self.store.latest):
            return False
        saved_at, seconds = latest
        interval = max(self._context.plan.checkpoint_every, _SPACING * seconds)
        return time.monotonic() >= saved_at + interval

    def save(
        self,
        recipes: Mapping[Mode, Recipe | None],
        phase: Phase,
        step: int,
        logs: Any,
        has_begun_next: bool,
    ) -> None:
        model, is_final = self._model, phase == "finished"
        self._inputs.add_first_batches(self.identity)
        variables, content, changing = self.state.capture(recipes, is_between_epochs=is_final)
        content["inputs"] = self._inputs.snapshot()
        content["facts"] = {
            "model": model.name,
            "shapes": shapes_of(model),
            "identity": self.identity.facts,
            "continues": self.runs.continues,
            "phase": phase,
            "first_epoch": self.first_epoch,
            "epoch": self.epoch,
            "step": step,
            "has_begun_next": has_begun_next,
            "epochs": self._epochs,
            "steps_per_epoch": self._inputs.feed.epochs.num_batches,
            "stopped": bool(model.stop_training),
            "logs": keras_api.pythonify_logs(logs),
            "topology": str(self._context),
            "seconds": time.monotonic() - self._started,
        }
        self.store.save(self.runs.name, [*variables.values()], lambda: content, is_final, changing)

    def close(self, error: BaseException | None) -> None:
        # After an error, a new unseeded model is another try, and not the same work.
        is_retry = isinstance(error, Exception) and not is_reproducible(self.identity.facts)
        if error is not None and not is_retry:
            self.runs.release()
        self.store.wait()
        self.runs.note_end(self.epoch if error is None else None, time.monotonic() - self._started)
