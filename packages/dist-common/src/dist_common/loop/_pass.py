"""One pass over a feed: reads rounds of batches, dispatches them and tells the callbacks."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, final

from .. import keras_api
from ..arrays import first_array
from ..contract import Block, LocalBatch, Tree
from ..data import Feed, Round, close_briefly, no_data
from ..preemption import InputWaits, Preemption
from ..reporting import meter
from ._callbacks import Watch
from ._runner import Result, Runner

# Long enough to hide a dispatch, short enough for the progress bar and for Ctrl-C.
_ROUND_SECONDS = 0.1


class FirstBatch(NamedTuple):
    """The step is about to be traced for the feed."""

    batch: Tree | LocalBatch


class Pause(NamedTuple):
    """The variables are current, and the callbacks have heard of every step."""

    steps_done: int
    logs: Any


def run_pass(
    runner: Runner, feed: Feed, callbacks: Any, preemption: Preemption | None = None
) -> Tree:
    """From start to end, unless a signal cuts it short."""
    with open_pass(runner, feed, callbacks, preemption.waits if preemption else None) as steps:
        for _ in steps.run(stop_if=lambda: bool(preemption and preemption.received)):
            pass
    return steps.result()


@contextlib.contextmanager
def open_pass(
    runner: Runner, feed: Feed, callbacks: Any, waits: InputWaits | None
) -> Iterator["Pass"]:
    """However the block ends, the variables are current afterwards and the input is closed."""
    close = feed.epochs.abandon
    try:
        with meter().doing("running", runner.mode), runner.running():
            yield Pass(runner, feed, callbacks, waits)
        if waits:  # One rank's input may stall in closing its epoch.
            with waits:
                close()
                runner.group.barrier("the end of the input")
    except SystemExit:  # Workers may be stuck, or the signal may have killed them.
        close = functools.partial(close_briefly, close, seconds=1.0)
        raise
    finally:
        if waits:
            waits.end_pass()
        runner.profile.stop()
        close()


@final
class Pass:
    def __init__(
        self, runner: Runner, feed: Feed, callbacks: Any, waits: InputWaits | None
    ) -> None:
        self._runner, self._feed, self._callbacks = runner, feed, callbacks
        self._mode, self._progress = runner.mode, runner.progress(feed)
        self._waits = waits or InputWaits()
        if waits:
            waits.begin_pass(self._mode, 0, self._settle)
        runner.begin_pass(feed)
        self._watch = runner.watch(callbacks)
        self._is_watched = self._watch is Watch.EVERY_STEP
        self._has_met_nan = False
        self._executions = feed.epochs.executions()
        self._may_have_stopped = False
        #: The round whose results the callbacks have not had yet, and its last step.
        self._unreported: tuple[list[Result], int] | None = None
        self._outputs: list[Tree] = []

    def skip(self, steps_done: int) -> None:
        """Passes over the batches of the steps that an earlier run has done."""
        self._waits.begin_pass(self._mode, steps_done, self._settle)
        with self._waits:
            self._executions = self._feed.skip_steps(self._executions, steps_done)
            self._runner.group.barrier("the end of catching up")

    def resume(self, steps_done: int, has_begun_next: bool, logs: Any) -> None:
        size = self._feed.epochs.steps_per_execution
        if self._is_watched and has_begun_next:
            # What the hook changes in the saved state is in the checkpoint, which comes next.
            self._begin_execution(steps_done // size * size)
        self._may_have_stopped = bool(steps_done) and not steps_done % size and not has_begun_next
        self._progress.logs = logs

    def run(
        self, stop_if: Callable[[], bool] = bool, pause_if: Callable[[], bool] = bool
    ) -> Iterator[FirstBatch | Pause]:
        """Between two rounds, one rank's wish to stop or to pause holds for all.

        A round is reported at once if it is watched, and otherwise when the next is queued.
        """
        runner, feed, progress, waits = self._runner, self._feed, self._progress, self._waits
        size, stopped = feed.epochs.steps_per_execution, runner.agree()[0]
        if stopped and self._may_have_stopped:
            return  # The earlier run had stopped here, and stalled in closing its input.
        for execution in waits.each(self._executions):
            started = time.perf_counter()
            if self._is_watched and not waits.has_begun_next:
                self._begin_execution(execution[0])
            more = 0 if self._is_watched or stopped else progress.pace - 1
            if steps := feed.epochs.num_batches:
                # Asking past the last execution would end a PyDataset's epoch ahead of its steps.
                more = min(more, (steps - execution[0] - 1) // size)
            round_ = Round(itertools.chain([execution], itertools.islice(self._executions, more)))
            items = iter(round_)
            runner.profile.before_round()
            meter().charge("running")
            if progress.choice is None:
                with waits:
                    first = list(itertools.islice(items, 1))
                meter().charge("input")
                for sample in map(feed.batch, first):
                    yield FirstBatch(sample)
                    runner.choose(feed, sample, self._watch)
                items = itertools.chain(first, items)
            if results := self._dispatch(items):
                runner.profile.after_round(round_.executions * size)
                self._report()
                self._unreported = (
                    results,
                    waits.steps_done - 1 if self._has_met_nan else round_.last_step,
                )
            if self._is_watched or self._has_met_nan or (steps and round_.last_step + 1 >= steps):
                self._report()
            elif round_.executions == progress.pace:
                progress.pace = _adjusted(progress.pace, time.perf_counter() - started)
            if round_.ran_out:
                with waits:
                    feed.epochs.ran_out()
                break
            waits.has_begun_next = False
            stopped, pauses, progress.pace = runner.agree(stop_if(), pause_if(), progress.pace)
            if stopped:
                break
            if pauses:
                self._report()
                runner.sync()
                yield Pause(round_.last_step + 1, progress.logs)
        self._report()

    def result(self) -> Tree:
        """The last step's logs, or all predictions."""
        if self._progress.choice is None or (self._mode == "predict" and not self._outputs):
            raise no_data()
        meter().tally.choices[self._mode] = str(self._progress.choice.recipe)
        if self._mode == "predict":
            return self._feed.in_row_order(self._runner.join(self._outputs))
        return self._progress.logs

    def _dispatch(self, items: Iterator[Any]) -> list[Result]:
        results: list[Result] = []
        feed, executor, clock = self._feed, self._runner.executor, meter()
        if (choice := self._progress.choice) is None:
            return results
        work_items: Iterator[Any] = map(feed.work, items)
        if choice.recipe.fused:
            work_items = feed.pack(items, choice.capacity)
        for work in self._waits.each(work_items):
            # Reading is free while it is hidden behind a step.
            clock.charge("running" if executor.is_busy() else "input")
            compilations = executor.compilations
            results += self._runner.dispatch(work, choice)
            made = self._runner.steps_to_nan(*results[-1]) if self._watch is Watch.NAN else None
            self._waits.note_steps(made or (work.count if isinstance(work, Block) else 1), results)
            if self._mode == "train":
                clock.tally.examples += self._examples_in(work)
            clock.charge("running" if executor.compilations == compilations else "compiling")
            if made:
                self._has_met_nan = True
                break
        return results

    def _examples_in(self, work: Block | LocalBatch | Tree) -> int:
        if isinstance(work, Block):
            batches = first_array(work.data) if work.rows is None else work.rows
            rows, work = work.count * int(batches.shape[1]), work.data
        else:
            rows = int(shape[0]) if len(shape := first_array(work).shape) else 1
        return rows * self._runner.group.size if isinstance(work, LocalBatch) else rows

    def _report(self) -> None:
        if self._unreported is None:
            return
        (results, last_step), self._unreported = self._unreported, None
        if self._mode == "predict":
            parts = [self._runner.fetch(*result) for result in results]
            self._outputs += parts
            logs = {"outputs": self._runner.join(parts)} if self._is_watched else None
        else:
            logs = self._progress.logs = self._runner.fetch(results[-1][0])
        self._tell("end", last_step, logs)

    def _begin_execution(self, step: int) -> None:
        self._tell("begin", step)
        self._waits.has_begun_next = True

    def _tell(self, moment: str, *arguments: Any) -> None:
        (clock := meter()).charge("running")
        getattr(self._callbacks, f"on_{self._mode}_batch_{moment}")(*arguments)
        clock.charge("other")

    def _settle(self, results: list[Result]) -> Any:
        logs = self._runner.fetch(results[-1][0]) if results else {}
        self._runner.sync()
        if self._mode == "test":  # As after a stop: callbacks may have weights to put back.
            self._callbacks.on_test_end(keras_api.pythonify_logs(logs))
        return logs


def _adjusted(pace: int, seconds: float) -> int:
    if seconds > 2 * _ROUND_SECONDS:
        return max(1, pace // 2)
    if seconds < _ROUND_SECONDS / 2:
        return pace * (8 if seconds < _ROUND_SECONDS / 50 else 2)
    return pace
