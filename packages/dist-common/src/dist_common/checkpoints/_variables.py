"""Every variable that a fit uses, wherever it is held, under a name that outlasts a rerun."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, final

import keras

from .. import keras_api
from ..contract import Model
from ..inspection.reach import Reach
from ..model import optimizers_of, with_inner


def weights_of(model: Any, prefix: str = "") -> dict[str, Any]:
    """With the states of its seed generators."""
    found: dict[str, Any] = {}
    for index, layer in enumerate(keras_api.layers_of(model)):
        seeds = [generator.state for generator in keras_api.seed_generators_of(layer)]
        for kind, variables in (("weight", keras_api.own_variables(layer)), ("seed", seeds)):
            found |= {f"{kind} {i} of {prefix}layer {index}": v for i, v in enumerate(variables)}
    return found


def shapes_of(model: Any) -> dict[str, str]:
    return {
        f"weight {i} of layer {index}": f"{tuple(weight.shape)}"
        for index, layer in enumerate(keras_api.layers_of(model))
        for i, weight in enumerate(keras_api.own_variables(layer))
    }


def own_optimizers(model: Model) -> dict[str, Any]:
    """Keras's comes first, wherever `compile` has put it among the attributes."""
    found = sorted(optimizers_of(model), key=lambda optimizer: optimizer is not model.optimizer)
    return {f"optimizer {index}": optimizer for index, optimizer in enumerate(found)}


def variables_in(name: str, part: Any) -> dict[str, Any]:
    if isinstance(part, keras.Layer):
        return weights_of(part, f"{name}'s ")
    if isinstance(part, keras.random.SeedGenerator):
        return {name: part.state}
    is_holder = isinstance(part, keras.Optimizer | keras.Metric)
    return {f"variable {i} of {name}": v for i, v in enumerate(part.variables if is_holder else ())}


def held_by(reach: Reach) -> dict[str, Any]:
    return _unique([reach.variables, *(variables_in(*item) for item in reach.parts.items())])


def _unique(groups: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    first: dict[int, tuple[str, Any]] = {}
    for group in groups:
        for name, variable in group.items():
            first.setdefault(id(variable), (name, variable))
    return dict(first.values())


@final
class Variables:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.look_again()

    def look_again(self) -> None:
        """Building and callbacks make new ones."""
        model = self._model
        roots = {"model": model, **keras_api.objectives_of(model), **own_optimizers(model)}
        for layer in keras_api.layers_of(model):
            for weight in keras_api.own_variables(layer):
                roots[f"root {len(roots)}"] = weight.regularizer, weight.constraint
        self.reach = Reach(roots)

    def _outside(self, kind: Any) -> Iterator[tuple[str, Any]]:
        model = self._model
        inside = [*keras_api.layers_of(model), *optimizers_of(model)]
        inside += [generator for layer in inside[:] for generator in _seed_generators(layer)]
        seen = set(map(id, inside))
        for name, part in self.reach.parts.items():
            if isinstance(part, kind) and id(part) not in seen:
                is_layer = isinstance(part, keras.Layer)
                seen |= set(map(id, keras_api.layers_of(part) if is_layer else [part]))
                yield name, part

    def outside_layers(self) -> dict[str, Any]:
        return dict(self._outside(keras.Layer))

    def outside(self) -> dict[str, Any]:
        """Keras's variables that belong neither to the model nor to an optimizer."""
        inside = {
            id(v) for part in (self._model, *self.optimizers().values()) for v in part.variables
        }
        found = _unique([*self._weights(), self.reach.variables]).items()
        return {n: v for n, v in found if id(v) not in inside and isinstance(v, keras.Variable)}

    def optimizers(self) -> dict[str, Any]:
        return own_optimizers(self._model) | {
            f"{name} {index}" if index else name: part
            for name, optimizer in self._outside(keras.Optimizer)
            for index, part in enumerate(with_inner(optimizer))
        }

    def _weights(self) -> list[Mapping[str, Any]]:
        outside = self._outside(keras.Layer | keras.random.SeedGenerator)
        return [weights_of(self._model), *(variables_in(*item) for item in outside)]

    def at_start(self, callbacks: Iterable[Reach]) -> dict[str, Any]:
        """Those whose values bear on the result. An unused optimizer may or may not be built."""
        used = {n: o for n, o in self.optimizers().items() if keras_api.has_stepped(o)}
        idle = [o.variables for n, o in self.optimizers().items() if n not in used]
        skipped = {id(v) for group in (*idle, self._model.metrics_variables) for v in group}
        groups = [*self._weights(), *(variables_in(*item) for item in used.items())]
        found = _unique([*groups, self.reach.variables, *map(held_by, callbacks)])
        return {name: variable for name, variable in found.items() if id(variable) not in skipped}

    def of_step(self) -> dict[str, Any]:
        metrics = {f"metric variable {i}": v for i, v in enumerate(self._model.metrics_variables)}
        optimizers = (variables_in(*item) for item in self.optimizers().items())
        return _unique([*self._weights(), *optimizers, metrics, held_by(self.reach)])

    def with_those_of(self, reaches: Iterable[Reach]) -> dict[str, Any]:
        return _unique([self.of_step(), *map(held_by, reaches)])


def _seed_generators(part: Any) -> list[Any]:
    return keras_api.seed_generators_of(part) if isinstance(part, keras.Layer) else []
