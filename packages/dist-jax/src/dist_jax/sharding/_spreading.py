"""Shards a model's state where it does not fit: first the optimizer's, and then the weights."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, final

from dist_common.contract import Mode, Model
from dist_common.model import optimizers_of

from .. import keras_api
from ._distributions import OwnDistribution

_SLOTS, _WEIGHTS = 1, 2


@final
class Spreading:
    """Its levels are the values of `Way.spread`."""

    def __init__(self, model: Model, mode: Mode, distribution: Any | None) -> None:
        self._model, self._mode = model, mode
        #: None where the layout is the user's own, which stays as it is.
        self._own: Any = None
        if isinstance(distribution, OwnDistribution) and distribution.device_mesh.devices.size > 1:
            self._own = distribution

    def _variables(self, level: int) -> list[Any]:
        slots = [v for optimizer in optimizers_of(self._model) for v in optimizer.variables]
        return slots * (level >= _SLOTS) + list(self._model.weights) * (level >= _WEIGHTS)

    def levels(self) -> Sequence[int]:
        if not self._own:
            return (0,)
        levels = (0, _SLOTS, _WEIGHTS) if self._mode == "train" else (0, _WEIGHTS)
        return [
            n for n in levels if not n or not all(map(self._own.is_sharded, self._variables(n)))
        ]

    def shardings(self, state: Sequence[Sequence[Any]], level: int) -> tuple[list[Any], ...]:
        """Of a step's variables, as they would lie at that level."""
        chosen = set(map(id, self._variables(level))) if level else ()

        def sharding(variable: Any) -> Any:
            if id(variable) in chosen:
                return self._own.layout_of(variable, True).backend_layout
            if self._own and not self._own.is_sharded(variable) and self._own.is_pretending:
                return self._own.layout_of(variable, False).backend_layout
            return keras_api.sharding_of(variable)

        return tuple(list(map(sharding, part)) for part in state)

    def spread(self, level: int) -> None:
        keras_api.sync(self._model)
        for variable in self._variables(level):
            if not self._own.is_sharded(variable):
                self._own.spread[id(variable)] = variable
                self._own.moves += 1
                keras_api.lay_out(variable, self._own, anew=True)

    @property
    def version(self) -> int:
        """It changes whenever a variable has been moved."""
        return int(self._own.moves) if self._own else 0

    @contextlib.contextmanager
    def making_slots(self) -> Iterator[None]:
        weights = self._model.trainable_variables if self._own else []
        with keras_api.laid_out_like(weights, (self._own.layout_of(w, True) for w in weights)):
            yield
        self.spread(_SLOTS if self._own else 0)
