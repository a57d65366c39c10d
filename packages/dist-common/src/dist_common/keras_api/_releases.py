"""Finds private names in the installed release, and reports together all that it lacks."""

import importlib
import inspect
import sys
from collections.abc import Iterable
from typing import Any

import keras

RELEASE = tuple(map(int, keras.__version__.split(".")[:2]))
_missing: list[str] = []


def since(major: int, minor: int) -> bool:
    return (major, minor) <= RELEASE


ADAPTERS = "keras.src.trainers.data_adapters"
#: The package of a backend's operations, below the backend's own.
OPS = "ops." if since(3, 16) else ""


def resolve(path: str) -> Any | None:
    """Attributes come first: the module `tensorflow.distribute` is not `tf.distribute`."""
    parent, _, name = path.rpartition(".")
    if found := parent and getattr(resolve(parent), name, None):
        # A function may hide the module that it is named after.
        return found if inspect.ismodule(found) else sys.modules.get(path, found)
    try:
        return importlib.import_module(path)
    except ImportError:
        return None


def find(path: str) -> Any:
    """What a dotted path names. If nothing, a stand-in that lasts until `check_names`."""
    if (found := resolve(path)) is None:
        _missing.append(path)
    return found or type(path.rpartition(".")[2], (), {})


def require(kind: type, names: str) -> None:
    """Attributes that a class defines or its methods use. Setting another would do nothing."""
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    methods = map(inspect.unwrap, filter(inspect.isfunction, members))
    known = {*dir(kind), *(name for method in methods for name in method.__code__.co_names)}
    _missing.extend(f"{kind.__name__}.{name}" for name in names.split() if name not in known)


def check_names(also_missing: Iterable[str] = ()) -> None:
    if missing := sorted({*_missing, *also_missing}):
        raise RuntimeError(
            f"keras-dist needs names that Keras {keras.__version__} or its backend does not have: "
            f"{', '.join(missing)}. It supports Keras 3.13 to 3.16, and `keras-dist doctor` checks "
            "the backend's release. Install supported releases, or a newer keras-dist."
        )
