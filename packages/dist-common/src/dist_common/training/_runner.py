"""One pass over a feed: reads rounds of batches, dispatches them and tells the callbacks."""

import itertools
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from .._contract import Block, Mode, Model, Recipe, Tree, TunableExecutor
from .._runtime import Runtime
from ._feed import BlockFeed, Feed, no_data
from ._inputs import one_batch
from ._observers import watches_batches
from ._policy import is_mixed
from ._state import agree_on_state
from ._trees import map_arrays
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


@final
class _Round:
    """The batches between two visits to the callbacks, read as they are needed."""

    def __init__(self, groups: Iterator[tuple[int, int, Iterator[Any]]]) -> None:
        self._groups = groups
        self.last_step = -1
        self.executions = 0
        self.ran_out = False

    def __iter__(self) -> Iterator[Any]:
        for first_step, last_step, source in self._groups:
            self.ran_out = True
            for item in itertools.islice(source, last_step - first_step + 1):
                self.ran_out, self.last_step = False, last_step
                yield item
            if self.ran_out:
                return
            self.executions += 1


@final
class Runner:
    def __init__(
        self, model: Model, mode: Mode, runtime: Runtime, allows: Callable[[Recipe], bool]
    ) -> None:
        self._model = model
        self._mode: Mode = mode
        self._topology = runtime.topology
        self._group = runtime.topology.group
        self._begun = False
        self._widen = mode == "predict" and is_mixed(runtime.plan.policy)
        self.executor = runtime.topology.executor(model, mode)
        self._tuner = None
        if isinstance(self.executor, TunableExecutor):
            self._tuner = Tuner(self.executor, runtime, allows, f"{model.name}.{mode}_step")
        self._progress: weakref.WeakKeyDictionary[Feed, _Progress] = weakref.WeakKeyDictionary()

    def begin(self, peek: Callable[[], Tree], check_state: bool = False) -> None:
        self._group.barrier(f"a call of the {self._mode} step")
        self.executor.begin(peek)
        if check_state or not self._begun:
            agree_on_state(self._model, self._topology)
        self._begun = True

    def run_batch(self, batch: Tree) -> Tree:
        batch = one_batch(batch, self._group)
        self.begin(lambda: batch)
        try:
            result = self.executor.run_batch(batch, self.executor.stock_recipe())
        finally:
            self.executor.sync()
        return self._fetch(result)

    def run_pass(self, feed: Feed, callbacks: Any) -> Tree:
        """Returns the last step's logs, or all predictions."""
        progress = self._progress.setdefault(feed, _Progress())
        outputs: list[Tree] = []
        try:
            for last_step, results in self._rounds(feed, callbacks, progress):
                if self._mode == "predict":
                    parts = [self._fetch(result, count) for result, count in results]
                    outputs += parts
                    logs = {"outputs": self._join(parts)} if results.watched else None
                else:
                    logs = progress.logs = self._fetch(results[-1][0])
                getattr(callbacks, f"on_{self._mode}_batch_end")(last_step, logs)
        finally:
            self.executor.sync()
            feed.epochs.abandon()
        if progress.choice is None:
            raise no_data()
        return feed.in_row_order(self._join(outputs)) if self._mode == "predict" else progress.logs

    def _rounds(
        self, feed: Feed, callbacks: Any, progress: _Progress
    ) -> Iterator[tuple[int, "_Results"]]:
        """Yields each round's results: at once if watched, else when the next round is queued."""
        watched = any(self._group.gather(watches_batches(callbacks, self._mode), "an epoch"))
        stopped = self.agree_to_stop()
        group_size = feed.epochs.steps_per_execution
        groups = feed.epochs.groups()
        waiting = None
        for group in groups:
            started = time.perf_counter()
            if watched:
                getattr(callbacks, f"on_{self._mode}_batch_begin")(group[0])
            more = 0 if watched or stopped else progress.pace - 1
            if steps := feed.epochs.num_batches:
                # Asking past the last group would end a PyDataset's epoch ahead of its steps.
                more = min(more, (steps - group[0] - 1) // group_size)
            round_ = _Round(itertools.chain([group], itertools.islice(groups, more)))
            results = self._dispatch(feed, iter(round_), progress, watched)
            if results:
                if waiting:
                    yield waiting
                waiting = round_.last_step, results
            if waiting and (watched or (steps and round_.last_step + 1 >= steps)):
                yield waiting
                waiting = None
            elif round_.executions == progress.pace:
                progress.adjust_pace(time.perf_counter() - started)
            if round_.ran_out:
                feed.epochs.ran_out()
                break
            if self.agree_to_stop(progress):
                break
        if waiting:
            yield waiting

    def _dispatch(
        self, feed: Feed, items: Iterator[Any], progress: _Progress, watched: bool
    ) -> "_Results":
        results = _Results(watched)
        if progress.choice is None:
            first = list(itertools.islice(items, 1))
            if not first:
                return results
            progress.choice = Choice(self.executor.stock_recipe(), capacity=1)
            if self._tuner and isinstance(feed, BlockFeed):
                progress.choice = self._tuner.choose(feed, feed.batch(first[0]), watched)
            items = itertools.chain(first, items)
        executor, recipe = self.executor, progress.choice.recipe
        if not recipe.fused:
            results += ((executor.run_batch(feed.batch(item), recipe), None) for item in items)
            return results
        assert isinstance(feed, BlockFeed) and isinstance(executor, TunableExecutor)
        for work in feed.pack(items, progress.choice.capacity):
            if isinstance(work, Block):
                results.append((executor.run_block(work, recipe), work.count))
            else:
                results.append((executor.run_batch(work, executor.stock_recipe()), None))
        return results

    def agree_to_stop(self, progress: _Progress | None = None) -> bool:
        """One rank's wish stops all at the same step. The next round's length is the chief's."""
        flag = _STOP_FLAGS[self._mode]
        own = bool(getattr(self._model, flag)), progress.pace if progress else 0
        wishes, paces = zip(*self._group.gather(own, f"a {self._mode} step"), strict=True)
        if progress:
            progress.pace = paces[0]
        if any(wishes):
            setattr(self._model, flag, True)
        return any(wishes)

    def _fetch(self, result: Any, count: int | None = None) -> Tree:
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


def _unstack(stack: np.ndarray[Any, Any], count: int) -> np.ndarray[Any, Any]:
    # A view of a mostly empty block would keep all of it alive.
    used = stack if count == len(stack) else stack[:count].copy()
    return used.reshape(count * used.shape[1], *used.shape[2:]) if used.ndim > 1 else used


def _as_float32(array: Any) -> Any:
    half = isinstance(array, np.ndarray) and array.dtype.name in ("float16", "bfloat16")
    return array.astype(np.float32) if half else array
