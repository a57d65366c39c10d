"""A fit's training and validation input together: told apart, and brought to a saved place."""

import contextlib
from collections.abc import Iterable
from typing import Any, Protocol, final

import keras

from .. import keras_api
from ..contract import LocalBatch, Model, Tree
from ..data import Feed, seeking
from ..keras_api import shuffle
from ..ranks import ProcessGroup
from .identity import Identity, of_input
from .source import Source

_TRAINING, _VALIDATION = "training data", "validation data"


class Validation(Protocol):
    source: Source | None
    frequency: int | list[int]

    def feed(self) -> Feed:
        """The one that validation reads, opened now if it has not been."""

    def open_another(self) -> Feed: ...


@final
class Inputs:
    def __init__(
        self,
        model: Model,
        group: ProcessGroup,
        feed: Feed,
        source: Source,
        validation: Validation | None,
    ) -> None:
        self._model, self._group = model, group
        self.feed, self._source, self._validation = feed, source, validation
        self._other = validation.source if validation else None
        source.watch(feed)
        self._sample: Tree | LocalBatch = None
        self._is_ahead = self._can_seek = False

    @property
    def draws(self) -> bool:
        return self._source.draws

    def holders(self) -> list[Any]:
        """The objects and arrays that a callback might change."""
        owners = (slot.owner for slot in self._source.reach.slots.values())
        return [owner for owner in owners if isinstance(owner, keras.utils.PyDataset)]

    def arrays(self) -> list[Any]:
        return [*self._source.arrays(), *(self._other.arrays() if self._other else ())]

    def describe(self, identity: Identity, shuffles: bool, read_in_full: set[str]) -> None:
        for name, source in self._sources().items():
            feed = self.feed if name == _TRAINING else None
            # Keras reads nothing of a stream until the first validation is due.
            if self._validation and name == _VALIDATION and source.is_arrays:
                feed = self._validation.feed()
            identity.facts["inputs"][name] = self._of_readers(
                of_input(feed, source, shuffles, read_in_full), source
            )

    def add_first_batches(self, identity: Identity) -> None:
        for name, source in self._sources().items():
            # What validation draws depends on all that training has drawn before.
            if name == _TRAINING or not source.draws:
                digests = self._of_readers(list(source.first), source)
                for found, first in zip(identity.facts["inputs"][name], digests, strict=True):
                    found["first"] = first

    def look_ahead(self) -> Tree | LocalBatch:
        """Only where the folder holds a run that may be this one."""
        self._sample, self._is_ahead = self._source.look_ahead(), not self._source.is_arrays
        validation, other = self._validation, self._other
        if validation and other and not other.is_arrays and not other.draws:
            if other.keeps_position:
                validation.feed()
            else:
                other.sample_from(validation.open_another())
        return self._sample

    def sample(self) -> Tree | LocalBatch:
        if self._sample is None:
            self._sample = self._source.look_ahead()
        return self._sample

    def _sources(self) -> dict[str, Source]:
        return {_TRAINING: self._source} | ({_VALIDATION: self._other} if self._other else {})

    def snapshot(self) -> dict[str, Any]:
        """Per input, what each rank that reads it has to say."""
        found = {name: self._of_readers(s.snapshot(), s) for name, s in self._sources().items()}
        state = dict(self.feed.epochs.data_adapter.shuffle_state)
        return found | {"shuffle": self._of_readers(state, self._source)}

    def _of_readers(self, own: Any, source: Source) -> list[Any]:
        return self._group.gather(own, "a checkpoint") if source.is_per_process else [own]

    def _own(self, saved: dict[str, Any], name: str) -> list[Any]:
        return list(saved.get(name, [])[self._group.rank :][:1])

    def follow(self, saved: dict[str, Any]) -> None:
        states = saved.get("shuffle", [{}])
        shuffle.follow(self.feed.epochs.data_adapter, states[self._group.rank % len(states)])
        for name, source in self._sources().items():
            for snapshot in self._own(saved, name):
                source.follow(snapshot)
        can_seek = _TRAINING in saved and self._source.can_seek
        self._can_seek = self._group.reduce(can_seek, all, "a checkpoint")

    def catching_up(self) -> contextlib.AbstractContextManager[None]:
        """For while the training input is brought to its saved place."""
        return seeking(self._can_seek)

    def has_repeated(self, saved: dict[str, Any]) -> bool:
        source = self._source
        return source.is_unseeded or all(map(source.has_repeated, self._own(saved, _TRAINING)))

    def replay(self, epochs: Iterable[int], is_for_training: bool) -> None:
        """Even a finished fit leaves a generator, or a shuffle, where the next one finds it."""
        source, validation, other = self._source, self._validation, self._other
        if not (is_for_training or source.keeps_position or source.draws):
            if self._is_ahead:
                self.feed.epochs.abandon()
            return
        is_moved = other and (other.keeps_position or other.draws)
        for epoch in epochs:
            self.replay_training()
            if (
                validation
                and is_moved
                and keras_api.should_validate(self._model, epoch, validation.frequency)
            ):
                self._replay_validation(validation.feed())

    def replay_training(self) -> None:
        # A pass that is left in its middle would go on reading ahead, and drawing.
        whole, self._is_ahead = self._is_ahead and self._source.draws, False
        with self.catching_up():
            first = self.feed.replay_epoch(whole)
        self._sample = first if self._sample is None else self._sample

    def _replay_validation(self, feed: Feed) -> None:
        feed.epochs.reset()
        with contextlib.closing(feed):
            feed.replay_epoch()
