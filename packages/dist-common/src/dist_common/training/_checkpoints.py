"""Saves one `fit` call's progress, and takes it up again in a later run."""

import contextlib
import dataclasses
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NoReturn, final

from .._checkpoint_files import encode
from .._contract import Recipe, Tree
from .._log import logger
from .._meter import meter
from ..checkpoints._preemption import Preemption
from . import _keras
from ._bound import Bound
from ._callback_state import restore_states, states_of
from ._checkpoint_store import CheckpointStore
from ._feed import Feed
from ._identity import check_same, identity_of
from ._pauses import Pauses, Stall
from ._state import variables_of

Phase = Literal["training", "validating", "finished"]

# The time between saves is at least this many times what the last one took.
_SPACING = 60
# Per folder, where each of this process's finished `fit` calls ended.
_finished: defaultdict[Path, list[str]] = defaultdict(list)


@final
class Checkpoints(Pauses):
    def __init__(self, bound: Bound, feed: Feed, callbacks: Any, **arguments: Any) -> None:
        plan = bound.runtime.plan
        assert plan.checkpoint_dir is not None
        self._bound, self._feed, self._callbacks = bound, feed, callbacks
        self._topology = bound.runtime.topology
        self._folder, self._interval = plan.checkpoint_dir, plan.checkpoint_every
        earlier = _finished[self._folder]
        self._identity = identity_of(bound.model, feed, **arguments)
        self._identity["end of the fit before"] = earlier[-1] if earlier else None
        self._store = CheckpointStore(self._folder, len(earlier), self._topology)
        self._saved = self._store.newest()
        if self._saved:
            check_same(self._saved["identity"], self._identity, self._folder)
            self._identity = self._saved["identity"] | self._identity
        self._epoch = -1
        self._sample: Tree = None
        self._training_logs: _keras.Logs = {}
        self._preemption = Preemption(self._topology.group, self._save_stalled)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Holds signals back until the work is saved."""
        bound, preemption = self._bound, self._preemption
        outer = bound.interrupted, bound.waits
        with preemption.active():
            bound.interrupted, bound.waits = lambda: preemption.received, preemption.waits
            try:
                yield
            finally:
                bound.interrupted, bound.waits = outer
                self._store.wait()

    def resume(self, epochs: range) -> tuple[range, _keras.Logs]:
        """The epochs that are left, and the latest logs. Call it after `on_train_begin`."""
        encode(states_of(self._callbacks), [])  # A state that cannot be saved is refused now.
        saved = self._saved
        if saved is None:
            return epochs, {}
        finished = saved["phase"] == "finished"
        first = self._epoch = saved["epoch"]
        first += finished
        left = range(first, first if finished and saved["stopped"] else epochs.stop)
        if not finished and not left:
            check_same({"epochs": f"over {first}"}, {"epochs": epochs.stop}, self._folder)
        for _ in range(epochs.start, first) if left else ():
            self._replay_epoch()
        if finished:
            self._restore()
        self._say(
            f"Resuming from {self._folder} in epoch {first + 1}, after step {saved['step']}."
            if left
            else f"This fit was finished in {self._folder}, and is not trained again."
        )
        return left, saved["logs"] if finished else {}

    def train_epoch(self, epoch: int) -> _keras.Logs:
        """The training steps of an epoch, or those that are left of it."""
        self._epoch, saved = epoch, self._saved
        if saved and saved["phase"] == "validating":
            self._replay_epoch()
            self._restore()
            self._training_logs = dict(saved["logs"])
            return self._training_logs
        self.steps_done, self.resumes = saved["step"] if saved else 0, bool(saved)
        self.has_begun_next = bool(saved and saved.get("has_begun_next"))
        runner = self._bound.runner("train")
        logs = runner.run_pass(self._feed, self._callbacks, self, waits=self._preemption.waits)
        self._training_logs = runner.final_logs(logs or (saved["logs"] if saved else {}))
        self.after_validation(self._training_logs)  # An epoch's last round may have no pause.
        return self._training_logs

    def _replay_epoch(self) -> None:
        with self._preemption.waits:
            first = self._feed.replay_epoch()
            self._topology.group.barrier("the end of catching up")
        self._sample = first if self._sample is None else self._sample

    def caught_up(self, first_batch: Tree | None) -> None:
        self._sample = first_batch if self._sample is None else self._sample
        self._restore()

    def _restore(self) -> None:
        saved, self._saved = self._saved, None
        assert saved is not None
        if saved["topology"] == str(self._bound.runtime):
            for mode, fields in saved["recipes"].items():
                self._bound.runner(mode).pin(fields and Recipe(**fields))
        sample = self._feed.peek() if self._sample is None else self._sample
        self._bound.runner("train").ready(self._feed, sample, self._callbacks)
        variables = variables_of(self._bound.model)
        check_same(
            {"variable shapes": [str(value.shape) for value in saved["variables"]]},
            {"variable shapes": [str(tuple(variable.shape)) for variable in variables]},
            self._folder,
        )
        for variable, value in zip(variables, saved["variables"], strict=True):
            variable.assign(value)
        _keras.set_global_seed_state(saved["global_seed"])
        restore_states(self._callbacks, saved["callbacks"])
        self._bound.model.stop_training = saved["stopped"]

    def wanted(self) -> bool:
        received = self._preemption.received
        if received or self._topology.group.rank or not (latest := self._store.latest):
            return received
        saved_at, seconds = latest
        return time.monotonic() >= saved_at + max(self._interval, _SPACING * seconds)

    def pause(self, steps_done: int, logs: Any) -> None:
        self._save("training", steps_done, logs)

    def after_validation(self, training_logs: _keras.Logs) -> None:
        """A signal cuts validation short, which the next run then does again."""
        if self._preemption.agree():
            self._save("validating", self._feed.steps_per_pass, training_logs)

    def finish(self, logs: _keras.Logs, trained: bool) -> None:
        """Before the callbacks and the optimizer finalise the weights, so that more can follow."""
        if trained:
            self._save("finished", 0, logs)
            self._store.wait()
        if self._preemption.agree():
            self._exit()
        _finished[self._folder].append(f"epoch {self._epoch + 1}")

    def _save_stalled(self, stall: Stall) -> str | None:
        if stall.is_validating:
            self._write("validating", self._feed.steps_per_pass, self._training_logs)
        else:
            self._write("training", stall.steps_done, stall.logs, stall.has_begun_next)
        self._store.wait()
        return self._store.failure

    def _save(self, phase: Phase, step: int, logs: Any) -> None:
        ending = self._preemption.agree()
        self._write(phase, step, logs)
        if ending:
            self._exit()

    def _write(self, phase: Phase, step: int, logs: Any, has_begun_next: bool = False) -> None:
        model = self._bound.model

        def describe() -> dict[str, Any]:
            recipes = {mode: self._bound.runner(mode).recipe for mode in ("train", "test")}
            return {
                "identity": self._identity,
                "phase": phase,
                "epoch": self._epoch,
                "step": step,
                "has_begun_next": has_begun_next,
                "stopped": bool(model.stop_training),
                "logs": _keras.pythonify_logs(logs),
                "topology": str(self._bound.runtime),
                "recipes": {mode: r and dataclasses.asdict(r) for mode, r in recipes.items()},
                "global_seed": _keras.global_seed_state(),
                "callbacks": states_of(self._callbacks),
            }

        with meter().doing("saving"), self._bound.runner("train").turn:
            self._store.save(variables_of(model), describe)

    def _exit(self) -> NoReturn:
        self._store.wait()
        self._preemption.exit(self._store.failure)

    def _say(self, message: str) -> None:
        if self._bound.runtime.is_chief:
            logger.info(message)
