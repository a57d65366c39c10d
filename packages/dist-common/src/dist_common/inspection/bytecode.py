"""Reads a function of the user's: what it names, what it assigns, and its numbers."""

import dis
import functools
import itertools
import sys
import sysconfig
from dataclasses import dataclass
from types import CodeType

_FRAMEWORKS = frozenset(
    {
        *("dist_common", "dist_facade", "dist_jax", "dist_tf", "keras", "keras_hub", "grain"),
        *("jax", "jaxlib", "numpy", "pandas", "scipy", "sklearn", "tensorflow", "torch"),
    }
)
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_CALLS = "CALL", "PRECALL"
_OPERATORS = "BINARY_OP", "COMPARE_OP", "UNARY_NEGATIVE", "UNARY_INVERT", "UNARY_NOT"
_MAKE_GENERATORS = "default_rng", "RandomState", "Random"


@dataclass(frozen=True)
class Code:
    globals: tuple[str, ...]
    #: Also text, which may be for `getattr` or the key of a dict.
    attributes: frozenset[str]
    #: What it does, in order, without the names of variables.
    words: tuple[str, ...]
    numbers: tuple[float, ...]
    #: Attributes that it assigns on `self`, and on anything else.
    own_stores: frozenset[str]
    other_stores: frozenset[str]
    changes_logs: bool
    makes_unseeded_generator: bool


def package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


def is_framework(module: str | None) -> bool:
    """Whether its objects are fully told by their configuration."""
    return package_of(module) in _FRAMEWORKS or (
        package_of(module) in sys.stdlib_module_names and is_installed(module)
    )


@functools.cache
def is_installed(module: str | None) -> bool:
    if module in (None, "__main__") or module not in sys.modules:
        return False
    file = getattr(sys.modules[module], "__file__", None)
    if file is None:
        return package_of(module) in sys.stdlib_module_names
    return file.startswith(_INSTALLED) or "site-packages" in file or "dist-packages" in file


@functools.lru_cache(4096)
def read(code: CodeType) -> Code:
    """With the functions and comprehensions inside it."""
    steps = _steps(code)
    words, names, numbers = [], [], list[float]()
    attributes, stores = set(), (set[str](), set[str]())
    changes_logs = unseeded = False
    for before, last, step, following in zip(steps, steps[1:], steps[2:], steps[3:], strict=False):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.append(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            attributes.add(step.argval)
            words.append(step.argval)
        elif step.opname == "LOAD_SUPER_ATTR":
            attributes.add(step.argval)
        elif step.opname == "STORE_ATTR":
            stores[_owner(last, step, steps) != "self"].add(step.argval)
            words.append(f"{step.argval} =")
        elif step.opname == "STORE_SUBSCR":
            changes_logs |= "logs" in _last_name(before)
        elif step.opname in _OPERATORS and step.argrepr != "[]":
            words.append(step.argrepr.removeprefix("bool(").removesuffix(")") or step.opname)
        elif step.opname in ("LOAD_CONST", "RETURN_CONST", "LOAD_SMALL_INT"):
            for value in _literals(step, following):
                if isinstance(value, str):
                    attributes.add(value)
                    # Python versions differ in how they pass the names of keyword arguments.
                    words += [repr(value)] * (value.isidentifier() and value is step.argval)
                elif isinstance(value, int | float):
                    words.append(repr(value))
                    # Small whole numbers are axes and powers, which a rewording may change.
                    numbers += [value] if isinstance(value, float) or abs(value) > 2 else []
        unseeded |= step.argval in _MAKE_GENERATORS and following.opname in _CALLS
    own, others = map(frozenset, stores)
    found = tuple(dict.fromkeys(names)), frozenset(attributes), tuple(words), tuple(numbers)
    return Code(*found, own, others, changes_logs, unseeded)


def _literals(load: dis.Instruction, following: dis.Instruction) -> tuple[object, ...]:
    """Newer Pythons also load a class's line number, and fold slices into constants."""
    if following.argval == "__firstlineno__":
        return ()
    parts = load.argval if isinstance(load.argval, tuple) else (load.argval,)
    bounds = ((p.start, p.stop, p.step) if isinstance(p, slice) else (p,) for p in parts)
    return tuple(itertools.chain(*bounds))


def _steps(code: CodeType) -> list[dis.Instruction]:
    """The first and the last are there again, so that each has neighbours."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "PUSH_NULL"]
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and inner.co_name != "__annotate__":
            steps += _steps(inner)[2:-1]
    return [steps[0], steps[0], *steps, steps[-1]]


def _last_name(step: dis.Instruction) -> str:
    """Newer Pythons load two variables in one step."""
    if not step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
        return ""
    return str(step.argval[-1] if isinstance(step.argval, tuple) else step.argval)


def _owner(last: dis.Instruction, store: dis.Instruction, steps: list[dis.Instruction]) -> str:
    """The variable on which an attribute is assigned, if it is a plain one."""
    if last.opname != "SWAP":
        return _last_name(last)
    # As in `owner.name += 1`, which begins by loading the owner and copying it.
    owners = {
        _last_name(load)
        for load, copy, read in zip(steps, steps[1:], steps[2:], strict=False)
        if copy.opname == "COPY" and read.argval == store.argval
    }
    return owners.pop() if len(owners) == 1 else ""
