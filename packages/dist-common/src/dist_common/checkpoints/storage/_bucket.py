"""A folder in S3 or Google Cloud Storage, through fsspec. An object appears once it is whole."""

import contextlib
import functools
from collections.abc import Iterator
from typing import IO, Any, cast, final

from ._folder import Entry, Folder, StorageFailure

_MARKER = "keras-dist.txt"
_LIBRARIES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs")}
# S3 takes 10,000 parts, so a file may have 335 GB.
_PART_BYTES = 32 << 20
_READ_AHEAD_BYTES = 8 << 20
_SKIM_BYTES = 1 << 18
# The libraries' own limits do not cover a server that stops taking what is being sent.
_REQUEST_SECONDS = 120.0


@final
class Bucket(Folder):
    def __init__(self, location: str) -> None:
        self.location = location
        self._scheme, self._root = location.split("://")

    @functools.cached_property
    def _files(self) -> Any:
        """Made on first use, so that a rank which never needs the folder needs no library."""
        try:
            return _s3() if self._scheme == "s3" else _gcs()
        except ImportError as error:
            library, extra = _LIBRARIES[self._scheme]
            raise StorageFailure(
                f"{self.location} needs {library}, which cannot be imported ({error}). Run "
                f"`pip install {library}`, or install keras-dist with its `{extra}` extra.",
                may_pass=False,
            ) from error

    def create(self) -> None:
        """Tells of a missing bucket or permission now, and not at the first save."""
        with self.writing(_MARKER) as file:
            file.write(b"`keras-dist checkpoints FOLDER` lists what this folder holds.\n")

    def entries(self, subfolder: str = "") -> dict[str, Entry] | None:
        with self.reporting():
            try:
                listing = self._files.ls(f"{self._root}/{subfolder}".rstrip("/"), detail=True)
            except FileNotFoundError:
                return None
        return {
            item["name"].removeprefix(f"{self._root}/"): Entry(
                item["size"], (item.get("LastModified") or item["mtime"]).timestamp()
            )
            for item in listing
            if item["type"] == "file"
        }

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        limit = {"timeout": _REQUEST_SECONDS} if self._scheme == "gs" else {}
        with self.reporting():
            file = self._files.open(f"{self._root}/{name}", "wb", block_size=_PART_BYTES, **limit)
            upload: Any = _Upload(file)
            try:
                yield upload
            except BaseException:
                file.closed = True  # Closing it, as its finaliser would, publishes half a file.
                if not upload.error:  # Parts that stay are never seen as a file.
                    file.discard()
                raise
            file.close()

    def delete(self, name: str) -> None:
        with self.reporting(), contextlib.suppress(FileNotFoundError):
            self._files.rm_file(f"{self._root}/{name}")

    def _open(self, name: str, skimming: bool) -> IO[bytes]:
        block = _SKIM_BYTES if skimming else _READ_AHEAD_BYTES
        file = self._files.open(f"{self._root}/{name}", block_size=block, cache_type="readahead")
        return cast(IO[bytes], file)

    def _failure(self, error: Exception) -> StorageFailure:
        """Each library under fsspec has errors of its own, so any counts as the storage's."""
        lasts = _lasts(error)
        check = "the bucket's name and your credentials" if lasts else "the network and the server"
        return StorageFailure(
            f"The checkpoint folder {self.location} cannot be used ({type(error).__name__}: "
            f"{str(error)[:200]}). Check {check}.",
            may_pass=not lasts,
        )


@final
class _Upload:
    """Repeats its first error, since `zipfile` goes on to write its closing records."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.error: Exception | None = None

    def write(self, data: bytes) -> int:
        if self.error:
            raise self.error
        try:
            return int(self._file.write(data))
        except Exception as error:
            self.error = error
            raise

    def flush(self) -> None:
        """Parts go up as they fill."""


def _lasts(error: Exception) -> bool:
    """Whether it is a refusal, which waiting cannot mend. A cut upload may give any status."""
    return (
        isinstance(error, PermissionError | FileNotFoundError | ValueError | TypeError)
        or getattr(error, "code", None) in (401, 403)
        or type(error).__name__ in ("NoCredentialsError", "ProfileNotFound", "ParamValidationError")
        or str(error).startswith("Forbidden")
    )


# Another job changes the folder too, and the settings below are not for the user's own instances.
_UNCACHED = {"use_listings_cache": False, "skip_instance_cache": True}


def _s3() -> Any:
    import fsspec
    import s3fs

    # Two layers retry by themselves, 25 times in all. Whole saves are retried instead.
    given = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    settings = {"retries": {"total_max_attempts": 2}} | given
    files = s3fs.S3FileSystem(config_kwargs=settings, **_UNCACHED)
    files.retries = 1
    files.call_s3 = functools.partial(files.call_s3, timeout=_REQUEST_SECONDS)
    return files


def _gcs() -> Any:
    # The default class asks a second service, over gRPC, what kind of bucket this is.
    from gcsfs.core import GCSFileSystem

    files = GCSFileSystem(**_UNCACHED)
    files.call = functools.partial(files.call, timeout=_REQUEST_SECONDS)
    return files
