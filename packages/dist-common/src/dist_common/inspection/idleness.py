"""Proves that a function does nothing, by following its bytecode without running it.

Trackers and searches add batch hooks that return at once unless a setting asks for more.
"""

import dis
import functools
import inspect
from types import CodeType, FunctionType, MethodType
from typing import Any

import keras

#: Stands for any value but None.
_SOMETHING = object()
_WITHOUT_EFFECT = (
    "COPY_FREE_VARS",
    "NOP",
    "NOT_TAKEN",
    "PRECALL",
    "PUSH_NULL",
    "RESUME",
    "TO_BOOL",
)
_MAX_DEPTH = 4


class _UnknownError(Exception):
    """It may do something."""


def does_nothing(function: Any, arguments: int) -> bool:
    """When it is called with so many arguments, none of which is None."""
    try:
        _follow(function, [_SOMETHING] * arguments, _MAX_DEPTH)
    except (_UnknownError, AttributeError, LookupError, TypeError):
        return False
    return True


@functools.lru_cache(256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _follow(function: Any, arguments: list[Any], depth: int) -> Any:
    """Returns what the function would."""
    if isinstance(function, MethodType):
        function, arguments = function.__func__, [function.__self__, *arguments]
    if not isinstance(function, FunctionType) or not depth:
        raise _UnknownError
    (call := inspect.signature(function, follow_wrapped=False).bind(*arguments)).apply_defaults()
    stack: list[Any] = []
    skip_to = 0
    for step in _instructions(function.__code__):
        name, value = step.opname, step.argval
        if step.offset < skip_to or name in _WITHOUT_EFFECT:
            continue
        if name in ("RETURN_CONST", "RETURN_VALUE"):
            return stack.pop() if name == "RETURN_VALUE" else value
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(value)
        elif name.startswith("LOAD_FAST"):
            stack += [call.arguments[n] for n in (value if isinstance(value, tuple) else [value])]
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            stack.append(_attribute(stack.pop(), value))
        elif name == "POP_TOP":
            stack.pop()
        elif name == "CALL":
            (callee, *given), stack = stack[-value - 1 :], stack[: -value - 1]
            stack.append(_follow(callee, given, depth - 1))
        elif name.startswith("POP_JUMP") and name.endswith("NONE") and value > step.offset:
            skip_to = value if (stack.pop() is None) != name.endswith("NOT_NONE") else 0
        else:
            raise _UnknownError
    raise _UnknownError


def _attribute(owner: Any, name: str) -> Any:
    """Only what is stored, since a property is code."""
    found = inspect.getattr_static(owner, name)
    if found is keras.callbacks.Callback.model:
        return _SOMETHING
    if name in vars(owner) and not hasattr(type(found), "__set__"):
        return found
    if isinstance(found, FunctionType):
        return MethodType(found, owner)
    if hasattr(type(found), "__get__"):
        raise _UnknownError
    return found
