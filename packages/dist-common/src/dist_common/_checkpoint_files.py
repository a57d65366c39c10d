"""Checkpoints on disk. docs/resuming.md describes the format."""

import contextlib
import functools
import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, final

import filelock
import numpy as np

from ._log import logger

FORMAT_VERSION = 2
KEPT = 3
_MANIFEST = "manifest.json"


@final
class CheckpointFiles:
    """Those of one `fit` call, the `index`-th to use the folder."""

    def __init__(self, folder: Path, index: int) -> None:
        self._folder = folder
        self._prefix = f"fit-{index:04d}-"
        self._damaged: list[Path] = []

    def _numbered(self, suffix: str) -> list[tuple[int, Path]]:
        """Oldest first. Only names of exactly this form are ever touched."""
        pattern = re.compile(rf"{self._prefix}(\d{{6,}})\.ckpt{suffix}")
        matches = ((pattern.fullmatch(path.name), path) for path in self._folder.iterdir())
        return sorted((int(match[1]), path) for match, path in matches if match)

    def _candidates(self) -> list[Path]:
        return [path for _, path in self._numbered("") if path not in self._damaged]

    def open(self) -> dict[str, Any] | None:
        """Claims the folder, and returns the newest checkpoint that is whole."""
        _claim(self._folder)
        for path in reversed(self._candidates()):
            try:
                return _read(path)
            except (zipfile.BadZipFile, ValueError, LookupError, EOFError, OSError) as error:
                self.pass_over(str(error))
        if self._damaged:
            names = ", ".join(path.name for path in self._damaged)
            raise RuntimeError(
                f"No checkpoint in {self._folder} can be read: {names}. Restore one from a "
                "backup, or move them away to train from the start."
            )
        return None

    def pass_over(self, damage: str) -> None:
        """Makes `open` go on to the checkpoint before its latest."""
        path = self._candidates()[-1]
        logger.warning("%s is damaged (%s); trying the checkpoint before it.", path, damage)
        self._damaged.append(path)

    def _next(self) -> Path:
        earlier = self._numbered("")
        return self._folder / f"{self._prefix}{earlier[-1][0] + 1 if earlier else 1:06d}.ckpt"

    def next_shard_folder(self) -> Path:
        """Where to put shards, before the `write` of the file that makes them a checkpoint."""
        self._remove_unclaimed_shards()
        return self._next().with_suffix(".ckpt.shards")

    def _remove_unclaimed_shards(self) -> None:
        for _, shards in self._numbered(r"\.shards"):
            if not shards.with_suffix("").exists():
                shutil.rmtree(shards)

    def write(self, content: dict[str, Any]) -> Path:
        """The file appears whole or not at all, and older ones go only after that."""
        for _, leftover in self._numbered(r"\.partial"):
            leftover.unlink()
        earlier, path = self._numbered(""), self._next()
        partial = path.with_suffix(".ckpt.partial")
        try:
            _write(partial, content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        with _opened(self._folder) as folder:
            os.fsync(folder)
        for _, old in earlier[: 1 - KEPT]:
            old.unlink()
        self._remove_unclaimed_shards()
        return path


@functools.cache
def _claim(folder: Path) -> filelock.BaseFileLock:
    """Held until the process ends, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / "keras-dist.lock", thread_local=False)
    try:
        lock.acquire(timeout=2)  # A run that was just killed may still be letting go.
    except filelock.Timeout:
        raise RuntimeError(
            f"checkpoint_dir={str(folder)!r} is in use by another run. "
            "End that run, or give this one a folder of its own."
        ) from None
    return lock


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _write(path: Path, content: dict[str, Any]) -> None:
    arrays: list[np.ndarray[Any, Any]] = []
    manifest = json.dumps({"version": FORMAT_VERSION, "content": encode(content, arrays)})
    with path.open("wb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_MANIFEST, manifest)
            for number, array in enumerate(arrays):
                with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
        file.flush()
        os.fsync(file.fileno())


def _read(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read(_MANIFEST))
        if manifest["version"] not in range(1, FORMAT_VERSION + 1):
            raise RuntimeError(
                f"{path} has format version {manifest['version']}, but this release reads up "
                f"to {FORMAT_VERSION}. Upgrade keras-dist."
            )
        content: dict[str, Any] = _decode(manifest["content"], archive)
        return content


def encode(value: Any, arrays: list[np.ndarray[Any, Any]]) -> Any:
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
    # NumPy's format has no name for such types as bfloat16.
    arrays.append(array.view(f"u{array.itemsize}") if array.dtype.kind == "V" else array)
    return {"array": [len(arrays) - 1, array.dtype.name if array.dtype.kind == "V" else None]}


def _decode(value: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(value, list):
        return [_decode(item, archive) for item in value]
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(_decode(value["tuple"], archive))
    if "dict" in value:
        return dict(_decode(value["dict"], archive))
    number, dtype = value["array"]
    with archive.open(f"{number}.npy") as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        member.read()  # Reaching the end is what checks the CRC.
    return array.view(dtype) if dtype else array
