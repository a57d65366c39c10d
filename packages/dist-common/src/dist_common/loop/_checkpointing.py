"""The steps of `fit` that resume a saved run and save this one, in their order."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn, final

from .. import keras_api
from ..checkpoints.inputs import Inputs
from ..checkpoints.run import Phase, Run
from ..checkpoints.state import Content
from ..contract import LocalBatch, Mode, Tree, own_rows
from ..log import logger
from ..preemption import Preemption
from ..reporting import meter
from ._bound_model import BoundModel
from ._pass import Pass
from ._runner import Runner

_MODES: tuple[Mode, ...] = "train", "test"


@final
class Checkpointing:
    def __init__(
        self,
        bound: BoundModel,
        inputs: Inputs,
        callbacks: Any,
        epochs: int,
        arguments: dict[str, Any],
    ) -> None:
        self._bound, self._inputs, self._callbacks = bound, inputs, callbacks
        self._group = bound.context.topology.group
        with meter().doing("saving"), bound.runner("train").lock:
            self._run = Run(bound.model, bound.context, inputs, callbacks, epochs, arguments)
        self.preemption = Preemption(self._group, self._save_stalled)
        #: The checkpoint, until the fit has reached the step at which it was taken.
        self._saved: Content = {}
        self._traced: Runner | None = None
        self._training_logs: keras_api.Logs = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Holds signals back until the work is saved."""
        with self.preemption.active():
            try:
                yield
            except BaseException as error:
                self._run.close(error)
                raise
            self._run.close(None)
        del self.preemption  # A reference cycle would keep the input on the device.
        self._run.runs.drop_old_short_ones()

    def restore(self) -> None:
        """Gives the model its saved state, for callbacks to see, and the input its epoch."""
        run, inputs, waits = self._run, self._inputs, self.preemption.waits
        if has_candidate := run.runs.has_candidate(run.identity.facts):
            with waits:
                sample = inputs.look_ahead()
            inputs.add_first_batches(run.identity)
            self._complete_identity(sample)
        if (saved := run.load(has_candidate)) is None:
            return
        self._saved, left = saved, run.epochs_after(saved)
        with waits:
            sample = inputs.sample()
        self._complete_identity(sample)
        with waits:
            inputs.replay(range(run.first_epoch, left.start), bool(left))
            self._group.barrier("the end of catching up")
        self._restore_model()
        if not self._group.rank:
            run.announce(saved)

    def epochs_left(self, epochs: range) -> tuple[range, keras_api.Logs]:
        """With the latest logs. It undoes what `on_train_begin` has reset."""
        run, saved = self._run, self._saved
        run.callbacks.have_begun()
        if not saved:
            run.first_epoch = epochs.start
            return epochs, {}
        run.callbacks.retell(saved["callbacks"].get("History 1", {}).get("attributes", {}))
        if saved["facts"]["phase"] == "finished":
            self._restore_all()
            return run.epochs_after(saved), saved["facts"]["logs"]
        if run.callbacks.changes_model:
            self._restore_model()
        run.callbacks.restore(saved)
        return run.epochs_after(saved), {}

    def enter_epoch(self, epoch: int) -> keras_api.Logs | None:
        """The logs of its training steps, if an earlier run has done them all."""
        self._run.epoch = epoch
        if not (facts := self._saved.get("facts")):
            return None
        if facts["phase"] == "validating":
            with self.preemption.waits:
                self._inputs.replay_training()
                self._group.barrier("the end of catching up")
            self._restore_all()
            self._training_logs = dict(facts["logs"])
            return self._training_logs
        if self._run.callbacks.changes_model:
            self._restore_model()  # The epoch's hook may have compiled it again.
        return None

    def seek(self, steps: Pass) -> None:
        if facts := self._saved.get("facts"):
            with self._inputs.catching_up():
                steps.skip(facts["step"])
            steps.resume(facts["step"], facts.get("has_begun_next", False), facts.get("logs", {}))
            self._restore_all()

    def note_first_batch(self, batch: Tree | LocalBatch) -> None:
        with meter().doing("saving"):
            self._complete_identity(batch)
        if (runner := self._bound.runner("train")) is not self._traced:
            self._traced = runner
            with meter().doing("compiling"), runner.lock:
                self._run.state.note_trace(runner.executor, batch)

    def is_due(self) -> bool:
        return self.preemption.received or self._run.is_save_due()

    def save_progress(self, steps_done: int, logs: Any) -> None:
        is_ending = self.preemption.agree()
        self._save("training", steps_done, logs)
        if is_ending:
            self._exit()

    def exit_if_signalled(self, training_logs: keras_api.Logs) -> None:
        """After an epoch's steps. A signal cuts validation short, and the next run repeats it."""
        self._training_logs = training_logs
        if self.preemption.agree():
            self._save("validating", self._inputs.feed.steps_per_pass, training_logs)
            self._exit()

    def save_end(self, logs: keras_api.Logs, trained: bool) -> None:
        """Before the callbacks and the optimizer finalise the weights, so that more can follow."""
        if trained or self._run.runs.continues:
            self._save("finished", 0, logs)
            self._run.store.wait()
        if self.preemption.agree():
            self._exit()

    def _complete_identity(self, sample: Tree | LocalBatch) -> None:
        with (runner := self._bound.runner("train")).lock:
            self._run.identity.complete(runner.executor, sample)

    def _restore_model(self, is_last: bool = False) -> None:
        bound, state, saved = self._bound, self._run.state, self._saved
        sample = self._inputs.sample()
        state.restore_setup(saved)
        if bound.runner("train") is not self._traced:
            self._traced = runner = bound.begin("train", lambda: own_rows(sample))
            for mode, recipe in state.recipes(saved).items():
                bound.runner(mode).pin(recipe)
            state.trace_as_saved(saved, (bound.runner(mode).executor for mode in _MODES))
            runner.build(own_rows(sample))
            if state.lacks_variables(saved) and bound.model.run_eagerly:
                runner.run_batch(sample)  # Only a step makes them, and all that it does is undone.
            if self._run.epochs_after(saved):
                with runner.lock:
                    state.check_resumable(saved, runner.executor, sample)
                runner.ready(self._inputs.feed, sample, self._callbacks)
        with bound.runner("train").lock:
            state.restore_values(saved, is_last)

    def _restore_all(self) -> None:
        """For the last time, which undoes what hooks have done that had run before the save."""
        run, inputs, saved = self._run, self._inputs, self._saved
        is_finished = saved["facts"]["phase"] == "finished"
        self._restore_model(is_last=True)
        run.callbacks.restore(saved)
        if is_finished or not inputs.draws:  # Otherwise the input has brought them here.
            run.state.restore_draws(saved)
        self._bound.model.stop_training, self._saved = saved["facts"]["stopped"], {}
        has_repeated = is_finished or inputs.has_repeated(saved.get("inputs", {}))
        if self._group.reduce(has_repeated, all, "a checkpoint"):
            return
        problem = "the training data gave other batches for this epoch than in the earlier run."
        if not inputs.draws:
            raise run.state.cannot_resume(f"{problem} Let it depend on the batch's index alone.")
        if not self._group.rank:
            logger.warning("The resume is not exact, since %s", problem)

    def _save_stalled(self, logs: Any) -> str | None:
        if (waits := self.preemption.waits).mode == "train":
            self._save("training", waits.steps_done, logs, waits.has_begun_next)
        else:
            self._save("validating", self._inputs.feed.steps_per_pass, self._training_logs)
        return self._run.store.wait()

    def _save(self, phase: Phase, step: int, logs: Any, has_begun_next: bool = False) -> None:
        recipes = {mode: self._bound.runner(mode).recipe for mode in _MODES}
        with meter().doing("saving"), self._bound.runner("train").lock:
            self._run.save(recipes, phase, step, logs, has_begun_next)

    def _exit(self) -> NoReturn:
        self.preemption.exit(self._run.store.wait())
