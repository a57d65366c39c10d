"""Finds all that the user's own code can get at from some objects: code, values and state.

It follows closures, and the globals and attributes that the code names. Nothing is run.
"""

import collections
import functools
import inspect
import random
import time
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, final

import keras
import numpy as np

from .. import keras_api
from . import bytecode

#: A collection of so many items is data, not structure.
_BULK, _BULK_OF_OBJECTS = 16, 256
_MOST_OPTIONS = 200
_SEQUENCES = list, tuple, set, frozenset, collections.deque
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_ENTRIES = {"__call__", "__getitem__", "__iter__", "__len__", "__next__", "call"}
# Overrides that play no part in a fit that has begun.
_IDLE = {"compile", "fit", "predict", "predict_step", "summary", "get_config", "from_config"}
# Where a static method, a property and a cached property keep their function.
_WRAPPED = "__func__", "fget", "func"
_SETUP = "__init__", "build", "compile"


@dataclass(frozen=True)
class Slot:
    """An attribute, a global or a closure's variable."""

    owner: Any
    name: str

    def get(self) -> Any:
        return self.owner[self.name] if type(self.owner) is dict else getattr(self.owner, self.name)

    def set(self, value: Any) -> None:
        if type(self.owner) is dict:
            self.owner[self.name] = value
        else:
            setattr(self.owner, self.name, value)


