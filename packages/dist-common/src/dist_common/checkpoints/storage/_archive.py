"""Plain data and arrays as a ZIP archive, whose checksums reveal damage."""

import contextlib
import json
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, TypeAlias

import numpy as np

from ._folder import Damage, Folder

Array: TypeAlias = np.ndarray[Any, Any]

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
# What the parsers make of arbitrary bytes. The storage's own errors are `StorageFailure`s.
_SYMPTOMS = (
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError, SyntaxError, OverflowError),
    *(ValueError, TypeError, LookupError, EOFError, OSError, NotImplementedError),
)
_ENCRYPTED = 1


def write_archive(
    folder: Folder, name: str, documents: Mapping[str, Any], arrays: Sequence[Array]
) -> None:
    with folder.writing(name) as file, zipfile.ZipFile(file, "w") as archive:
        for title, document in documents.items():
            archive.writestr(title, json.dumps(document))
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                write_array(member, array)


@contextlib.contextmanager
def as_damage(name: str) -> Iterator[None]:
    try:
        yield
    except _SYMPTOMS as error:
        raise Damage(f"{name}: {str(error)[:200]}") from error


@contextlib.contextmanager
def open_archive(folder: Folder, name: str, skimming: bool = False) -> Iterator[zipfile.ZipFile]:
    with folder.reading(name, skimming) as file:
        with as_damage(name):
            archive = zipfile.ZipFile(file)
        if any(member.flag_bits & _ENCRYPTED for member in archive.infolist()):
            raise Damage(f"{name}: its table of members is garbled")
        with archive:
            yield archive


def read_manifest(archive: zipfile.ZipFile, where: str) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads(archive.read(MANIFEST))
    if manifest["version"] not in range(1, FORMAT_VERSION + 1):
        raise RuntimeError(
            f"{where} has format version {manifest['version']}, but this release reads up "
            f"to {FORMAT_VERSION}. Upgrade keras-dist."
        )
    return manifest


def write_array(file: IO[bytes], array: Array) -> None:
    plain = array.view(f"u{array.itemsize}") if _is_foreign(array.dtype) else array
    np.lib.format.write_array(file, plain, allow_pickle=False)


def read_array(file: IO[bytes], dtype: str | None) -> Array:
    array: Array = np.lib.format.read_array(file, allow_pickle=False)
    file.read()  # In an archive, reaching the end is what checks the CRC.
    return array.view(dtype_named(dtype)) if dtype else array


def dtype_named(name: str) -> np.dtype[Any]:
    import ml_dtypes  # noqa: F401  # Teaches NumPy such names as bfloat16.

    return np.dtype(name)


def _is_foreign(dtype: np.dtype[Any]) -> bool:
    """NumPy's format has no name for such types as bfloat16."""
    return dtype.type.__module__ == "ml_dtypes"


def encode(value: Any, arrays: list[Array]) -> Any:
    """As JSON, in which every object has one key that tells its kind. Arrays are set aside."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encode(item, arrays) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), arrays)}
    if isinstance(value, dict):
        return {"dict": encode([list(item) for item in value.items()], arrays)}
    if not hasattr(value, "__array__") or (array := np.asarray(value)).dtype.hasobject:
        raise TypeError(
            f"A {type(value).__name__} cannot go into a checkpoint. Use numbers, text, None and "
            "arrays, in lists, tuples and dicts."
        )
    arrays.append(array)
    return {"array": [len(arrays) - 1, array.dtype.name if _is_foreign(array.dtype) else None]}


def decode(value: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(value, list):
        return [decode(item, archive) for item in value]
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(decode(value["tuple"], archive))
    if "dict" in value:
        return dict(decode(value["dict"], archive))
    number, dtype = value["array"]
    with archive.open(f"{number}.npy") as member:
        return read_array(member, dtype)
