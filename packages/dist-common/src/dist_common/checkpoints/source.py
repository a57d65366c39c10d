"""A fit's input: its first batches, and what it needs to give the same batches again.

A resume does not read the earlier epochs of a stream that starts over in each. Instead, the
stream's random generators are set to what they were at each start and end of an epoch.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any, final

import keras
import numpy as np

from .. import keras_api
from ..arrays import map_arrays
from ..contract import LocalBatch, Model, Tree, own_rows
from ..data import WHOLE_BATCHES, Feed, wait_until_closed
from ..inspection import bytecode, random_states
from ..inspection.reach import Reach
from ..keras_api import shuffle
from ..per_process import is_per_process, unwrapped
from . import _digests
from ._seeking import Seeker
from ._variables import held_by

_DRAWING = re.compile(r"(\w+\.)?(random|Random)\w*|rand(n|int|perm)?|shuffled?|permutation|sample")


@final
class Source:
    """Make it before Keras opens the input, which reads from a generator."""

    def __init__(self, data: tuple[Any, ...], model: Model) -> None:
        x = unwrapped(data)[0]
        self.is_per_process = is_per_process(data)
        self.is_arrays = keras_api.takes_arrays(x)
        self.keeps_position = isinstance(x, Iterator)
        self._arrays = keras.tree.flatten(unwrapped(data)) if self.is_arrays else []
        self.reach = Reach({} if self.is_arrays else {"the input": x}, known=[model])
        self.draws, self.is_unseeded = _draws(self.reach)
        #: The digests of the first batches, as far as they have been read.
        self.first: list[str] = []
        #: The number of the latest pass that was read from, and the digest of its first batch.
        self.latest: tuple[int, str] | None = None
        #: Per start and end of an epoch, what has changed in the input's state.
        self._journal: list[dict[str, Any]] = []
        self._boundaries = self._passes = 0
        self._seeker: Seeker | None = None
        self._state = self._current_state() if not self.draws else {}

    def watch(self, feed: Feed) -> None:
        self._feed = feed
        if self.is_arrays:
            return
        if shuffle.shuffles_with_random(feed.epochs.data_adapter):
            self.draws, self._state = True, {}
            self.is_unseeded |= not random_states.is_script_seeded()
        self._peeked = keras_api.peeked_batches(feed.epochs.data_adapter)
        if self._peeked is not None and not self.first:
            self.first += map(_digests.of_batch, self._peeked)
        feed.epochs.watch = self._watched
        if not self.is_per_process:
            self._seeker = Seeker(feed.epochs.data_adapter, self._digests_of_state)
        feed.epochs.at_boundaries(self._on_boundary)

    def arrays(self) -> list[Any]:
        return [*self._arrays, *self.reach.data.values()]

    def sample_from(self, feed: Feed) -> None:
        """Takes the first batches from a feed that is opened for nothing else."""
        feed.epochs.reset()
        with contextlib.closing(feed):
            self.first = feed.epochs.read_ahead(WHOLE_BATCHES, _digest)

    def _watched(self, batches: Iterator[Tree]) -> Iterator[Tree]:
        self._passes += 1
        return itertools.chain(self._head(batches, self._passes), batches)

    def _head(self, batches: Iterator[Tree], number: int) -> Iterator[Tree]:
        is_first = self.latest is None and self._peeked is None
        for index, batch in enumerate(itertools.islice(batches, WHOLE_BATCHES if is_first else 1)):
            digest = _digest(batch)
            self.latest = self.latest if index else (number, digest)
            self.first += [digest] * (is_first and len(self.first) == index)
            yield batch

    def look_ahead(self) -> Tree | LocalBatch:
        """Reads the first batches now, and keeps them for the first epoch. Returns the first."""
        if self.is_arrays:
            with shuffle.left_alone(self._feed.epochs.data_adapter):
                return self._feed.peek()
        held = self._feed.epochs.read_ahead(WHOLE_BATCHES, _copy)
        return held[0] if held else self._feed.peek()

    def _current_state(self) -> dict[str, Any]:
        reach = self.reach
        found = {
            name: value
            for name, slot in reach.slots.items()
            # Not globals, which may tell one run from the next.
            if slot.name in reach.changing or isinstance(slot.owner, keras.utils.PyDataset)
            if isinstance(value := slot.get(), bool | int | float | np.number)
        }
        generators = reach.generators | (random_states.GLOBAL if self.draws else {})
        found |= {name: random_states.state_of(generator) for name, generator in generators.items()}
        return found | {name: np.array(v.numpy()) for name, v in self._seeds().items()}

    def _digests_of_state(self) -> object:
        return {name: random_states.digest_of(v) for name, v in self._current_state().items()}

    def _seeds(self) -> dict[str, Any]:
        """Small variables: seed states, and counters that callbacks step."""
        found = held_by(self.reach)
        if self.draws and (generator := keras_api.global_seed_generator()):
            found["Keras's global seed"] = generator.state
        return {name: v for name, v in found.items() if np.prod(tuple(v.shape)) <= 4}

    def _on_boundary(self) -> None:
        self._boundaries += 1
        if self._seeker:
            self._seeker.look(is_epochs_end=True)
        if self._boundaries <= len(self._journal):
            self._state |= self._journal[self._boundaries - 1]
            # Such a stream is read again in full, and its readers were ahead of each boundary.
            adapter = self._feed.epochs.data_adapter
            if not (self._feed.epochs.steps_per_epoch and keras_api.reads_ahead(adapter)):
                wait_until_closed()
                self._apply()
            return
        digest, state = random_states.digest_of, self._current_state()
        self._journal.append(
            {
                name: value
                for name, value in state.items()
                if name not in self._state or digest(value) != digest(self._state[name])
            }
        )
        self._state = state

    def _apply(self) -> None:
        generators, seeds = self.reach.generators | random_states.GLOBAL, self._seeds()
        for name, value in self._state.items():
            if name in generators:
                random_states.set_state(generators[name], value)
            elif name in seeds:
                seeds[name].assign(value)
            elif name in self.reach.slots:
                self.reach.slots[name].set(value)

    def snapshot(self) -> dict[str, Any]:
        if self._seeker:
            self._seeker.look(is_epochs_end=False)
        return {"journal": list(self._journal), "latest": self.latest, "can_seek": self.can_seek}

    def follow(self, snapshot: dict[str, Any]) -> None:
        """From here on, the input goes through the states that it had in the earlier run."""
        self._journal[self._boundaries :] = snapshot["journal"][self._boundaries :]
        if self._seeker:
            self._seeker.is_traceless &= snapshot.get("can_seek", False)

    @property
    def can_seek(self) -> bool:
        return bool(self._seeker and self._seeker.is_traceless)

    def has_repeated(self, snapshot: dict[str, Any]) -> bool:
        then, now = snapshot["latest"], self.latest
        return not (then and now) or then[0] != now[0] or then[1] == now[1]


def _digest(batch: Tree | LocalBatch) -> str:
    return _digests.of_batch(own_rows(batch))


def _copy(batch: Tree | LocalBatch) -> Tree | LocalBatch:
    """A generator may reuse its buffers."""
    return map_arrays(lambda array: array.copy() if type(array) is np.ndarray else array, batch)


def tf_data_seeds(reach: Reach) -> list[int]:
    stages = filter(keras_api.is_tf_data, reach.foreign.values())
    return [seed for stage in stages for seed in keras_api.tf_data_seeds(stage)]


def _draws(reach: Reach) -> tuple[bool, bool]:
    """Whether a stream may draw random numbers, and whether without a seed."""
    seeds = tf_data_seeds(reach)
    has_seed_generator = any(
        isinstance(part, keras.random.SeedGenerator)
        or (isinstance(part, keras.Layer) and keras_api.seed_generators_of(part))
        for part in reach.parts.values()
    )
    libraries = {
        bytecode.package_of(getattr(value, "__module__", None))
        for value in reach.foreign.values()
        if callable(value) or hasattr(value, "sampler")
    }
    is_opaque = "torch" in libraries or not all(map(bytecode.is_framework, filter(None, libraries)))
    is_named = any(map(_DRAWING.fullmatch, [*reach.names, *reach.setup, *reach.words]))
    if not (seeds or has_seed_generator or reach.generators or is_opaque or is_named):
        return False, False
    return True, (
        0 in seeds
        or any(code.makes_unseeded_generator for code in reach.code)
        or any(map(random_states.is_unseeded, reach.generators.values()))
        or not random_states.is_script_seeded()
    )