@final
class Reach:
    """Each finding is named by the path to it. The objects in `known` are not entered.

    With `whole_packages`, an installed package that supplies a part counts as the user's code.
    """

    def __init__(
        self, roots: Mapping[str, Any], known: Iterable[Any] = (), whole_packages: bool = True
    ) -> None:
        self.code: list[bytecode.Code] = []
        self.numbers: list[float] = []
        #: Flags, short names, and the libraries' functions that the code calls by a bare name.
        self.words: list[str] = []
        #: All text, which may name the files of an input.
        self.texts: list[str] = []
        #: Arrays, tensors, tables and long collections.
        self.data: dict[str, Any] = {}
        #: Layers, optimizers, seed generators, losses and Keras's other objects.
        self.parts: dict[str, Any] = {}
        self.variables: dict[str, Any] = {}
        self.generators: dict[str, Any] = {}
        self.slots: dict[str, Slot] = {}
        self.functions: list[Any] = []
        #: Objects of libraries, into which we cannot see.
        self.foreign: dict[str, Any] = {}
        #: What constructors name. They have run, so they say only how an object came about.
        self.setup: set[str] = set()
        #: Attributes that the code assigns as it runs.
        self.changing: set[str] = set()
        self.names = set(_ENTRIES)
        self._seen = {id(part): part for part in known}
        self._whole_packages, self._packages = whole_packages, set[str]()
        self._holders: list[tuple[str, Any, set[str]]] = []
        self._options: list[dict[str, Any]] = []
        self._queue = collections.deque(roots.items())
        while self._queue:
            while self._queue:
                self._visit(*self._queue.popleft())
            for holder in self._holders:
                self._follow_names(*holder)
        for options in self._options:
            # Of a script's options, the code may use only some.
            for name in [name for name in options if name in self.names] or options:
                self._visit(name, options[name])

    @property
    def draws_in_python(self) -> bool:
        """Whether the code may use `random`, `np.random` or a generator of theirs."""
        uses_numpy = "numpy" in self.words and "random" in self.names
        return bool(self.generators or uses_numpy or {"random", "numpy.random"} & set(self.words))

    def _add(self, path: str, items: Iterable[tuple[Any, Any]]) -> None:
        self._queue += ((f"{path}.{name}", value) for name, value in items)

    def _add_slot(self, path: str, slot: Slot, value: Any) -> None:
        self.slots[path] = slot
        self._queue.append((path, value))

    def _is_own(self, module: str | None) -> bool:
        if bytecode.is_framework(module):
            return False
        return not bytecode.is_installed(module) or bytecode.package_of(module) in self._packages

    def _adopt(self, module: str | None) -> None:
        if self._whole_packages:
            self._packages.add(bytecode.package_of(module))

    def _visit(self, path: str, value: Any) -> None:
        if value is None or isinstance(value, bool | np.bool_ | str | PurePath):
            self.texts.append(str(value))
            # Other text is mostly paths and the names of runs, which differ from run to run.
            self.words += [repr(value)] if str(value).replace("_", "").isalpha() else []
        elif isinstance(value, int | float | np.integer | np.floating):
            self.numbers += [] if is_clock(value) else [float(value)]
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            self._visit_object(path, value)

    def _visit_object(self, path: str, value: Any) -> None:
        kind: Any = type(value)
        if is_variable(value):
            self.variables[path] = value
        elif isinstance(value, _GENERATORS):
            self.generators[path] = value
        elif isinstance(value, (*_SEQUENCES, dict)):
            self._visit_collection(path, value)
        elif isinstance(value, types.FunctionType):
            self._visit_function(path, value)
        elif isinstance(value, types.MethodType):
            self.names.add(getattr(value, "__name__", ""))
            self._add(path, [("self", value.__self__)])
        elif isinstance(value, functools.partial):
            self._add(path, [("func", value.func), *enumerate(value.args), *value.keywords.items()])
        elif isinstance(value, types.GeneratorType):
            self._visit_generator(path, value)
        elif isinstance(value, types.ModuleType | type):
            self._visit_namespace(path, value)
        elif keras_api.is_tf_data(value):
            self.foreign[path] = value
            self.words.append(kind.__name__.lstrip("_"))
            self._add(path, keras_api.tf_data_parts(value).items())
        elif _is_keras(value):
            self._visit_keras_object(path, value)
        elif self._is_own(kind.__module__) or kind.__name__.endswith("Namespace"):
            self._hold(path, value)
        elif hasattr(kind, "__array__"):
            self.data |= {path: value} if has_values(value) else {}
        else:
            self.foreign[path] = value
            # A compiled function, the state of a `tf.random.Generator`, a loader's dataset.
            held = getattr(value, "__dict__", {})
            inner = "__wrapped__", "_state_var", "dataset", "tensors"
            self._add(path, ((name, held[name]) for name in inner if name in held))

    def _visit_collection(self, path: str, value: Any) -> None:
        is_set, is_dict = isinstance(value, set | frozenset), isinstance(value, dict)
        first: Any = next(iter(value.values() if is_dict else value), None)
        is_plain = np.isscalar(first) or isinstance(
            first, (*_SEQUENCES, dict, np.ndarray, PurePath)
        )
        if is_dict and len(value) <= _MOST_OPTIONS and all(isinstance(key, str) for key in value):
            self._options.append({key: v for key, v in value.items() if np.isscalar(v)})
            self._add(path, enumerate(v for v in value.values() if not np.isscalar(v)))
        elif len(value) >= (_BULK if is_plain else _BULK_OF_OBJECTS) and not _is_keras(first):
            self.data[path] = value
        elif is_dict:  # Keys may be automatic names.
            self._add(path, enumerate(value.values()))
        else:
            self._add(path, enumerate(sorted(value, key=repr) if is_set else value))

    def _visit_function(self, path: str, function: Any, is_method: bool = False) -> None:
        module, code = function.__globals__.get("__name__"), function.__code__
        is_own = is_method or self._is_own(module)
        if is_own:
            self.functions.append(function)
            self._read(code, function.__globals__)
            defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            self._add(path, enumerate(defaults))
        elif (wrapped := vars(function).get("__wrapped__")) and self._is_own(wrapped.__module__):
            self._queue.append((path, wrapped))
        elif not bytecode.is_framework(module):
            self.foreign[path] = function
        if not is_own:
            self.words.append(function.__name__)
        # The functions that feed a `tf.data` dataset keep the user's in their closures.
        if is_own or ".data." in str(module) or str(module).endswith("_dataset_utils"):
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                if name != "__class__" and cell != types.CellType():
                    slot = Slot(cell, "cell_contents")
                    self._add_slot(f"{path}.{name}", slot, cell.cell_contents)

    def _read(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        self.code.append(found := bytecode.read(code))
        self.names |= found.attributes | found.own_stores
        if code.co_name not in _SETUP:
            self.changing |= found.own_stores
        for name in found.globals:
            if name in namespace:
                self._add_slot(name, Slot(namespace, name), namespace[name])
            else:
                self.words.append(name)

    def _visit_generator(self, path: str, generator: Any) -> None:
        self.foreign[path] = generator
        if (frame := generator.gi_frame) and self._is_own(frame.f_globals.get("__name__")):
            self._read(frame.f_code, frame.f_globals)
            # Its other variables hold the latest batch.
            names = [*inspect.getargs(frame.f_code).args, *frame.f_code.co_freevars]
            self._add(path, ((name, frame.f_locals.get(name)) for name in names))

    def _visit_namespace(self, path: str, value: Any) -> None:
        is_class = isinstance(value, type)
        if self._is_own(value.__module__ if is_class else value.__name__):
            self.functions += [value] * is_class
            self._holders.append((path, value, set()))
        else:
            self.words.append(value.__name__)

    def _visit_keras_object(self, path: str, value: Any) -> None:
        if isinstance(value, keras.Initializer):
            return
        self.parts[path] = value
        if not bytecode.is_framework(type(value).__module__):
            self._adopt(type(value).__module__)
            self._hold(path, value)
        for name, held in vars(value).items():
            is_function = callable(held) and not isinstance(held, type | keras.Layer)
            if name in keras_api.ARGUMENT_HOLDERS or (is_function and not _is_derived(name, held)):
                if isinstance(held, types.FunctionType):
                    self._adopt(held.__module__)
                self._queue.append((f"{path}.{name}", held))
        if isinstance(value, keras.Layer):
            self._add(path, enumerate(keras_api.layers_of(value)[1:], 1))
        if isinstance(value, keras.Function):
            calls = (operation for operation, _ in keras_api.graph_of(value) if operation)
            self._add(f"{path}.call", enumerate(calls))

    def _hold(self, path: str, value: Any) -> None:
        self.functions.append(type(value))
        base = _keras_base(value.__class__)
        for kind in own_classes(type(value)):
            if isinstance(constructor := vars(kind).get("__init__"), types.FunctionType):
                self.setup |= bytecode.read(inspect.unwrap(constructor).__code__).attributes
            overridden = {n for n in vars(kind) if not n.startswith("__") and hasattr(base, n)}
            self.names |= overridden - _IDLE
        self._holders.append((path, value, set()))

    def _follow_names(self, path: str, holder: Any, followed: set[str]) -> None:
        names, held = sorted(self.names - followed), getattr(holder, "__dict__", {})
        followed.update(names)
        is_class = isinstance(holder, type)
        classes = own_classes(holder if is_class else type(holder))
        for name in names:
            if name in held and not is_class and not _is_derived(name, held[name]):
                self._add_slot(f"{path}.{name}", Slot(holder, name), held[name])
                continue
            for member in (vars(kind)[name] for kind in classes if name in vars(kind)):
                function = next(
                    (getattr(member, n) for n in _WRAPPED if hasattr(member, n)), member
                )
                function = inspect.unwrap(function) if callable(function) else function
                if not isinstance(function, types.FunctionType):
                    if hasattr(holder, name):
                        self._add_slot(f"{path}.{name}", Slot(holder, name), getattr(holder, name))
                elif id(function) not in self._seen:
                    self._seen[id(function)] = function
                    self._visit_function(f"{path}.{name}", function, is_method=True)


def is_variable(value: Any) -> bool:
    """Keras's, or the framework's own."""
    return hasattr(type(value), "assign_add") and hasattr(type(value), "numpy")


def has_values(array: Any) -> bool:
    """Not so what a trace has left behind, or TensorFlow's handle to a table or a dataset."""
    is_symbolic = type(array).__name__.endswith(("KerasTensor", "SymbolicTensor", "Tracer"))
    kind = getattr(getattr(array, "dtype", None), "name", None)
    return not is_symbolic and kind not in ("resource", "variant")


def is_clock(value: Any) -> bool:
    """Whether a number is a reading of the time, which says nothing about the work."""
    if not isinstance(value, float) or value.is_integer():
        return False
    return abs(value - time.time()) < 30 * 24 * 3600 or (
        value > 1 and abs(value - time.monotonic()) < 3600 and len(repr(value)) > 10
    )


def _is_derived(name: str, value: Any) -> bool:
    """Keras's own bookkeeping, such as the wrapper that it puts around each layer's `build`."""
    return name.startswith(keras_api.DERIVED) or (name in ("build", "quantize") and callable(value))


def _is_keras(value: Any) -> bool:
    return _keras_base(value.__class__) is not None


@functools.lru_cache(1024)
def _keras_base(kind: Any) -> type | None:
    return next((base for base in kind.__mro__ if base.__module__.startswith("keras.")), None)


def own_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not bytecode.is_framework(base.__module__)]
