"""A folder on a local or mounted file system."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, final

from ._folder import Entry, Folder, StorageFailure

PARTIAL = ".partial"
#: How a mount says that it lacks a feature.
UNSUPPORTED = {errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EPERM, errno.EXDEV, errno.ENOLCK}
# How a mount says that it has lost its server. ENOENT: another job took a file for a leftover.
_PASSING = {
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EAGAIN, errno.ENOENT),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ESHUTDOWN),
}


@final
class Disk(Folder):
    """`NAME.XXXXXXXX.partial` is NAME in the making.

    Where it cannot be renamed, it is copied, and an empty `NAME.partial` hides NAME meanwhile.
    """

    path: Path

    def __init__(self, location: str) -> None:
        self.location, self.path = location, Path(location)

    def create(self) -> None:
        with self.reporting():
            self.path.mkdir(parents=True, exist_ok=True)

    def entries(self, subfolder: str = "") -> dict[str, Entry] | None:
        prefix, found = subfolder and f"{subfolder}/", {}
        with self.reporting():
            try:
                listing = list(os.scandir(self.path / subfolder))
            except FileNotFoundError:
                return None
            for entry in listing:
                with contextlib.suppress(FileNotFoundError):  # A job at work deletes files.
                    if entry.is_file():
                        status = entry.stat()
                        found[prefix + entry.name] = Entry(status.st_size, status.st_mtime)
        return {name: entry for name, entry in found.items() if name + PARTIAL not in found}

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        path = self.path / name
        draft = self.path / f"{name}.{secrets.token_hex(4)}{PARTIAL}"
        with self.reporting():
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with _synced(draft) as file:
                    yield file
                _publish(draft, path)
            finally:
                draft.unlink(missing_ok=True)
            _sync_folder(path.parent)

    def delete(self, name: str) -> None:
        with self.reporting():
            if name.endswith(PARTIAL):  # What it hides must go first.
                (self.path / name.removesuffix(PARTIAL)).unlink(missing_ok=True)
            (self.path / name).unlink(missing_ok=True)

    def _open(self, name: str, skimming: bool) -> IO[bytes]:
        return (self.path / name).open("rb")

    def _failure(self, error: Exception) -> StorageFailure | None:
        if not isinstance(error, OSError):
            return None
        return StorageFailure(
            f"The checkpoint folder {self.location} cannot be used ({error}). Check its disk, "
            "its mount and its permissions.",
            may_pass=error.errno in _PASSING,
        )


@contextlib.contextmanager
def _synced(path: Path) -> Iterator[IO[bytes]]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _publish(draft: Path, path: Path) -> None:
    cover = path.with_name(path.name + PARTIAL)
    try:
        draft.replace(path)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        cover.write_bytes(b"")
        with draft.open("rb") as source, _synced(path) as target:
            shutil.copyfileobj(source, target)
    cover.unlink(missing_ok=True)


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)
