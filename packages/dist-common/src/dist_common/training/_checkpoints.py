"""Saves one `fit` call's progress, and takes it up again in a later run."""

import contextlib
import dataclasses
import signal
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal, NoReturn, final

from .._contract import Recipe, Tree
from .._log import logger
from .._meter import meter
from ..checkpoints.storage import Store, encode
from ..cluster import PREEMPTED
from . import _keras
from ._bound import Bound
from ._callback_state import restore_states, states_of
from ._feed import Feed
from ._identity import check_same, identity_of
from ._runner import Pauses
from ._signals import handling
from ._state import variables_of

Phase = Literal["training", "validating", "finished"]

# The time between saves is at least this many times what the last one took.
_SPACING = 60
# Per folder, where each of this process's finished `fit` calls ended.
_finished: defaultdict[str, list[str]] = defaultdict(list)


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
        self._store = Store(self._folder, self._topology)
        self._name = f"fit-{len(earlier):04d}"
        runs = self._store.runs()
        known = self._store.on_chief(lambda: any(run.name == self._name for run in runs))
        self._saved = self._store.load(self._name) if known else None
        if self._saved:
            check_same(self._saved["identity"], self._identity, self._folder)
            self._identity = self._saved["identity"] | self._identity
        self._epoch = -1
        self._sample: Tree = None
        self._terminated = False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Holds SIGTERM back until the work is saved."""
        with handling(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True)):
            self._bound.interrupted = lambda: self._terminated
            try:
                yield
            finally:
                self._bound.interrupted = lambda: False
                self._store.wait()
        if self._terminated:  # It came after the last save.
            signal.raise_signal(signal.SIGTERM)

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
            return dict(saved["logs"])
        self.steps_done = saved["step"] if saved else 0
        runner = self._bound.runner("train")
        logs = runner.run_pass(self._feed, self._callbacks, self)
        return runner.final_logs(logs or (saved["logs"] if saved else {}))

    def _replay_epoch(self) -> None:
        first = self._feed.replay_epoch()
        self._sample = first if self._sample is None else self._sample

    def caught_up(self, first_batch: Tree) -> None:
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
        if self._terminated or self._topology.group.rank or not (latest := self._store.latest):
            return self._terminated
        saved_at, seconds = latest
        return time.monotonic() >= saved_at + max(self._interval, _SPACING * seconds)

    def pause(self, steps_done: int, logs: Any) -> None:
        self._save("training", steps_done, logs)

    def after_validation(self, training_logs: _keras.Logs) -> None:
        """SIGTERM cuts validation short, which the next run then does again."""
        if self._agree_on_termination():
            self._save("validating", self._feed.steps_per_pass, training_logs)

    def finish(self, logs: _keras.Logs, trained: bool) -> None:
        """Before the callbacks and the optimizer finalise the weights, so that more can follow."""
        if trained:
            self._save("finished", 0, logs)
            self._store.wait()
            if self._agree_on_termination():
                self._exit()
        _finished[self._folder].append(f"epoch {self._epoch + 1}")

    def _agree_on_termination(self) -> bool:
        agreed = any(self._topology.group.gather(self._terminated, "a checkpoint"))
        if agreed:  # Never write False back: the signal may have come during the gather.
            self._terminated = True
        return agreed

    def _save(self, phase: Phase, step: int, logs: Any) -> None:
        ending, model = self._agree_on_termination(), self._bound.model

        def describe() -> dict[str, Any]:
            recipes = {mode: self._bound.runner(mode).recipe for mode in ("train", "test")}
            return {
                "facts": {"phase": phase, "epoch": self._epoch, "step": step},
                "identity": self._identity,
                "phase": phase,
                "epoch": self._epoch,
                "step": step,
                "stopped": bool(model.stop_training),
                "logs": _keras.pythonify_logs(logs),
                "topology": str(self._bound.runtime),
                "recipes": {mode: r and dataclasses.asdict(r) for mode, r in recipes.items()},
                "global_seed": _keras.global_seed_state(),
                "callbacks": states_of(self._callbacks),
            }

        with meter().doing("saving"), self._bound.runner("train").turn:
            self._store.save(self._name, variables_of(model), describe, phase == "finished")
        if ending:
            self._exit()

    def _exit(self) -> NoReturn:
        self._store.wait()
        self._say(f"Stopped by SIGTERM in epoch {self._epoch + 1}. Run again to continue.")
        self._topology.group.barrier("a checkpoint")
        raise SystemExit(PREEMPTED)

    def _say(self, message: str) -> None:
        if self._bound.runtime.is_chief:
            logger.info(message)
