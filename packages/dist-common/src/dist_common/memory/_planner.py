"""Chooses how a step is computed for each shape of batch, before it first runs."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import final

from ..arrays import arrays_in, row_count, signature
from ..contract import (
    Executor,
    FrugalExecutor,
    LocalBatch,
    Mode,
    Model,
    Need,
    Recipe,
    Tree,
    Way,
    is_out_of_memory,
)
from ..data import evict_arrays
from ..detection import host_memory
from ..execution import ExecutionContext
from ..log import logger
from ..model import optimizers_of, state_bytes, variables_of
from . import _words
from ._limit import DoesNotFitError, Limit, limit_of, return_freed_memory
from ._search import Search

# A step that leaves less than this share free gets no blocks and no resident arrays.
_ROOMY = 0.5
# An estimate this far over the free memory does not rule a step out.
_DOUBT = 1.5
# Adam keeps two values per weight.
_STATE_PER_WEIGHT = 3
Shapes = list[tuple[int, ...]]


@dataclass(frozen=True)
class Room:
    way: Way
    #: The bytes that the step needs at most, and those that there are. Zero if it is not known.
    need: int = 0
    limit: int = 0
    #: What the input may take of a `memory_limit`.
    spare: float = math.inf

    @property
    def is_tight(self) -> bool:
        return self.way.rows + self.way.recomputes > 0 or self.need > _ROOMY * self.limit


@final
class Planner:
    """Every rank makes every call, and all get the same answer."""

    def __init__(
        self,
        model: Model,
        mode: Mode,
        executor: Executor,
        context: ExecutionContext,
        is_quiet: bool = False,
    ) -> None:
        self._says = context.is_chief and not is_quiet
        self._model, self._mode, self._context = model, mode, context
        self._executor = executor if isinstance(executor, FrugalExecutor) else None
        self._topology, self._group = context.topology, context.topology.group
        self._rooms: dict[Hashable, Room] = {}
        self._largest: list[tuple[Shapes, Room]] = []
        self._pinned: Way | None = None

    def pin(self, way: Way) -> None:
        """An interrupted run's way comes first, as long as it fits."""
        if way != Way():
            self._pinned, self._rooms, self._largest = way, {}, []

    def outgrows_devices(self) -> bool:
        """Whether an optimizer that is yet to be built could not be whole on each."""
        optimizers = optimizers_of(self._model)
        if self._topology.num_replicas == 1:
            return False
        is_built = all(optimizer.built for optimizer in optimizers)
        weights = 0 if is_built else state_bytes(self._model.trainable_weights)
        return self._group.reduce(_STATE_PER_WEIGHT * weights > self._limit().free, all, "planning")

    def room_for(self, batch: Tree | LocalBatch) -> Room:
        if (room := self._rooms.get(key := signature(batch))) is None:
            shapes = self._shapes(batch)
            room = next((r for larger, r in self._largest if _is_within(shapes, larger)), None)
            if room is None or not self._takes(batch, room):
                evict_arrays()
                self._largest.append((shapes, room := self._plan(batch, _ROOMY)))
            self._rooms[key] = room
        return room

    def _takes(self, batch: Tree | LocalBatch, larger: Room) -> bool:
        """Whether a larger batch's way serves this one, whose trace may differ."""
        if not self._executor or not larger.way.rows + larger.way.recomputes:
            return True
        need = self._need(batch, dataclasses.replace(self._executor.stock_recipe(), way=larger.way))
        return bool(need and need.peak <= max(larger.need, larger.limit))

    def measure(self, batch: Tree) -> Room:
        """With the true need, also where a bound shows that it fits."""
        return self._plan(batch, roomy=0)

    def known_room(self, batch: Tree | LocalBatch) -> Room | None:
        return self._rooms.get(signature(batch))

    def allows(self, batch: Tree | LocalBatch, recipe: Recipe) -> bool:
        """Whether a recipe fits, beside the copy of the state that its trial takes."""
        need = self._need(batch, recipe)
        return bool(need and need.peak + self._held() <= self.room_for(batch).limit)

    def _shapes(self, batch: Tree | LocalBatch) -> Shapes:
        ranks = self._group.size if isinstance(batch, LocalBatch) else 1
        shapes = (tuple(n or 0 for n in array.shape) for array in arrays_in(batch))
        return [(shape[0] * ranks, *shape[1:]) if shape else () for shape in shapes]

    def _held(self) -> int:
        variables = variables_of(self._model, None if self._mode == "train" else ())
        return round(sum(state_bytes([v]) * self._topology.share_of(v) for v in variables))

    def _limit(self) -> Limit:
        return limit_of(self._context, self._held())

    def _need(self, batch: Tree | LocalBatch, recipe: Recipe) -> Need | None:
        assert self._executor
        # Ranks with unlike devices may find otherwise.
        found = self._group.gather(self._executor.need(batch, recipe), "planning")
        return None if None in found else max(filter(None, found))

    def _plan(self, batch: Tree | LocalBatch, roomy: float) -> Room:
        if not (executor := self._executor) or (bound := executor.most_bytes(batch)) is None:
            return Room(Way())
        limit = self._limit()
        bound = self._group.reduce(bound, max, "planning")
        if bound <= roomy * limit.free and not self._pinned:
            return _room(Way(), bound, limit)
        rows = self._shapes(batch)[0][0] if row_count(batch) else 0

        def need_of(way: Way) -> Need | None:
            return self._need(batch, dataclasses.replace(executor.stock_recipe(), way=way))

        fits = functools.partial(self._fits, batch, limit)
        search = Search(need_of, fits, limit.free, -(-rows // self._topology.num_replicas))
        way = search.best(executor.spreads(), self._mode == "train", self._pinned)
        if not search.needs:
            return Room(Way())
        if way is None:
            way = min(search.needs, key=search.needs.__getitem__)
            if self._can_try(batch) or search.needs[way].peak > limit.most * self._doubt(limit):
                raise DoesNotFitError(
                    _words.refusal(self._model, self._mode, self._context, limit, search.needs)
                )
        executor.spread(way.spread)
        # A compiled step takes its memory in one allocation.
        if way != Way() and self._context.device_type == "cpu" and not executor.knows_need:
            return_freed_memory()
        if way != next(iter(search.needs)) and self._says:
            choice = _words.choice(rows, limit, search.needs, way, search.work(way))
            logger.info("%s.%s_step %s", self._model.name, self._mode, choice)
        return _room(way, search.needs[way].peak, limit)

    def _doubt(self, limit: Limit) -> float:
        assert self._executor
        return 1 if limit.is_given or self._executor.knows_need else _DOUBT

    def _can_try(self, batch: Tree | LocalBatch) -> bool:
        """A host would kill the process, and a failure would break the ranks' collectives."""
        assert self._executor
        raises = self._topology.device_stats()[0].peak_bytes is not None
        if not raises or self._group.size > 1 or self._executor.has_side_effects(batch):
            return False
        # The state waits on the host meanwhile.
        return state_bytes(variables_of(self._model)) < _ROOMY * host_memory().free

    def _fits(self, batch: Tree | LocalBatch, limit: Limit, way: Way, need: Need) -> bool:
        executor = self._executor
        assert executor
        if (executor.knows_need and need.peak <= _ROOMY * limit.free) or not self._can_try(batch):
            return need.peak <= limit.free
        if need.peak > limit.free * self._doubt(limit):
            return False
        executor.spread(way.spread)
        try:
            with executor.rehearsal(batch):
                recipe = dataclasses.replace(executor.stock_recipe(), way=way)
                executor.fetch(executor.run_batch(batch, recipe))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True


def _room(way: Way, need: int, limit: Limit) -> Room:
    return Room(way, need, limit.free, (limit.free - need) / 2 if limit.is_given else math.inf)


def _is_within(shapes: Shapes, larger: Shapes) -> bool:
    if list(map(len, shapes)) != list(map(len, larger)):
        return False
    pairs = zip(itertools.chain(*shapes), itertools.chain(*larger), strict=True)
    return all(own <= other for own, other in pairs)
