"""One pass over a feed: reads rounds of batches, dispatches them and tells the callbacks."""

import contextlib
import dataclasses
import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from .._contract import Block, Executor, Mode, Model, Part, Recipe, Tree, TunableExecutor
from .._meter import meter
from .._runtime import Runtime
from ..data._own_batches import Distinct
from ..data._reading import close_briefly
from ..loop._turns import LoneTurn, Turn
from . import _keras
from ._array_feed import ArrayFeed
from ._feed import BlockFeed, Feed, Round, no_data
from ._memory import advice, is_out_of_memory
from ._observers import watches_batches
from ._pauses import Pauses, Waits, pass_over
from ._policy import is_mixed
from ._profile import Profile
from ._signals import InterruptGuard
from ._trees import first_array, map_arrays, row_count, signature
from ._tuner import Choice, Tuner

# Long enough to hide a dispatch, short enough for the progress bar and for Ctrl-C.
_ROUND_SECONDS = 0.1
_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


@dataclass
class _Progress:
    """What is known about a feed, from its first batch on."""

    choice: Choice | None = None
    #: Executions per round. It follows the clock, and never changes the numbers.
    pace: int = 1
    logs: Any = None

    def adjust_pace(self, seconds: float) -> None:
        if seconds > 2 * _ROUND_SECONDS:
            self.pace = max(1, self.pace // 2)
        elif seconds < _ROUND_SECONDS / 2:
            self.pace *= 8 if seconds < _ROUND_SECONDS / 50 else 2


class _NeedsBatchError(Exception):
    """Leaves a turn, to read input outside it."""


def _ask_for_batch() -> Tree:
    raise _NeedsBatchError


@final
class Runner:
    def __init__(
        self,
        model: Model,
        mode: Mode,
        runtime: Runtime,
        executor: Executor,
        turn: Turn | LoneTurn,
        allows: Callable[[Recipe], bool],
    ) -> None:
        self._model = model
        self._mode: Mode = mode
        self._topology = runtime.topology
        self._group = runtime.topology.group
        self._runtime = runtime
        self._guard = InterruptGuard()
        self._profile = Profile(runtime, mode)
        self.has_begun = False
        self._is_program_checked = self._group.size == 1
        #: The latest that was chosen.
        self.recipe: Recipe | None = None
        self._pinned: Recipe | None = None
        self._latest: tuple[object, _Progress] | None = None
        self._widen = mode == "predict" and is_mixed(runtime.plan.policy)
        self.executor = executor
        #: Held for whatever touches the executor or the variables.
        self.turn = turn
        self._tuner = None
        if isinstance(self.executor, TunableExecutor):
            self._tuner = Tuner(model, mode, self.executor, runtime, allows)
        self._progress: weakref.WeakKeyDictionary[Feed, _Progress] = weakref.WeakKeyDictionary()

    def begin(self, peek: Callable[[], Tree]) -> None:
        if not self._begins_with(_ask_for_batch):
            batch = peek()
            self._begins_with(lambda: batch)
        self.has_begun = True

    def _begins_with(self, peek: Callable[[], Tree]) -> bool:
        try:
            with self.turn:
                self.executor.begin(peek)
        except _NeedsBatchError:
            return False
        return True

    def build(self, batch: Tree) -> None:
        """Begins, and makes every variable now."""
        self.begin(lambda: batch)
        with self.turn:
            self.executor.build(batch)

    def reset_metrics(self) -> None:
        with self.turn:
            self._model.reset_metrics()

    def final_logs(self, last_step_logs: _keras.Logs) -> _keras.Logs:
        with self.turn:
            return _keras.final_logs(self._model, last_step_logs)

    def pin(self, recipe: Recipe | None) -> None:
        """The next choice is the one that an interrupted run made."""
        self.recipe = self._pinned = recipe

    def ready(self, feed: Feed, first_batch: Tree, callbacks: Any) -> None:
        """Does what precedes the first step: makes the variables and chooses the recipe."""
        with meter().doing("compiling"), self.turn:
            self.executor.build(_own_rows(first_batch))
        self._choose(feed, first_batch, self._is_watched(callbacks))

    def _is_watched(self, callbacks: Any) -> bool:
        return any(self._group.gather(watches_batches(callbacks, self._mode), "an epoch"))

    def _check_program(self, batch: Tree | Part) -> None:
        """A Python value in the user's own code shows nowhere but in the traced step."""
        if self._is_program_checked or not isinstance(self.executor, TunableExecutor):
            return
        with meter().doing("compiling"), self.turn:
            digests = self._group.gather(self.executor.fingerprint(batch), "the check of the step")
        if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise ValueError(
                f"{self._model.name}.{self._mode}_step computes something else on rank {others[0]} "
                "than on rank 0: a Python value that a layer, loss or step of yours uses differs. "
                "Seed what draws it, or send it with runtime.broadcast."
            )
        self._is_program_checked = True

    def _choose(self, feed: Feed, sample: Tree, watched: bool) -> Choice:
        sample = sample.batches[0] if isinstance(sample, Distinct) else sample
        self._check_program(sample)
        choice = Choice(self.executor.stock_recipe(), capacity=1)
        if self._tuner and isinstance(feed, BlockFeed):
            with meter().doing("compiling"), self.turn:  # The trials say that they are tuning.
                choice = self._tuner.choose(feed, sample, watched, self._pinned)
        self.recipe, self._pinned = choice.recipe, None
        progress = self._progress.setdefault(feed, _Progress())
        progress.choice = choice
        # A call like the last one need not find its pace again.
        if isinstance(feed, ArrayFeed):
            work = choice, signature(sample)
            if self._latest and self._latest[0] == work:
                progress.pace = self._latest[1].pace
            self._latest = work, progress
        return choice

    @contextlib.contextmanager
    def _running(self, batch_size: int | None) -> Iterator[None]:
        """However it ends, the model's variables are current afterwards."""
        with self._guard.watching():
            try:
                try:
                    yield
                finally:
                    self._sync()
            except Exception as error:
                if is_out_of_memory(error):
                    error.add_note(advice(self._model, self._runtime, batch_size))
                raise

    def _sync(self) -> None:
        with self._guard, self.turn:
            self.turn.sync()

    def run_batch(self, batch: Tree | Distinct) -> Tree:
        recipe = self.executor.stock_recipe()
        self._check_program(batch.batches[0] if isinstance(batch, Distinct) else batch)
        with self._running(None if isinstance(batch, Distinct) else row_count(batch)):
            with self._guard, self.turn:
                if isinstance(batch, Distinct):
                    (result,) = self._run_each(batch, recipe)
                else:
                    result = self.executor.run_batch(batch, recipe)
            return self._fetch(result)

    def _run_each(self, step: Distinct, recipe: Recipe) -> list[Any]:
        """Returns the result for this rank's own batch, if it has one."""
        for layer in _keras.layers_of(self._model):
            if getattr(layer, "stateful", False):
                raise ValueError(
                    f"The ranks predict on different input, but layer {layer.name!r} is stateful, "
                    "and they share its state. Give every rank the same input, or predict on one."
                )
        results = [self.executor.run_batch(batch, recipe) for batch in step.batches]
        return [] if step.own is None else [results[step.own]]

    def run_pass(
        self,
        feed: Feed,
        callbacks: Any,
        pauses: Pauses | None = None,
        halt: Callable[[], bool] = lambda: False,
        waits: Waits | None = None,
    ) -> Tree:
        """Returns the last step's logs, or all predictions."""
        progress = self._progress.setdefault(feed, _Progress())
        outputs: list[Tree] = []

        def report(last_step: int, results: _Results) -> None:
            if self._mode == "predict":
                parts = [self._fetch(result, count) for result, count in results]
                outputs.extend(parts)
                logs = {"outputs": self._join(parts)} if results.watched else None
            else:
                logs = progress.logs = self._fetch(results[-1][0])
            self._tell(callbacks, "end", last_step, logs)

        def settle(results: list[Any]) -> Any:
            logs = self._fetch(results[-1][0]) if results else {}
            self._sync()
            if self._mode == "test":  # As after a halt: callbacks may have weights to put back.
                callbacks.on_test_end(_keras.pythonify_logs(logs))
            return logs

        if waits:
            waits.begin_pass(self._mode, pauses.steps_done if pauses else 0, settle)
        batch_size = getattr(feed.epochs.data_adapter, "batch_size", None)
        close = feed.epochs.abandon
        try:
            with meter().doing("running", self._mode), self._running(batch_size):
                self._run_rounds(feed, callbacks, report, pauses, halt, waits or Waits())
            if waits:  # One rank's input may stall in closing its epoch.
                with waits:
                    close()
                    self._group.barrier("the end of the input")
        except SystemExit:
            close = functools.partial(close_briefly, close)
            raise
        finally:
            if waits:
                waits.end_pass()
            self._profile.stop()
            close()
        if progress.choice is None or (self._mode == "predict" and not outputs):
            raise no_data()
        meter().tally.choices[self._mode] = str(progress.choice.recipe)
        return feed.in_row_order(self._join(outputs)) if self._mode == "predict" else progress.logs

    def _tell(self, callbacks: Any, moment: str, *arguments: Any) -> None:
        (clock := meter()).charge("running")
        getattr(callbacks, f"on_{self._mode}_batch_{moment}")(*arguments)
        clock.charge("other")

    def _run_rounds(
        self,
        feed: Feed,
        callbacks: Any,
        report: Callable[[int, "_Results"], None],
        pauses: Pauses | None,
        halt: Callable[[], bool],
        waits: Waits,
    ) -> None:
        """Reports each round at once if it is watched, and otherwise when the next is queued."""
        progress = self._progress[feed]
        watched, group_size = self._is_watched(callbacks), feed.epochs.steps_per_execution
        groups = feed.epochs.groups()
        if pauses and (pauses.steps_done or pauses.resumes):
            with waits:
                first, groups = pass_over(feed, groups, pauses)
                self._group.barrier("the end of catching up")
            if watched and pauses.has_begun_next:
                # What the hook changes in the saved state is in the checkpoint, which comes next.
                self._tell(callbacks, "begin", pauses.steps_done // group_size * group_size)
                waits.has_begun_next = True
            pauses.caught_up(first)
        stopped, waiting = self.agree_to_stop(), None
        if stopped and pauses and pauses.is_after_group(group_size):
            return  # The earlier run had stopped here, and stalled in closing its input.
        for group in waits.each(groups):
            started = time.perf_counter()
            if watched and not waits.has_begun_next:
                self._tell(callbacks, "begin", group[0])
                waits.has_begun_next = True
            more = 0 if watched or stopped else progress.pace - 1
            if steps := feed.epochs.num_batches:
                # Asking past the last group would end a PyDataset's epoch ahead of its steps.
                more = min(more, (steps - group[0] - 1) // group_size)
            round_ = Round(itertools.chain([group], itertools.islice(groups, more)))
            self._profile.before_round()
            if results := self._dispatch(feed, iter(round_), watched, pauses, waits):
                self._profile.after_round(round_.executions * group_size, self._topology.wait)
                if waiting:
                    report(*waiting)
                waiting = round_.last_step, results
            if waiting and (watched or (steps and round_.last_step + 1 >= steps)):
                report(*waiting)
                waiting = None
            elif round_.executions == progress.pace:
                progress.adjust_pace(time.perf_counter() - started)
            if round_.ran_out:
                with waits:
                    feed.epochs.ran_out()
                break
            waits.has_begun_next = False
            stopped, pause, progress.pace = self._agree(
                halt(), bool(pauses and pauses.wanted()), progress.pace
            )
            if stopped:
                break
            if pauses and pause:
                if waiting:
                    report(*waiting)
                waiting = None
                self._sync()
                pauses.pause(round_.last_step + 1, progress.logs)
        if waiting:
            report(*waiting)

    def _dispatch(
        self, feed: Feed, items: Iterator[Any], watched: bool, pauses: Pauses | None, waits: Waits
    ) -> "_Results":
        results, choice, clock = _Results(watched), self._progress[feed].choice, meter()
        clock.charge("running")
        if choice is None:
            with waits:
                first = list(itertools.islice(items, 1))
            clock.charge("input")
            if not first:
                return results
            sample = feed.batch(first[0])
            if pauses:
                pauses.before_first_step(sample)
            choice = self._choose(feed, sample, watched)
            items = itertools.chain(first, items)
        executor = self.executor
        unusual = dataclasses.replace(executor.stock_recipe(), rewrites=choice.recipe.rewrites)
        work_items: Iterator[Any] = map(feed.batch, items)
        if isinstance(feed, BlockFeed) and choice.recipe.fused:
            work_items = feed.pack(items, choice.capacity)
        for work in waits.each(work_items):
            # Reading is free while it is hidden behind a step.
            clock.charge("running" if executor.is_busy() else "input")
            compilations = executor.compilations
            with self._guard, self.turn:
                if isinstance(work, Distinct):
                    results += [(own, None) for own in self._run_each(work, unusual)]
                elif isinstance(work, Block) and isinstance(executor, TunableExecutor):
                    results.append((executor.run_block(work, choice.recipe), work.count))
                else:
                    # XLA compiles anew for each shape, and was timed on only one.
                    timed = choice.shapes is not None and signature(work) == choice.shapes
                    recipe = choice.recipe if timed else unusual
                    results.append((executor.run_batch(work, recipe), None))
            waits.note_steps(work.count if isinstance(work, Block) else 1, results)
            if self._mode == "train":
                clock.tally.examples += self._examples_in(work)
            clock.charge("running" if executor.compilations == compilations else "compiling")
        return results

    def _examples_in(self, work: Block | Part | Tree) -> int:
        if isinstance(work, Block):
            batches = first_array(work.data) if work.rows is None else work.rows
            return work.count * int(batches.shape[1])
        shape = first_array(_own_rows(work)).shape
        rows = int(shape[0]) if len(shape) else 1
        return rows * self._group.size if isinstance(work, Part) else rows

    def agree_to_stop(self) -> bool:
        return self._agree(halt=False, pause=False, pace=0)[0]

    def _agree(self, halt: bool, pause: bool, pace: int) -> tuple[bool, bool, int]:
        """One rank's wish to stop or to pause holds for all. The pace is the chief's."""
        flag = _STOP_FLAGS[self._mode]
        own = halt or bool(getattr(self._model, flag)), pause, pace
        stops, pauses, paces = zip(*self._group.gather(own, f"a {self._mode} step"), strict=True)
        if any(stops):
            setattr(self._model, flag, True)
        return any(stops), any(pauses), paces[0]

    def _fetch(self, result: Any, count: int | None = None) -> Tree:
        with self.turn:
            fetched = self.executor.fetch(result)
        if count is not None:
            fetched = map_arrays(lambda stack: _unstack(stack, count), fetched)
        return map_arrays(_as_float32, fetched) if self._widen else fetched

    def _join(self, parts: list[Tree]) -> Tree:
        return map_arrays(lambda *pieces: self.executor.concatenate(pieces), *parts)


@final
class _Results(list[tuple[Any, int | None]]):
    """Each dispatch's result, with its step count if it was a block."""

    def __init__(self, watched: bool) -> None:
        self.watched = watched


def _own_rows(batch: Tree | Part) -> Tree:
    return batch.batch if isinstance(batch, Part) else batch


def _unstack(stack: np.ndarray[Any, Any], count: int) -> np.ndarray[Any, Any]:
    # A view of a mostly empty block would keep all of it alive.
    used = stack if count == len(stack) else stack[:count].copy()
    return used.reshape(count * used.shape[1], *used.shape[2:]) if used.ndim > 1 else used


def _as_float32(array: Any) -> Any:
    half = isinstance(array, np.ndarray) and array.dtype.name in ("float16", "bfloat16")
    return array.astype(np.float32) if half else array
