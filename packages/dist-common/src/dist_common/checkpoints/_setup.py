"""What callbacks have made of a model: its `compile`, its frozen layers and its Python values."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, final

import keras
import numpy as np

from .. import keras_api
from ..arrays import short_digest
from ..contract import Model
from ..inspection.reach import Reach, Slot
from ..model import describe
from ._variables import Variables, weights_of

Values = dict[str, Any]

_FLAGS = "built", "compiled", "stop_training", "stop_evaluating", "stop_predicting"
_SCALARS = bool, int, float, str


@final
class Setup:
    """A traced step keeps the values that it was traced with, so those are saved too."""

    def __init__(self, model: Model, variables: Variables) -> None:
        self._model, self._variables = model, variables
        self._at_start = self.values()
        self._first_arguments = keras_api.compile_arguments(model)
        self._first_optimizer = model.optimizer
        self._compiled: dict[str, Any] | None = None
        self.as_traced = self._at_start
        #: What a resume has given to `compile`.
        self._made: dict[str, Any] = {}
        self._outside_as_traced: dict[str, Any] = {}

    def _slots(self) -> dict[str, Slot]:
        """Parents come before their layers, since `trainable` is passed down."""
        layers, found = keras_api.layers_of(self._model), dict[str, Slot]()
        owners = {f"layer {index}": layer for index, layer in enumerate(layers)}
        for label, owner in (owners | self._variables.optimizers()).items():
            names = [n for n, v in vars(owner).items() if isinstance(v, _SCALARS) and n[0] != "_"]
            names = ["trainable"] * (label in owners) + names
            found |= {
                f"{n} of {label}": Slot(owner, n) for n in names if n not in (*_FLAGS, "name")
            }
        for name, weight in weights_of(self._model).items():
            found[f"trainable of {name}"] = Slot(weight, "trainable")
        own = self._variables.reach.slots.items()
        return found | {name: slot for name, slot in own if isinstance(slot.get(), _SCALARS)}

    def values(self) -> Values:
        return {name: slot.get() for name, slot in self._slots().items()}

    def put(self, changes: Values) -> None:
        """Gives every value what it had at the start, or its change."""
        wanted = self._at_start | changes
        for name, slot in self._slots().items():
            if name in wanted and slot.get() != wanted[name]:
                slot.set(wanted[name])

    def changes(self, values: Values) -> Values:
        return {
            n: v for n, v in values.items() if n not in self._at_start or self._at_start[n] != v
        }

    def note_trace(self) -> None:
        """Call it when a new step is about to be traced."""
        self._variables.look_again()
        self.as_traced = self.values()
        outside = self._variables.outside().items()
        self._outside_as_traced = {name: np.array(v.numpy()) for name, v in outside}
        arguments = keras_api.compile_arguments(self._model)
        is_new = {
            name: value is not self._first_arguments[name] for name, value in arguments.items()
        }
        if any(is_new.values()):
            self._compiled = {
                name: {"digest": _digest(value), "config": _serialized(value)}
                for name, value in arguments.items()
                if is_new[name]
            }

    def snapshot(self, is_between_epochs: bool) -> dict[str, Any]:
        if is_between_epochs and self._model.train_function is None:
            self.note_trace()  # It has been compiled again, for epochs that may yet come.
        return {
            "compile": self._compiled,
            "as_traced": self.changes(self.as_traced),
            "latest": self.changes(self.values()),
            "outside_as_traced": {
                name: self._outside_as_traced[name]
                for name, variable in self._variables.outside().items()
                if not np.array_equal(
                    self._outside_as_traced.get(name, now := variable.numpy()), now, equal_nan=True
                )
            },
        }

    def restore(self, saved: dict[str, Any], reaches: Iterable[Reach]) -> None:
        """As it was when the step was traced."""
        self.put(saved["as_traced"])
        wanted, current = saved["compile"] or {}, keras_api.compile_arguments(self._model)
        reaches = [*reaches, self._variables.reach]
        for name, entry in wanted.items():
            is_new = current[name] is not self._first_arguments[name]
            if is_new and _digest(current[name]) == entry["digest"]:
                self._made[name] = current[name]
            elif name not in self._made:
                self._made[name] = self._argument(name, entry, reaches)
        if any(current[name] is not self._made[name] for name in wanted):
            keras_api.recompile(self._model, self._first_arguments | self._made)
            self._variables.look_again()
            self.put(saved["as_traced"])
        self._compiled, self.as_traced = saved["compile"], self.values()
        self._outside_as_traced = dict(saved["outside_as_traced"])

    def note_restored(self) -> None:
        """A variable for which the checkpoint has no earlier value had not changed."""
        for name, variable in self._variables.outside().items():
            self._outside_as_traced.setdefault(name, np.array(variable.numpy()))

    def while_tracing(
        self, stored: Mapping[str, Any]
    ) -> Callable[[], AbstractContextManager[None]]:
        """For the steps of a resumed fit, which are traced later than they first were.

        On JAX, a variable that the model does not hold is a constant of the trace too.
        """
        changes, swaps = self.changes(self.as_traced), []
        for name, variable in self._variables.outside().items():
            if (then := self._outside_as_traced.get(name, stored.get(name))) is not None:
                latest = variable.numpy()
                variable.assign(then)
                swaps.append((variable, keras_api.array_of(variable)))
                variable.assign(latest)

        @contextlib.contextmanager
        def as_then() -> Iterator[None]:
            latest = self.changes(self.values())
            self.put(changes)
            try:
                with keras_api.holding(swaps):
                    yield
            finally:
                self.put(latest)

        return as_then

    def _argument(self, name: str, saved: dict[str, Any], reaches: list[Reach]) -> Any:
        """One that the script holds, if it is the same, since not all can be made from a config."""
        held = [
            v for r in reaches for v in (*r.parts.values(), *(s.get() for s in r.slots.values()))
        ]
        if name != "optimizer":
            held.insert(0, self._first_arguments[name])
        for value in held:
            is_unused = not isinstance(value, keras.Optimizer) or value is not self._first_optimizer
            if _could_be_argument(value) and is_unused and _digest(value) == saved["digest"]:
                return value
        known = {function.__name__: function for r in reaches for function in r.functions}
        try:
            made = keras.saving.deserialize_keras_object(json.loads(saved["config"]), known)
        except (TypeError, ValueError) as error:
            raise RuntimeError(
                f"A callback has compiled {self._model.name} with another {name}, which cannot be "
                f"made again for the resume ({str(error).strip()[:200]}). Make that {name} before "
                "fit, and let the callback hold it."
            ) from error
        return made


def _could_be_argument(value: Any) -> bool:
    return not isinstance(value, keras.Layer | keras.Variable) and not hasattr(value, "__array__")


def _digest(value: Any) -> str:
    reach = Reach({"": value})
    words = [code.words for code in reach.code], reach.numbers
    return short_digest(describe("", {"value": value}), words)


def _serialized(value: Any) -> str:
    """Never with code: a checkpoint is data."""
    if any(getattr(f, "__name__", "") == "<lambda>" for f in Reach({"": value}).functions):
        return "a lambda"
    try:
        return json.dumps(keras.saving.serialize_keras_object(value))
    except (TypeError, ValueError, NotImplementedError):
        return type(value).__name__  # A resume then looks for it in the script, or names it.
