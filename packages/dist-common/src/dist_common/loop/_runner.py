"""Runs one model's step for one mode: under its lock, by the tuner's recipe, with Ctrl-C held."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from .. import keras_api
from ..arrays import map_arrays, signature
from ..contract import (
    STEPS_DONE,
    Block,
    Executor,
    FrugalExecutor,
    LocalBatch,
    Mode,
    Model,
    Recipe,
    Tree,
    TunableExecutor,
    Way,
    is_out_of_memory,
    own_rows,
)
from ..data import ArrayFeed, Feed, RankBatches, spare_bytes
from ..execution import ExecutionContext
from ..memory import Planner, advice
from ..model import is_mixed
from ..preemption import InterruptGuard
from ..reporting import meter
from ..tuning import Choice, Tuner
from ._callbacks import Watch, watch_of
from ._locks import LoneModelLock, ModelLock
from ._profile import Profile

_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}
#: Of one dispatch, with its step count if it was a block.
Result = tuple[Any, int | None]


@dataclass
class Progress:
    """What is known about a feed, from its first batch on."""

    choice: Choice | None = None
    #: Executions per round. It follows the clock, and never changes the numbers.
    pace: int = 1
    logs: Any = None


class _NeedsBatchError(Exception):
    """Releases the lock, to read input without it."""


def _ask_for_batch() -> Tree:
    raise _NeedsBatchError


@final
class Runner:
    def __init__(
        self,
        model: Model,
        mode: Mode,
        context: ExecutionContext,
        executor: Executor,
        lock: ModelLock | LoneModelLock,
        allows: Callable[[Recipe], bool],
    ) -> None:
        self.model = model
        self.mode: Mode = mode
        self.group = context.topology.group
        self._guard = InterruptGuard()
        self.profile = Profile(context, mode)
        self._is_on_accelerator = spare_bytes(context.topology) is not None
        self.has_begun = False
        self._is_program_checked = self.group.size == 1
        #: The latest that was chosen.
        self.recipe: Recipe | None = None
        self._pinned: Recipe | None = None
        self._latest: tuple[object, Progress] | None = None
        self._widen = mode == "predict" and is_mixed(context.plan.policy)
        self.executor = executor
        #: Held for whatever touches the executor or the variables.
        self.lock = lock
        self._planner = Planner(model, mode, executor, context)
        self._tuner = None
        if isinstance(self.executor, TunableExecutor):
            self._tuner = Tuner(model, mode, self.executor, context, allows, self._planner)
        self._progress: weakref.WeakKeyDictionary[Feed, Progress] = weakref.WeakKeyDictionary()

    def begin(self, peek: Callable[[], Tree]) -> None:
        making: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        is_first = not self.has_begun and self.mode != "predict"
        if (
            is_first
            and isinstance(self.executor, FrugalExecutor)
            and self._planner.outgrows_devices()
        ):
            making = self.executor.making_spread_slots()
        with making:
            if not self._begins_with(_ask_for_batch):
                batch = peek()
                self._begins_with(lambda: batch)
        self.has_begun = True

    def _begins_with(self, peek: Callable[[], Tree]) -> bool:
        try:
            with self.lock:
                self.executor.begin(peek)
        except _NeedsBatchError:
            return False
        return True

    def build(self, batch: Tree) -> None:
        """Begins, and makes every variable now."""
        self.begin(lambda: batch)
        with self.lock:
            self.executor.build(batch)

    def reset_metrics(self) -> None:
        with self.lock:
            self.model.reset_metrics()

    def final_logs(self, last_step_logs: keras_api.Logs) -> keras_api.Logs:
        with self.lock:
            return keras_api.final_logs(self.model, last_step_logs)

    def pin(self, recipe: Recipe | None) -> None:
        """The next choice is the one that an interrupted run made."""
        self.recipe = self._pinned = recipe
        self._planner.pin(recipe.way if recipe else Way())

    def ready(self, feed: Feed, first_batch: Tree, callbacks: Any) -> None:
        """Does what precedes the first step: makes the variables and chooses the recipe."""
        with meter().doing("compiling"), self.lock:
            self.executor.build(own_rows(first_batch))
        self.choose(feed, first_batch, self.watch(callbacks))

    def watch(self, callbacks: Any) -> Watch:
        own = watch_of(callbacks, self.mode)
        if own is Watch.NAN and self.model.steps_per_execution > 1:
            own = Watch.EVERY_STEP  # It sees only the last step of each execution.
        return Watch(self.group.reduce(int(own), max, "an epoch"))

    def _check_program(self, batch: Tree | LocalBatch) -> None:
        """A Python value in the user's own code shows nowhere but in the traced step."""
        if self._is_program_checked or not isinstance(self.executor, TunableExecutor):
            return
        with meter().doing("compiling"), self.lock:
            digests = self.group.gather(self.executor.fingerprint(batch), "the check of the step")
        if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise ValueError(
                f"{self.model.name}.{self.mode}_step computes something else on rank {others[0]} "
                "than on rank 0: a Python value that a layer, loss or step of yours uses differs. "
                "Seed what draws it, or send it with runtime.broadcast."
            )
        self._is_program_checked = True

    def stock_recipe_for(self, batch: Tree | LocalBatch) -> Recipe:
        """Stock Keras's, in a way that fits the devices."""
        recipe, way = self.executor.stock_recipe(), self._way_for(batch)
        return recipe if way == recipe.way else dataclasses.replace(recipe, way=way)

    def _way_for(self, batch: Tree | LocalBatch) -> Way:
        if room := self._planner.known_room(batch):
            return room.way
        with meter().doing("compiling"), self.lock:
            return self._planner.room_for(batch).way

    def begin_pass(self, feed: Feed) -> None:
        """Brings evicted arrays back, or goes on without them."""
        if not (self._is_on_accelerator and isinstance(feed, ArrayFeed) and feed.resident):
            return
        if not feed.move_to_device():
            feed.leave_device()
            self._pinned = self.recipe
            self.progress(feed).choice = None

    def progress(self, feed: Feed) -> Progress:
        return self._progress.setdefault(feed, Progress())

    def choose(self, feed: Feed, sample: Tree, watch: Watch) -> None:
        sample = sample.batches[0] if isinstance(sample, RankBatches) else feed.share(sample)
        self._check_program(sample)
        choice = Choice(self.stock_recipe_for(sample), capacity=1)
        if self._tuner:
            with meter().doing("compiling"), self.lock:  # The trials say that they are tuning.
                choice = self._tuner.choose(
                    feed, sample, watch is Watch.EVERY_STEP, watch is Watch.NAN, self._pinned
                )
        self.recipe, self._pinned = choice.recipe, None
        progress = self.progress(feed)
        progress.choice = choice
        # A call like the last one need not find its pace again.
        if isinstance(feed, ArrayFeed):
            work = choice, signature(sample)
            if self._latest and self._latest[0] == work:
                progress.pace = self._latest[1].pace
            self._latest = work, progress

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """However it ends, the model's variables are current afterwards."""
        with self._guard.watching():
            try:
                try:
                    yield
                finally:
                    self.sync()
            except Exception as error:
                if is_out_of_memory(error):
                    error.add_note(advice(self.model))
                raise

    def sync(self) -> None:
        with self._guard, self.lock:
            self.lock.sync()

    def run_batch(self, batch: Tree | RankBatches) -> Tree:
        sample = batch.batches[0] if isinstance(batch, RankBatches) else batch
        self._check_program(sample)
        with self.running():
            (result,) = self.dispatch(batch, Choice(self.executor.stock_recipe(), capacity=1))
            return self.fetch(*result)

    def dispatch(self, work: Block | RankBatches | Tree, choice: Choice) -> list[Result]:
        executor, recipe = self.executor, choice.recipe
        with self._guard, self.lock:
            if isinstance(work, Block) and isinstance(executor, TunableExecutor):
                return [(executor.run_block(work, recipe), work.count)]
            if isinstance(work, RankBatches):
                return [(own, None) for own in self._run_each(work, choice)]
            return [(executor.run_batch(work, self._recipe_for(work, choice)), None)]

    def _recipe_for(self, batch: Tree | LocalBatch, choice: Choice) -> Recipe:
        recipe, way = choice.recipe, self._way_for(batch)
        # XLA compiles anew for each shape, and was timed on only one.
        is_timed = choice.shapes is not None and signature(batch) == choice.shapes
        xla = recipe.xla if is_timed else self.executor.stock_recipe().xla
        # Only stock's step has been fitted for another way.
        return Recipe(False, xla, recipe.rewrites if way == recipe.way else (), way=way)

    def _run_each(self, step: RankBatches, choice: Choice) -> list[Any]:
        """Returns the result for this rank's own batch, if it has one."""
        for layer in keras_api.layers_of(self.model):
            if getattr(layer, "stateful", False):
                raise ValueError(
                    f"The ranks predict on different input, but layer {layer.name!r} is stateful, "
                    "and they share its state. Give every rank the same input, or predict on one."
                )
        results = [
            self.executor.run_batch(batch, self._recipe_for(batch, choice))
            for batch in step.batches
        ]
        return [] if step.own is None else [results[step.own]]

    def agree(
        self, stop: bool = False, pause: bool = False, pace: int = 0
    ) -> tuple[bool, bool, int]:
        """One rank's wish to stop or to pause holds for all. The pace is the chief's."""
        flag = _STOP_FLAGS[self.mode]
        own = stop or bool(getattr(self.model, flag)), pause, pace
        agreed = self.group.reduce(own, _agreement, f"a {self.mode} step")
        if agreed[0]:
            setattr(self.model, flag, True)
        return agreed

    def fetch(self, result: Any, count: int | None = None) -> Tree:
        with self.lock:
            fetched = self.executor.fetch(result)
        if self.mode == "train" and isinstance(fetched, dict):
            fetched.pop(STEPS_DONE, None)
        if count is not None:
            fetched = map_arrays(lambda stack: _unstack(stack, count), fetched)
        return map_arrays(_as_float32, fetched) if self._widen else fetched

    def steps_to_nan(self, result: Any, count: int | None) -> int | None:
        """How many of a dispatch's steps were made, if the last one's loss is not finite."""
        with self.lock:
            logs = self.executor.fetch(result)
        if not isinstance(logs, dict) or np.isfinite(logs.get("loss", 0)).all():
            return None
        return int(logs.get(STEPS_DONE, count or 1))

    def join(self, parts: list[Tree]) -> Tree:
        return map_arrays(lambda *pieces: self.executor.concatenate(pieces), *parts)


def _agreement(wishes: list[tuple[bool, bool, int]]) -> tuple[bool, bool, int]:
    stops, pauses, paces = zip(*wishes, strict=True)
    return any(stops), any(pauses), paces[0]


def _unstack(stack: np.ndarray[Any, Any], count: int) -> np.ndarray[Any, Any]:
    # A view of a mostly empty block would keep all of it alive.
    used = stack if count == len(stack) else stack[:count].copy()
    return used.reshape(count * used.shape[1], *used.shape[2:]) if used.ndim > 1 else used


def _as_float32(array: Any) -> Any:
    half = isinstance(array, np.ndarray) and array.dtype.name in ("float16", "bfloat16")
    return array.astype(np.float32) if half else array
