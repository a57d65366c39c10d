"""A fit's callbacks: which of them bear on its result, and what they remember."""

import copy
import inspect
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, final

import keras
import numpy as np

from ..contract import Model
from ..inspection import bytecode, random_states
from ..inspection.reach import Reach, Slot, is_variable, own_classes
from ..ranks import ProcessGroup
from . import _declared, _slots
from .storage import encode

_CHANGES_MODEL = frozenset(
    {
        *("assign", "assign_add", "assign_sub", "set_weights", "load_weights", "reset_states"),
        *("compile", "make_train_function", "enable_lora", "reset_state", "apply_gradients"),
        *("train_on_batch", "set_learning_rate"),
    }
)
_SAVES_MODEL = frozenset({"save", "save_weights", "export"})
_STOP = "stop_training"


@final
class Callbacks:
    def __init__(
        self, callbacks: Any, model: Model, parts: Iterable[Any], data: Any, group: ProcessGroup
    ) -> None:
        """`parts` are the objects that make up the model and its input, and `data` its arrays."""
        self.all: list[Any] = list(callbacks.callbacks)
        self._parts = [model, *parts, *model.weights[:1]]
        self._known = [*self._parts, callbacks]
        reaches = self._look(name for name, _ in self._named())
        #: The user's that change the training, and so are part of the work.
        self.steering = {
            name: found for name, found in reaches.items() if self._steers(name, found)
        }
        changes = any(map(self._changes_model, self.steering.values()))
        #: On any rank, since a script may give a callback to one alone.
        self.changes_model = group.reduce(changes, any, "the start of fit")
        self._listeners = [name for name, found in reaches.items() if _holds_trial(found)]
        # One that keeps the best model must know how good it was.
        self._remembering = [
            name
            for name, found in reaches.items()
            if name in self.steering or found.names & _SAVES_MODEL
            if not _declared.has_own_state(self._by_name()[name])
        ]
        #: Where callbacks hold the input's arrays, which they may change in place.
        self._arrays = {
            name: slot
            for found in reaches.values()
            for name, slot in found.slots.items()
            if isinstance(array := slot.get(), np.ndarray)
            if any(np.may_share_memory(array, a) for a in data if isinstance(a, np.ndarray))
        }
        self._before = _slots.digests_of(self._slots(reaches))
        self._after_begin: dict[str, Any] = {}

    def _named(self) -> Iterator[tuple[str, Any]]:
        """By class and order, so that adding a callback to the script does not shift the others."""
        seen: Counter[str] = Counter()
        for callback in self.all:
            name = type(callback).__name__
            seen[name] += 1
            yield f"{name} {seen[name]}", callback

    def _by_name(self) -> dict[str, Any]:
        return dict(self._named())

    def _look(self, names: Iterable[str]) -> dict[str, Reach]:
        callbacks = self._by_name()
        return {
            # Without the number, which a lambda that only watches would shift.
            name: Reach({name.split()[0]: callbacks[name]}, self._known, whole_packages=False)
            for name in names
        }

    def _steers(self, name: str, reach: Reach) -> bool:
        schedules = isinstance(self._by_name()[name], keras.callbacks.LearningRateScheduler)
        ends = any(_STOP in code.other_stores or code.changes_logs for code in reach.code)
        return schedules or ends or self._changes_model(reach)

    def _changes_model(self, reach: Reach) -> bool:
        stores = {name for code in reach.code for name in code.other_stores} - {_STOP}
        named = {name for code in reach.code for name in code.attributes}
        # A method of the user's model or dataset may do it for the callback.
        methods = [
            bytecode.read(inspect.unwrap(method).__code__)
            for kind in {kind for part in self._parts for kind in own_classes(type(part))}
            for name, method in vars(kind).items()
            if name in named and not name.startswith(("__", "on_")) and inspect.isfunction(method)
        ]
        if any(m.attributes & _CHANGES_MODEL or m.own_stores or m.other_stores for m in methods):
            return True
        return bool(reach.names & _CHANGES_MODEL) or any(
            name in vars(part) or hasattr(type(part), name)
            for name in stores
            for part in self._parts
        )

    @property
    def reads_epochs(self) -> bool:
        """Whether a callback may steer by the number of epochs to come."""
        return any({"params", "epochs"} <= reach.names for reach in self.steering.values())

    def reaches(self) -> dict[str, Reach]:
        """Of those whose state matters, as it is now."""
        return self._look(dict.fromkeys([*self.steering, *self._remembering]))

    def _slots(self, reaches: dict[str, Reach]) -> dict[str, Slot]:
        return self._arrays | {
            f"{path} (callback {index})": slot
            for index, name in enumerate(self._remembering)
            for path, slot in reaches[name].slots.items()
            # Globals that change are the script's own affair, unless training depends on them.
            if name in self.steering or slot.owner is self._by_name()[name]
        }

    def _generators(self, reaches: dict[str, Reach]) -> dict[str, Any]:
        return {path: g for found in reaches.values() for path, g in found.generators.items()}

    def have_begun(self) -> None:
        """After `on_train_begin`, which a resume runs too."""
        encode(self._declared_states(), [])  # A state that cannot be saved is refused now.
        self._after_begin = _slots.digests_of(self._slots(self.reaches()))

    def _declared_states(self) -> dict[str, Any]:
        return {
            name: state
            for name, callback in self._named()
            if (state := _declared.state_of(callback))
        }

    def snapshot(self, reaches: dict[str, Reach]) -> dict[str, Any]:
        slots = self._slots(reaches)
        steering = self._slots(
            reaches | dict.fromkeys(set(reaches) - set(self.steering), Reach({}))
        )
        lost = [
            name
            for name in _slots.changed(steering, self._after_begin)[1]
            if not _is_saved_otherwise(steering[name].get())
        ]
        lost += [
            path
            for name in self.steering
            if name in self._remembering
            for path, value in reaches[name].foreign.items()
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase)
        ]
        generators = self._generators(reaches)
        return {
            "callbacks": self._declared_states(),
            "values": _slots.changed(slots, self._before)[0],
            "generators": {name: random_states.state_of(g) for name, g in generators.items()},
            "lost": lost,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        for name, callback in self._named():
            _declared.set_state(callback, saved["callbacks"].get(name, {}))
        reaches = self.reaches()
        slots, generators = self._slots(reaches), self._generators(reaches)
        for name, value in saved.get("values", {}).items():
            if name in slots:
                _slots.put_back(slots[name], value)
            else:
                self._add_attribute(name, value)
        for name in generators.keys() & saved.get("generators", {}).keys():
            random_states.set_state(generators[name], saved["generators"][name])

    def _add_attribute(self, name: str, value: Any) -> None:
        """One that a callback makes only later in a fit."""
        for index, callback in enumerate(map(self._by_name().get, self._remembering)):
            pattern = rf"{re.escape(type(callback).__name__)}\.(\w+) \(callback {index}\)"
            if match := re.fullmatch(pattern, name):
                setattr(callback, match[1], copy.deepcopy(value))

    def retell(self, history: dict[str, Any]) -> None:
        """A pruner judges later trials by every epoch of the earlier ones."""
        for index, epoch in enumerate(history.get("epoch", ())):
            values = history["history"].items()
            logs = {
                key: found[index] for key, found in values if len(found) == len(history["epoch"])
            }
            for name in self._listeners:
                self._by_name()[name].on_epoch_end(epoch, logs)


def _holds_trial(reach: Reach) -> bool:
    """Whether it only reports to a trial of Optuna's."""
    modules = (type(value).__module__ for value in reach.foreign.values())
    is_passive = not reach.names & (_CHANGES_MODEL | _SAVES_MODEL | {"predict", "evaluate"})
    return is_passive and "report" in reach.names and "optuna" in map(bytecode.package_of, modules)


def _is_saved_otherwise(value: Any) -> bool:
    kinds = keras.Optimizer, keras.Layer, keras.Metric, io.IOBase
    return isinstance(value, kinds) or is_variable(value)
