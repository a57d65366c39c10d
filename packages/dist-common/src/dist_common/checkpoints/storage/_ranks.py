"""Work on the folder, with the same outcome on every rank."""

import secrets
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ...ranks import ProcessGroup
from ._folder import Damage, Folder, patiently

T = TypeVar("T")

CALL = "a checkpoint"
_SEEING_SECONDS = 10.0
_KINDS = (Damage, OSError, ValueError, RuntimeError)


def on_chief(group: ProcessGroup, work: Callable[[], T]) -> T:
    """Its result, or its error, on every rank."""
    result, error = (None, None) if group.rank else _outcome(work)
    result, failure = group.broadcast((result, error and _plain(error)), CALL)
    if failure:
        raise error or _error_from(*failure)
    return cast(T, result)


def on_all(group: ProcessGroup, work: Callable[[], T]) -> T:
    """This rank's own result, unless any rank had an error. Damage counts last."""
    result, error = _outcome(work)
    own = error and _plain(error)
    if failures := [failure for failure in group.gather(own, CALL) if failure]:
        failure = max(failures, key=lambda failure: failure[0])
        raise error if error and failure == own else _error_from(*failure)
    return cast(T, result)


def all_see(group: ProcessGroup, folder: Folder, name: str) -> bool:
    """Whether each rank can open that file. If not, the chief reads and writes for all."""

    def sees() -> bool:
        with folder.reading(name):
            return True

    seen = group.rank == 0 or _outcome(lambda: patiently(sees, _SEEING_SECONDS))[0]
    return group.reduce(seen, all, CALL)


def all_reach(group: ProcessGroup, folder: Folder) -> bool:
    def write() -> str:
        with folder.writing(name := f"keras-dist.{secrets.token_hex(8)}.probe"):
            return name

    probe = on_chief(group, lambda: patiently(write))
    seen = all_see(group, folder, probe)
    on_chief(group, lambda: patiently(lambda: folder.delete(probe)))
    return seen


def _outcome(work: Callable[[], T]) -> tuple[T | None, Exception | None]:
    try:
        return work(), None
    except _KINDS as error:
        return None, error


def _plain(error: Exception) -> tuple[Any, ...]:
    kind = next(number for number, kind in enumerate(_KINDS) if isinstance(error, kind))
    if isinstance(error, OSError) and error.errno:
        return kind, error.errno, error.strerror, error.filename and str(error.filename)
    return kind, str(error)


def _error_from(kind: int, *arguments: Any) -> Exception:
    return _KINDS[kind](*arguments)
