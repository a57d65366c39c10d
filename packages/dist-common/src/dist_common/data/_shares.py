"""The ranks make a PyDataset's batches in turns, where that gives the chief's very batches."""

import contextlib
import copy
import random
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, final

import numpy as np

from .. import keras_api
from ..arrays import arrays_in, digest
from ..contract import LocalBatch, Topology, Tree
from ..inspection import random_states
from ..inspection.reach import Reach
from ..log import logger
from ..ranks import transport
from ._dataset_state import fingerprint, is_sendable, orders_in
from ._differences import takes_chiefs_unseen
from ._feed import WHOLE_BATCHES
from ._own_rows import for_each_rank
from ._reading import by_itself
from ._seeking import is_seeking

# A quicker batch costs less to make than to exchange.
_MIN_SECONDS = 0.002


class _Made(NamedTuple):
    batch: Tree
    #: The names of the generators that it has drawn from.
    draws: list[str]
    #: Of all generators, as they were before.
    states: dict[str, Any]


@final
class Shares:
    """Opens a pass. `by_chief` opens one that the chief reads for all, which is always right.

    Until the dataset has proved to have no memory, the chief's own is not asked for a batch.
    """

    def __init__(
        self,
        adapter: Any,
        topology: Topology,
        by_chief: Callable[[], Iterable[Tree]],
        is_saved: bool,
    ) -> None:
        self._adapter, self._dataset = adapter, keras_api.indexed_dataset(adapter)
        self._topology, self._group = topology, topology.group
        self._by_chief, self._is_saved = by_chief, is_saved
        self._is_proved = self._has_given_up = False
        self._generators: dict[str, Any] = {}
        #: The generators from which each rank may draw for itself.
        self._free: set[str] = set()
        #: The chief's values of the attributes in which this rank's dataset differs.
        self._chiefs: dict[str, Any] = {}

    def __call__(self) -> Iterable[Tree]:
        return self._by_chief() if self._has_given_up else self._read()

    def _read(self) -> Iterator[Tree]:
        """Keras opens passes that it never reads, so nothing happens before the first batch."""
        if not self._has_given_up and (obstacle := self._align() or self._prove()):
            self._give_up(obstacle)
        yield from self._by_chief() if self._has_given_up else self._in_turns()

    def _give_up(self, reason: str) -> None:
        self._has_given_up = True
        logger.debug("The chief reads %s alone: %s.", type(self._dataset).__name__, reason)

    def _as_chiefs(self) -> Any:
        """The script's own object stays as it is."""
        if not self._chiefs:
            return self._dataset
        dataset = copy.copy(self._dataset)
        vars(dataset).update(self._chiefs)
        return dataset

    def _align(self) -> str | None:
        """An unseeded dataset has shuffled itself otherwise on each rank."""
        group, self._chiefs = self._group, {}
        chiefs, *others = group.gather(orders_in(self._dataset), "the dataset's order")
        if differing := [n for n in chiefs if any(chiefs[n] != other.get(n) for other in others)]:
            if not takes_chiefs_unseen(group):
                return "the ranks' copies differ, and the script reads its rank"
            own = {name: vars(self._dataset).get(name) for name in differing}
            sent = transport.broadcast(
                group, own if is_sendable(own) else {}, "the dataset's order"
            )
            self._chiefs = sent if group.rank else {}
        reach = self._reach()
        self._generators = reach.generators | random_states.GLOBAL
        own_state = fingerprint(reach), list(self._generators)
        if not group.reduce(own_state, _are_known_and_equal, "the dataset's state"):
            return "the ranks' copies differ, or cannot be compared"
        return None

    def _reach(self) -> Reach:
        return Reach({"dataset": self._as_chiefs()})

    def _prove(self) -> str | None:
        if self._is_proved:
            return None
        group, call = self._group, "the trial of the dataset"
        states = transport.broadcast(group, self._states(), call)
        obstacle, made = self._try_out(states) if group.rank else (None, None)
        if obstacle := group.reduce(obstacle, _first, call):
            return obstacle
        if made is None:
            with self._drawing_from(states):
                made = self._make(0)
        drawn = (self._generators[name] for name in made.draws)
        is_free = all(not self._is_saved and random_states.is_unseeded(each) for each in drawn)
        if not group.reduce(is_free, all, call):
            return "one reader's random numbers have to be repeated"
        if not group.reduce((digest(made.batch), made.draws), _are_known_and_equal, call):
            return "its first batch differs between the ranks"
        self._is_proved, self._free = True, set(made.draws)
        if group.rank and "random" in self._free:
            random.seed()  # It has had the chief's state since it joined.
        return None

    def _try_out(self, states: dict[str, Any]) -> tuple[str | None, _Made]:
        """The last batch is tried too, since some datasets reshuffle themselves there."""
        before, seconds, digests = fingerprint(self._reach()), [], []
        for index in (0, self._adapter.num_batches - 1, 0):
            with self._drawing_from(states):
                started = time.perf_counter()
                made = self._make(index)
                seconds.append(time.perf_counter() - started)
            if not all(map(_is_numbers, arrays_in(made.batch))):
                return "its batches are not NumPy's numbers", made
            digests.append(digest(made.batch))
        if digests[0] != digests[-1] or fingerprint(self._reach()) != before:
            return "a batch depends on those before it", made
        return "its batches are quick to make" if seconds[-1] < _MIN_SECONDS else None, made

    def _states(self) -> dict[str, Any]:
        return {name: random_states.state_of(each) for name, each in self._generators.items()}

    def _set_states(self, states: dict[str, Any]) -> None:
        for name, state in states.items():
            random_states.set_state(self._generators[name], state)

    @contextlib.contextmanager
    def _drawing_from(self, states: dict[str, Any]) -> Iterator[None]:
        own = self._states()
        self._set_states(states)
        try:
            yield
        finally:
            self._set_states(own)

    def _make(self, index: int) -> _Made:
        digest_of, before = random_states.digest_of, self._states()
        with by_itself():
            batch = keras_api.standardized(self._adapter, self._as_chiefs()[index])
        after = self._states()
        drawn = [name for name in after if digest_of(after[name]) != digest_of(before[name])]
        return _Made(batch, drawn, before)

    def _in_turns(self) -> Iterator[Tree | LocalBatch]:
        group, order, done = self._group, list(keras_api.batch_order(self._adapter)), 0
        batches: list[Any] = []
        while done < len(order):
            if done >= WHOLE_BATCHES and is_seeking.get():
                batches = batches[-1:]
            else:
                turn = order[done : done + (1 if self._has_given_up else group.size)]
                batches = self._take_turn(turn, is_whole=done + group.rank < WHOLE_BATCHES)
            yield from batches
            done += len(batches)

    def _take_turn(self, indices: list[int], is_whole: bool) -> list[Tree | LocalBatch]:
        group, batch, is_stray = self._group, None, False
        if group.rank < len(indices):
            batch, draws, states = self._make(indices[group.rank])
            if (is_stray := not self._free.issuperset(draws)) and group.rank:
                self._set_states(states)
        parts = [batch] * group.size if is_whole else for_each_rank(batch, self._topology)
        found = transport.exchange(group, [(part, is_stray) for part in parts], "the next batches")
        if any(is_stray for _, is_stray in found) and not self._has_given_up:
            # The chief's generators are where one reader's would be, so it goes on from here.
            self._give_up("some of its batches draw random numbers")
            indices = indices[:1]
        return [batch for batch, _ in found[: len(indices)]]


def _is_numbers(array: Any) -> bool:
    return type(array) is np.ndarray and array.dtype.kind in "biuf"


def _are_known_and_equal(found: list[tuple[Any, Any]]) -> bool:
    return found[0][0] is not None and all(other == found[0] for other in found)


def _first(obstacles: list[str | None]) -> str | None:
    return next(filter(None, obstacles), None)
