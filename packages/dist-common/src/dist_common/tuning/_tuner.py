"""Picks a recipe by timing the user's own step, in a rehearsal that leaves no trace.

A winner must also give stock Keras's results. Recipes may differ in rounding, and timings differ
between runs. A seeded script repeats all the same, because each verdict is stored and the next run
reads it instead of timing again.
"""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar, cast, final

import keras

from .. import verdicts
from ..arrays import is_dense, map_arrays, row_count, signature, size_in_bytes
from ..contract import (
    STEPS_DONE,
    Block,
    Executor,
    Mode,
    Model,
    Recipe,
    Tree,
    TunableExecutor,
    is_out_of_memory,
)
from ..data import Feed, spare_bytes
from ..detection import machine_key
from ..execution import ExecutionContext
from ..log import logger
from ..memory import Planner
from ..model import state_bytes, variables_of
from ..reporting import meter
from ..verdicts import Verdict
from ._equality import Reference
from ._load import Load

T = TypeVar("T")

_MIN_STEPS = 64
_MIN_STEPS_PER_PASS = 4
_MAX_BLOCK_STEPS = 256
_MAX_BLOCK_BYTES = {"cpu": 4 << 20, "gpu": 64 << 20, "tpu": 64 << 20}
# A rehearsal keeps a copy of the state. Steps on a larger one dwarf any dispatch cost.
_MAX_REHEARSAL_BYTES = 1 << 30
# So many blocks may be on a device at once: those that are queued, and the one being sent.
_BLOCKS_IN_FLIGHT = 10
_BUDGET_SHARE = 0.05
_XLA_COMPILES_SLOWER = 2
# The more work is ahead, the longer a burst: a short one is at the mercy of its start and end.
_BURST_SHARE = 0.002
_MIN_BURST_SECONDS, _MAX_BURST_SECONDS = 0.02, 0.1
_BURSTS = 3
# A candidate has to win by more than the noise, and is dropped at once when far behind.
_WINS_BELOW = 0.95
_CLEAR_WIN = 0.6
_LOSES_ABOVE = 1.5
_STOCK_WINS = Verdict(winner=0, complete=True)


@dataclass(frozen=True)
class Choice:
    recipe: Recipe
    #: Batches per block.
    capacity: int
    #: Where single steps leave stock's compiler, the shapes for which they do.
    shapes: Hashable = None


