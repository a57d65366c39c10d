"""Plain data as bytes. Decoding runs no code that the sender chose.

A message is the length of a JSON outline, the outline, and the raw bytes that it points to.
Arrays are sent from their own memory, and arrive as views of the message.
"""

import collections
import dataclasses
import json
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]

_LENGTH_BYTES = 8
_ALIGNMENT = 16
_as_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_SEQUENCES: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, type] = {"OrderedDict": collections.OrderedDict, "dict": dict}


@final
class Encoded:
    """Plain data too, so that the chief can pass it on unopened."""

    def __init__(self, *chunks: bytes | Bytes) -> None:
        self.chunks = chunks
        self.size = sum(map(len, chunks))


class _Registered(NamedTuple):
    kind: type
    to_plain: Callable[[Any], Any]
    from_plain: Callable[[Any], Any]


_registered: dict[str, _Registered] = {}
_named_tuples: dict[tuple[str, str, tuple[str, ...]], Any] = {}


def register_type(
    name: str, kind: type, to_plain: Callable[[Any], Any], from_plain: Callable[[Any], Any]
) -> None:
    """Lets instances of `kind` travel. `from_plain` may be given any plain data."""
    _registered[name] = _Registered(kind, to_plain, from_plain)


def encode(value: object, exact: bool = False) -> Encoded:
    """Unless `exact`, other kinds of array, dict and list travel as the plain kind."""
    writer = _Writer(exact)
    outline = _as_json(writer.outline(value)).encode()
    outline += b" " * (-(_LENGTH_BYTES + len(outline)) % _ALIGNMENT)
    return Encoded(len(outline).to_bytes(_LENGTH_BYTES) + outline, *writer.chunks)


def decode(encoded: Encoded) -> Any:
    chunks: tuple[Any, ...] = encoded.chunks
    data = np.frombuffer(chunks[0] if len(chunks) == 1 else bytearray().join(chunks), np.uint8)
    end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].tobytes())
    return _read(json.loads(data[_LENGTH_BYTES:end].tobytes().decode()), data[end:])


@final
class _Writer:
    def __init__(self, exact: bool) -> None:
        self._exact = exact
        self._size = 0
        self.chunks: list[bytes | Bytes] = []

    def outline(self, value: Any) -> Any:
        """Whatever JSON has no word for is a list that starts with its kind."""
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind in _SEQUENCES.values():
            return [kind.__name__, *map(self.outline, value)]
        if kind in _MAPPINGS.values():
            return [kind.__name__, *([self.outline(k), self.outline(v)] for k, v in value.items())]
        if kind is bytes:
            return ["bytes", *self._place(value)]
        if kind is Encoded:
            return ["encoded", *self._place(*value.chunks)]
        if kind is np.ndarray:
            return self._array(value)
        if isinstance(value, np.generic):
            return ["scalar", self._array(np.asarray(value))]
        for name, registered in _registered.items():
            if isinstance(value, registered.kind):
                return ["registered", name, self.outline(registered.to_plain(value))]
        place = kind.__module__, kind.__qualname__
        if isinstance(value, tuple) and (names := getattr(kind, "_fields", None)):
            _named_tuples[*place, names] = kind
            return ["named", *place, names, self.outline(list(value))]
        if _is_our_dataclass(kind):
            values = [getattr(value, field.name) for field in dataclasses.fields(value)]
            return ["dataclass", *place, self.outline(values)]
        return self.outline(self._as_plain_kind(value))

    def _as_plain_kind(self, value: Any) -> Any:
        if not self._exact:
            if hasattr(value, "__array__"):
                return np.asarray(value)
            for plain in (*_MAPPINGS.values(), *_SEQUENCES.values()):
                if isinstance(value, plain):
                    return plain(value)
        raise TypeError(
            f"A {type(value).__qualname__} cannot be sent to the other ranks. Use numbers, text, "
            "bytes, None and arrays, in lists, tuples, sets and dicts."
        )

    def _array(self, array: NDArray[Any]) -> list[Any]:
        dtype = array.dtype
        if dtype.hasobject:
            items = self.outline(array.reshape(-1).tolist())
            return ["objects", array.shape, self._dtype(dtype), items]
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return ["array", array.shape, self._dtype(dtype), *self._place(data)]

    def _dtype(self, dtype: np.dtype[Any]) -> Any:
        if dtype.type.__module__ == "ml_dtypes":
            return dtype.name
        return "T" if dtype.kind == "T" else self.outline(np.lib.format.dtype_to_descr(dtype))

    def _place(self, *chunks: bytes | Bytes) -> tuple[int, int]:
        start, size = self._size, sum(map(len, chunks))
        padding = bytes(-size % _ALIGNMENT)
        self.chunks += filter(len, (*chunks, padding))
        self._size += size + len(padding)
        return start, start + size


def _read(outline: Any, data: Bytes) -> Any:
    if type(outline) is not list:
        return outline
    match outline:
        case [kind, *items] if kind in _SEQUENCES:
            return _SEQUENCES[kind]([_read(item, data) for item in items])
        case [kind, *items] if kind in _MAPPINGS:
            return _MAPPINGS[kind]((_read(key, data), _read(item, data)) for key, item in items)
        case ["bytes", start, end]:
            return data[start:end].tobytes()
        case ["encoded", start, end]:
            return Encoded(data[start:end])
        case ["array", shape, dtype, start, end]:
            # NumPy refuses to view bytes as objects.
            return data[start:end].view(_dtype(_read(dtype, data))).reshape(shape)
        case ["objects", shape, dtype, items]:
            flat = np.fromiter(_read(items, data), object)
            return _as_dtype(flat, _dtype(_read(dtype, data))).reshape(shape)
        case ["scalar", array]:
            return _read(array, data)[()]
        case ["registered", name, plain] if name in _registered:
            return _registered[name].from_plain(_read(plain, data))
        case ["named", module, name, fields, items]:
            return tuple.__new__(_named_tuple(module, name, tuple(fields)), _read(items, data))
        case ["dataclass", module, name, items] if _is_our_dataclass(ours := _find(module, name)):
            made = object.__new__(ours)
            for field, value in zip(dataclasses.fields(ours), _read(items, data), strict=True):
                object.__setattr__(made, field.name, value)
            return made
    raise ValueError(
        f"Another rank sent {str(outline)[:80]}, which this one cannot read. "
        "Use the same release of keras-dist and the same backend on every rank."
    )


def _dtype(description: Any) -> np.dtype[Any]:
    import ml_dtypes  # noqa: F401  # Teaches NumPy such names as bfloat16.

    return np.lib.format.descr_to_dtype(description)


def _as_dtype(objects: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.array(objects.tolist(), dtype) if dtype.names else objects.astype(dtype, copy=False)


def _is_our_dataclass(kind: Any) -> bool:
    is_class = isinstance(kind, type) and dataclasses.is_dataclass(kind)
    return is_class and kind.__module__.startswith("dist_common.")


def _named_tuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    """The sender's class where this process has it too, else one with the same fields."""
    if (module, name, fields) not in _named_tuples:
        kind, own_name = _find(module, name), name.rpartition(".")[2]
        is_tuple = isinstance(kind, type) and issubclass(kind, tuple)
        fits = is_tuple and getattr(kind, "_fields", None) == fields
        made = kind if fits else collections.namedtuple(own_name, fields, rename=True)
        _named_tuples[module, name, fields] = made
    return _named_tuples[module, name, fields]


def _find(module: str, name: str) -> Any:
    """Without importing, and without waking a lazy attribute."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found
