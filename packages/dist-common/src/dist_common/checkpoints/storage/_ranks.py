"""Work on the folder, with the same outcome on every rank."""

import secrets
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ...cluster import Group
from ._folder import Damage, Folder, patiently

T = TypeVar("T")

CALL = "a checkpoint"
_KINDS = (Damage, OSError, ValueError, RuntimeError)


def on_chief(group: Group, work: Callable[[], T]) -> T:
    """Its result, or its error, on every rank."""
    result, error = (None, None) if group.rank else _outcome(work)
    result, failure = group.broadcast((result, error and _plain(error)), CALL)
    if failure:
        raise error or _error_from(*failure)
    return cast(T, result)


def on_all(group: Group, work: Callable[[], T]) -> T:
    """This rank's own result, unless any rank had an error. Damage counts last."""
    result, error = _outcome(work)
    own = error and _plain(error)
    if failures := [failure for failure in group.gather(own, CALL) if failure]:
        failure = max(failures, key=lambda failure: failure[0])
        raise error if error and failure == own else _error_from(*failure)
    return cast(T, result)


def all_reach(group: Group, folder: Folder) -> bool:
    """Whether each rank sees a file that the chief has just written."""
    if group.size == 1:
        return True

    def write() -> str:
        with folder.writing(name := f"keras-dist.{secrets.token_hex(8)}.probe"):
            return name

    def sees() -> bool:
        try:
            with folder.reading(probe):
                return True
        except (Damage, RuntimeError):  # Then the chief does this rank's reading and writing.
            return False

    probe = on_chief(group, lambda: patiently(write))
    seen = group.gather(sees(), CALL)
    on_chief(group, lambda: patiently(lambda: folder.delete(probe)))
    return all(seen)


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