@final
class Tuner:
    def __init__(
        self,
        model: Model,
        mode: Mode,
        executor: TunableExecutor,
        context: ExecutionContext,
        allows: Callable[[Recipe], bool],
        planner: Planner,
    ) -> None:
        self._planner = planner
        self._model = model
        self._mode = mode
        self._executor = executor
        self._context = context
        self._allows = allows
        self._label = f"{model.name}.{mode}_step"
        self._steps_asked = 0
        self._asked_at = self._compiling = 0.0
        self._measured: set[Hashable] = set()
        self._recipes: dict[object, list[Recipe]] = {}
        #: Each recipe, with the amount of work at which it is to be reconsidered.
        self._chosen: dict[object, tuple[Recipe, float]] = {}

    def _allowed(self, batch: Tree) -> list[Recipe]:
        """Every way that the user's settings allow, stock Keras's first."""
        key = signature(batch)
        if key not in self._recipes:
            self._recipes[key] = self._executor.other_recipes(batch)
        return list(filter(self._allows, [self._executor.stock_recipe(), *self._recipes[key]]))

    def choose(
        self, feed: Feed, sample: Tree, watched: bool, stops_at_nan: bool, pinned: Recipe | None
    ) -> Choice:
        self._asked_at, self._compiling = time.perf_counter(), 0.0
        room = self._planner.room_for(sample)
        stock = dataclasses.replace(self._executor.stock_recipe(), way=room.way)
        allowed = [
            dataclasses.replace(recipe, way=room.way, stops_at_nan=stops_at_nan and recipe.fused)
            for recipe in self._allowed(sample)
        ]
        self._steps_asked += feed.expected_steps
        tunes = self._context.plan.tune and self._steps_asked >= _MIN_STEPS
        if room.is_tight:
            # On an accelerator, a trial may need more than its compiler says.
            may_try = tunes and spare_bytes(self._context.topology) is None
            others = [r for r in allowed if may_try and not r.fused and r != stock]
            allowed = [stock, *(r for r in others if self._planner.allows(sample, r))]
        has_room = not tunes or len(allowed) == 1 or self._has_room(sample, stock)
        capacity = 1
        if any(recipe.fused for recipe in allowed) and row_count(sample) and is_dense(sample):
            if feed.epochs.steps_per_execution > 1:
                capacity = min(feed.epochs.steps_per_execution, feed.steps_per_pass)
            elif tunes and not watched and feed.steps_per_pass >= _MIN_STEPS_PER_PASS:
                capacity = self._capacity(feed, sample, has_room, room.spare)
        candidates = [r for r in allowed if capacity > 1 or not r.fused] or [stock]
        recipe = pinned if pinned in candidates else candidates[0]
        if tunes and has_room and len(candidates) > 1 and recipe is not pinned:
            recipe = self._best(feed, sample, candidates, capacity)
        if not recipe.fused:
            feed.leave_device()
        switched = not recipe.fused and recipe.xla != stock.xla
        return Choice(recipe, capacity, signature(sample) if switched else None)

    def _has_room(self, sample: Tree, stock: Recipe) -> bool:
        """Whether stock's own step leaves half of each accelerator free. It is run to find out."""
        topology, executor = self._context.topology, self._executor
        if spare_bytes(topology) is None:
            return True
        if (shapes := signature(sample)) not in self._measured:
            if not self._can_rehearse(sample):
                return False
            with executor.rehearsal(sample):
                executor.fetch(executor.run_batch(sample, stock))
            self._measured.add(shapes)
        stats = topology.device_stats()
        return not self._on_any_rank(any(2 * (d.peak_bytes or 0) > d.limit_bytes for d in stats))

    def _capacity(self, feed: Feed, sample: Tree, has_room: bool, left: float) -> int:
        """A block holds its batches, unless they are on the device, and all their predictions."""
        size = 0 if has_room and feed.move_to_device(left) else size_in_bytes(sample)
        if self._mode == "predict":
            size += self._executor.result_bytes(sample)
        most, topology = _MAX_BLOCK_BYTES[self._context.device_type], self._context.topology
        spare = spare_bytes(topology)
        if (left := left if spare is None else min(left, spare)) < math.inf:
            # A power of two, so that the verdict's key does not follow each change in memory.
            share = topology.group.reduce(max(1, int(left) // _BLOCKS_IN_FLIGHT), min, "tuning")
            most = min(most, 1 << share.bit_length() - 1)
        return min(most // max(1, size), _MAX_BLOCK_STEPS)

    def _best(self, feed: Feed, sample: Tree, candidates: list[Recipe], capacity: int) -> Recipe:
        """More work buys a longer search, so an unfinished one is repeated as the work grows."""
        workload = (signature(sample), tuple(candidates), capacity, feed.resident)
        recipe, until = self._chosen.get(workload, (candidates[0], 0))
        if self._steps_asked < until:
            return recipe
        verdict = self._verdict(feed, sample, candidates, capacity)
        # Another compiler or a rewrite traces the model again, where stock Keras would not.
        traced = {(r.xla, r.rewrites) for r in (recipe, candidates[0])}
        kept = [r for r in candidates if (r.xla, r.rewrites) in traced]
        is_new = candidates[verdict.winner] not in kept
        if is_new and self._on_any_rank(self._executor.has_outdated_trace(sample)):
            candidates, verdict = kept, _STOCK_WINS
            if len(kept) > 1:
                verdict = self._verdict(feed, sample, kept, capacity)
        recipe = candidates[verdict.winner]
        if verdict.winner and self._context.is_chief:
            logger.info("%s: %s (measured %.1fx as fast).", self._label, recipe, verdict.speedup)
        self._chosen[workload] = recipe, math.inf if verdict.complete else 4 ** (self._scale + 1)
        return recipe

    @property
    def _scale(self) -> int:
        return (self._steps_asked.bit_length() - 1) // 2

    def _verdict(
        self, feed: Feed, sample: Tree, candidates: list[Recipe], capacity: int
    ) -> Verdict:
        context, group = self._context, self._context.topology.group
        program = self._executor.fingerprint(sample), candidates, capacity, feed.resident
        machine = machine_key(), context.framework.version, keras.__version__
        key = repr((program, self._scale, context.plan.placement, group.size, machine))
        known = self._chiefs_verdict(lambda: verdicts.recall(key, len(candidates)))
        if known and (known.lasts or Load(group).is_busy()):
            return known
        if not self._can_rehearse(sample):
            return _STOCK_WINS
        contenders, load = set(range(1, len(candidates))), Load(group)
        retrying = known if known and not known.busy else None
        if retrying:
            contenders &= {retrying.winner, *retrying.failed}
        try:
            found = self._search_among_equals(feed, sample, candidates, capacity, contenders)
        except Exception as error:
            if not is_out_of_memory(error) or group.size > 1:
                raise
            # Without the copy of the state and the resident arrays, the step may well fit.
            found = dataclasses.replace(_STOCK_WINS, failed=tuple(contenders))
        if retrying:  # Only a newcomer may change the winner, and what failed twice is out.
            found = found if found.winner in retrying.failed else retrying
            found = dataclasses.replace(found, failed=())
        found = dataclasses.replace(found, busy=load.is_busy())
        remembered = self._chiefs_verdict(lambda: verdicts.remember(key, len(candidates), found))
        return remembered or _STOCK_WINS

    def _chiefs_verdict(self, answer: Callable[[], Verdict | None]) -> Verdict | None:
        fields = self._chiefs(lambda: (verdict := answer()) and dataclasses.astuple(verdict))
        return Verdict(*fields) if fields else None

    def _on_any_rank(self, finding: bool) -> bool:
        return self._context.topology.group.reduce(finding, any, "tuning")

    def _search_among_equals(
        self,
        feed: Feed,
        sample: Tree,
        candidates: list[Recipe],
        capacity: int,
        contenders: set[int],
    ) -> Verdict:
        """Only a winner is compared with stock, so that a loser costs nothing more."""
        executor, batch = self._executor, feed.trial_batch(sample)
        block = functools.cache(lambda: feed.trial_block(sample, capacity))

        def one_step(recipe: Recipe) -> Tree:
            if not recipe.fused:
                return executor.fetch(executor.run_batch(batch, recipe))
            found = executor.fetch(
                executor.run_block(dataclasses.replace(block(), count=1), recipe)
            )
            if recipe.stops_at_nan and isinstance(found, dict):
                found.pop(STEPS_DONE, None)
            return map_arrays(lambda stack: stack[0], found) if self._mode == "predict" else found

        while (found := self._search(sample, block, candidates, capacity, contenders)).winner:
            stock, winner = (functools.partial(one_step, candidates[i]) for i in (0, found.winner))
            reference = Reference(self._model, variables_of(self._model), executor, batch, stock)
            if not self._on_any_rank(not reference.agrees_with(winner)):
                break
            logger.debug("%s: %s changes the numbers.", self._label, candidates[found.winner])
            contenders = contenders - {found.winner}
        return found

    def _can_rehearse(self, sample: Tree) -> bool:
        return (
            state_bytes(variables_of(self._model)) <= _MAX_REHEARSAL_BYTES
            and not self._executor.has_side_effects(sample)
            and self._chiefs(verdicts.can_remember)
        )

    def _chiefs(self, answer: Callable[[], T]) -> T:
        """All ranks rehearse in step, and go by the chief's clock and memory."""
        own = answer() if self._context.is_chief else None
        return cast(T, self._context.topology.group.broadcast(own, "tuning"))

    def _clock(self) -> float:
        return self._chiefs(time.perf_counter)

    def _search(
        self,
        sample: Tree,
        block: Callable[[], Block],
        candidates: list[Recipe],
        capacity: int,
        contenders: set[int],
    ) -> Verdict:
        def trial(recipe: Recipe) -> _Trial:
            def run(count: int) -> Any:
                if not recipe.fused:
                    return self._executor.run_batch(sample, recipe)
                return self._executor.run_block(dataclasses.replace(block(), count=count), recipe)

            return _Trial(self._executor, self._clock, run, capacity if recipe.fused else 1)

        with contextlib.ExitStack() as trials, self._executor.rehearsal(sample):
            leader = trial(candidates[0])
            leader.warm_up()
            compiling = self._compiling = self._compiling or self._chiefs(
                lambda: time.perf_counter() - self._asked_at
            )
            trials.enter_context(meter().doing("tuning"))
            stock = best = leader.seconds_per_step(1)
            winner, complete, spent, settled = 0, True, 0.0, False
            failed = []
            for index in sorted(contenders):
                recipe = candidates[index]
                share = max(_BUDGET_SHARE, recipe.gain)
                gain = max(share * best, min(best / 2, self._executor.dispatch_seconds))
                cost = compiling * (_XLA_COMPILES_SLOWER if recipe.xla > candidates[0].xla else 1)
                if spent + cost + 2 * _BURSTS * best > gain * self._steps_asked:
                    complete = False
                    continue
                started = self._clock()
                if not settled:
                    stock = best = leader.steady(best, self._steps_asked)
                    settled = True
                candidate = trial(recipe)
                seconds = self._time(candidate, recipe, best)
                failed += [index] * (seconds == math.inf)
                # A trial leaves out the feeding of each step, so a loop wins a tie.
                margin = 1 if recipe.fused > candidates[winner].fused else _WINS_BELOW
                if _CLEAR_WIN * best < seconds < margin * best:
                    # It may have been timed at a busy moment.
                    best = leader.steady(best, self._steps_asked)
                if seconds < margin * best:
                    leader, winner, best, spent = candidate, index, seconds, 0.0
                else:
                    spent += self._clock() - started
        return Verdict(winner, complete, stock / best, failed=tuple(failed))

    def _time(self, candidate: "_Trial", recipe: Recipe, best: float) -> float:
        try:
            compiling = candidate.warm_up()
            seconds = candidate.seconds_per_step(1)
            if seconds < compiling / 2:  # A verdict lasts, so one hiccup must not decide it.
                seconds = min(seconds, candidate.seconds_per_step(1))
            # One short step says too little: it pays for a dispatch and for cold caches.
            if seconds > _LOSES_ABOVE * best + _MIN_BURST_SECONDS:
                return seconds
            return candidate.steady(seconds, self._steps_asked)
        except Exception as error:  # Whatever the compiler rejects, stock's way still runs.
            logger.debug("%s: %s failed: %s", self._label, recipe, error)
            return math.inf


@final
@dataclass(frozen=True)
class _Trial:
    executor: Executor
    clock: Callable[[], float]
    #: Runs so many steps, up to `capacity`.
    run: Callable[[int], Any]
    capacity: int

    def warm_up(self) -> float:
        """Compiles, and says how long that took. A block does so without running a step."""
        started = self.clock()
        self.executor.fetch(self.run(0))
        return self.clock() - started

    def seconds_per_step(self, steps: int) -> float:
        started = self.clock()
        for done in range(0, steps, self.capacity):
            result = self.run(min(self.capacity, steps - done))
        self.executor.fetch(result)
        return (self.clock() - started) / steps

    def steady(self, estimate: float, steps_ahead: int) -> float:
        for _ in range(_BURSTS):
            burst = _BURST_SHARE * estimate * steps_ahead
            burst = min(max(_MIN_BURST_SECONDS, burst), _MAX_BURST_SECONDS)
            estimate = min(estimate, self.seconds_per_step(math.ceil(burst / estimate)))
        return estimate
