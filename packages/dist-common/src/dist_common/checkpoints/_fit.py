"""Saves one `fit` call's progress, and takes it up again in a later run."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any, Literal, NoReturn, final

from .._contract import Tree
from .._log import logger
from .._meter import meter
from ..training import _keras
from ..training._bound import Bound
from ..training._pauses import Pauses, Stall
from . import _legacy
from ._callbacks import Callbacks
from ._inputs import Inputs
from ._preemption import Preemption
from ._runs import Runs
from ._state import Content, State
from ._variables import Variables, shapes_of
from .identity import Identity, is_reproducible
from .storage import Store

Phase = Literal["training", "validating", "finished"]

# The time between saves is at least this many times what the last one took.
_SPACING = 100


@final
class Checkpoints(Pauses):
    def __init__(
        self, bound: Bound, inputs: Inputs, callbacks: Any, epochs: int, arguments: dict[str, Any]
    ) -> None:
        plan, model = bound.runtime.plan, bound.model
        assert plan.checkpoint_dir is not None
        self._bound, self._inputs, self._callback_list = bound, inputs, callbacks
        self._arguments, self._epochs = arguments, epochs
        self._group = bound.runtime.topology.group
        self._folder, self._interval = plan.checkpoint_dir, plan.checkpoint_every
        self._store = Store(self._folder, bound.runtime.topology)
        self._runs = Runs(self._store, self._folder, model, epochs)
        with bound.runner("train").turn:
            variables = Variables(model)
            parts = [*variables.reach.parts.values(), *inputs.holders()]
            self._callbacks = Callbacks(callbacks, model, parts, inputs.arrays(), self._group)
            self._state = State(bound, variables, self._callbacks)
            arguments = arguments | {"epochs": epochs if self._callbacks.reads_epochs else None}
            self._identity = Identity(bound, variables, self._callbacks, arguments)
        inputs.describe(self._identity, shuffles=arguments["shuffle"] is True)
        self._preemption = Preemption(self._group, self._save_stalled)
        self._saved: Content | None = None
        self._first_epoch, self._epoch = arguments["initial_epoch"], -1
        self._training_logs: _keras.Logs = {}
        self._started = time.monotonic()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Restores the model, for the callbacks to see. Holds signals back until it is saved."""
        bound, preemption = self._bound, self._preemption
        outer, end = (bound.interrupted, bound.waits), None
        with preemption.active():
            bound.interrupted, bound.waits = lambda: preemption.received, preemption.waits
            try:
                self._take_run()
                yield
                end = self._epoch
            except BaseException as error:
                # After an error, a new unseeded model is another try, and not the same work.
                if not isinstance(error, Exception) or is_reproducible(self._identity.facts):
                    self._runs.release()
                raise
            finally:
                bound.interrupted, bound.waits = outer
                self._store.wait()
                self._runs.note_end(end, time.monotonic() - self._started)
        del self._preemption  # A reference cycle would keep the input on the device.
        self._runs.drop_old_short_ones()

    def _take_run(self) -> None:
        identity, inputs, waits = self._identity, self._inputs, self._preemption.waits
        if has_candidate := self._runs.has_candidate(identity.facts):
            with waits:
                sample = inputs.look_ahead()
            inputs.add_first_batches(identity)
            identity.complete(sample)
        old = functools.partial(
            _legacy.identity_of, self._bound.model, inputs.feed, self._arguments
        )
        if not (name := self._runs.take(identity.facts, has_candidate, old)):
            return
        self._saved = saved = self._store.load(name)
        facts = saved.setdefault("facts", saved.copy())  # Formats 1 and 2 keep them at the top.
        self._started -= facts.get("seconds", 0)
        self._first_epoch, self._epoch = facts.get("first_epoch", self._first_epoch), facts["epoch"]
        inputs.follow(saved.get("inputs", {}))
        with waits:
            sample = inputs.sample()
        identity.complete(sample)
        with waits:
            inputs.replay(range(self._first_epoch, self._left().start), bool(self._left()))
            self._group.barrier("the end of catching up")
        self._restore_model(is_last=False)
        if self._bound.runtime.is_chief:
            logger.info(
                f"Resuming from {name} in {self._folder} in epoch {self._left().start + 1}, "
                f"after step {facts['step']}."
                if self._left()
                else f"This fit was finished as {name} in {self._folder}, and is not trained again."
            )

    def _left(self) -> range:
        assert self._saved is not None
        facts = self._saved["facts"]
        first = facts["epoch"] + (is_finished := facts["phase"] == "finished")
        return range(first, first if is_finished and facts["stopped"] else self._epochs)

    def resume(self, epochs: range) -> tuple[range, _keras.Logs]:
        """The epochs that are left, and the latest logs. Call it after `on_train_begin`."""
        self._callbacks.have_begun()
        if (saved := self._saved) is None:
            self._first_epoch = epochs.start
            return epochs, {}
        left, is_finished = self._left(), saved["facts"]["phase"] == "finished"
        self._callbacks.retell(saved["callbacks"].get("History 1", {}).get("attributes", {}))
        if is_finished:
            self._restore()
            return left, saved["facts"]["logs"]
        if self._callbacks.changes_model:
            self._restore_model(is_last=False)
        self._callbacks.restore(saved)
        return left, {}

    def _restore_model(self, is_last: bool) -> None:
        assert self._saved is not None
        inputs, callbacks = self._inputs, self._callback_list if self._left() else None
        self._state.restore_model(self._saved, inputs.feed, inputs.sample(), callbacks, is_last)

    def _restore(self) -> None:
        """For the last time, which undoes what hooks have done that had run before the save."""
        saved = self._saved
        assert saved is not None
        is_finished = saved["facts"]["phase"] == "finished"
        self._restore_model(is_last=True)
        self._callbacks.restore(saved)
        if is_finished or not self._inputs.draws:  # Otherwise the input has brought them here.
            self._state.restore_draws(saved)
        self._bound.model.stop_training = saved["facts"]["stopped"]
        self._saved = None
        has_repeated = is_finished or self._inputs.has_repeated(saved.get("inputs", {}))
        if all(self._group.gather(has_repeated, "a checkpoint")):
            return
        problem = "the training data gave other batches for this epoch than in the earlier run."
        if not self._inputs.draws:
            raise self._state.cannot_resume(f"{problem} Let it depend on the batch's index alone.")
        if self._bound.runtime.is_chief:
            logger.warning("The resume is not exact, since %s", problem)

    def train_epoch(self, epoch: int) -> _keras.Logs:
        """The training steps of an epoch, or those that are left of it."""
        self._epoch, facts = epoch, self._saved["facts"] if self._saved else {}
        if facts.get("phase") == "validating":
            with self._preemption.waits:
                self._inputs.replay_training()
                self._group.barrier("the end of catching up")
            self._restore()
            self._training_logs = dict(facts["logs"])
            return self._training_logs
        self.steps_done, self.resumes = facts.get("step", 0), bool(facts)
        self.has_begun_next = facts.get("has_begun_next", False)
        if facts and self._callbacks.changes_model:
            self._restore_model(is_last=False)  # The epoch's hook may have compiled it again.
        runner = self._bound.runner("train")
        feed, waits = self._inputs.feed, self._preemption.waits
        logs = runner.run_pass(feed, self._callback_list, self, waits=waits)
        self._training_logs = runner.final_logs(logs or facts.get("logs", {}))
        self.after_steps()  # An epoch's last round may have no pause.
        return self._training_logs

    def caught_up(self, first_batch: Tree | None) -> None:
        self._restore()

    def before_first_step(self, batch: Tree) -> None:
        with meter().doing("saving"):
            self._identity.complete(batch)
        with meter().doing("compiling"):
            self._state.note_first_step(batch)

    def wanted(self) -> bool:
        received = self._preemption.received
        if received or self._group.rank or not (latest := self._store.latest):
            return received
        saved_at, seconds = latest
        return time.monotonic() >= saved_at + max(self._interval, _SPACING * seconds)

    def pause(self, steps_done: int, logs: Any) -> None:
        is_ending = self._preemption.agree()
        self._save("training", steps_done, logs)
        if is_ending:
            self._exit()

    def after_steps(self) -> None:
        """A signal cuts validation short, which the next run then does again."""
        if self._preemption.agree():
            self._save("validating", self._inputs.feed.steps_per_pass, self._training_logs)
            self._exit()

    def finish(self, logs: _keras.Logs, trained: bool) -> None:
        """Before the callbacks and the optimizer finalise the weights, so that more can follow."""
        if trained or self._runs.continues:
            self._save("finished", 0, logs)
            self._store.wait()
        if self._preemption.agree():
            self._exit()

    def _save_stalled(self, stall: Stall) -> str | None:
        if stall.is_validating:
            self._save("validating", self._inputs.feed.steps_per_pass, self._training_logs)
        else:
            self._save("training", stall.steps_done, stall.logs, stall.has_begun_next)
        return self._store.wait()

    def _save(self, phase: Phase, step: int, logs: Any, has_begun_next: bool = False) -> None:
        model, is_final = self._bound.model, phase == "finished"
        with meter().doing("saving"), self._bound.runner("train").turn:
            self._inputs.add_first_batches(self._identity)
            variables, content, changing = self._state.capture(is_between_epochs=is_final)
            content["inputs"] = self._inputs.snapshot()
            content["facts"] = {
                "model": model.name,
                "shapes": shapes_of(model),
                "identity": self._identity.facts,
                "continues": self._runs.continues,
                "phase": phase,
                "first_epoch": self._first_epoch,
                "epoch": self._epoch,
                "step": step,
                "has_begun_next": has_begun_next,
                "epochs": self._epochs,
                "steps_per_epoch": self._inputs.feed.epochs.num_batches,
                "stopped": bool(model.stop_training),
                "logs": _keras.pythonify_logs(logs),
                "topology": str(self._bound.runtime),
                "seconds": time.monotonic() - self._started,
            }
            name, values = self._runs.name, list(variables.values())
            self._store.save(name, values, lambda: content, is_final, changing)

    def _exit(self) -> NoReturn:
        self._preemption.exit(self._store.wait())
