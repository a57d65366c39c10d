"""Tuning verdicts, remembered between runs in the user's cache folder."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from ._log import logger

MAX_VERDICTS = 4096


@dataclass(frozen=True)
class Verdict:
    #: An index into the candidates.
    winner: int
    #: False if the budget ended before every candidate had its trial.
    complete: bool
    speedup: float = 1.0


def cache_folder(name: str) -> Path:
    """A folder that only this user can read or write."""
    chosen = os.environ.get("KERAS_DIST_CACHE_DIR", "").strip()
    root = Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("keras-dist")
    (root / name).mkdir(mode=0o700, parents=True, exist_ok=True)
    return root / name


def _path(key: str) -> Path:
    return cache_folder("verdicts") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def recall(key: str, candidates: int) -> Verdict | None:
    try:
        path = _path(key)
        stored = json.loads(path.read_bytes())
        verdict = Verdict(int(stored["winner"]), bool(stored["complete"]), float(stored["speedup"]))
    except (OSError, ValueError, LookupError, TypeError, OverflowError):
        return None
    with contextlib.suppress(OSError):
        path.touch()  # Eviction goes by last use.
    return verdict if 0 <= verdict.winner < candidates else None


def can_remember() -> bool:
    try:
        tempfile.TemporaryFile(dir=cache_folder("verdicts")).close()
    except OSError as error:
        _warn_once(error.strerror or str(error))
        return False
    return True


def remember(key: str, candidates: int, verdict: Verdict) -> Verdict:
    """Stores a verdict and returns the one that stands: a concurrent run's, if that came first."""
    if earlier := recall(key, candidates):
        return earlier
    try:
        path = _path(key)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            json.dump(dataclasses.asdict(verdict), draft)
        Path(draft.name).replace(path)
    except OSError as error:
        _warn_once(error.strerror or str(error))
        return Verdict(winner=0, complete=True)
    with contextlib.suppress(OSError):  # Another run may be evicting too.
        stored = list(path.parent.glob("*.json"))
        if len(stored) > MAX_VERDICTS:
            for old in sorted(stored, key=lambda file: file.stat().st_mtime)[:-MAX_VERDICTS]:
                old.unlink()
    return verdict


@functools.cache
def _warn_once(cause: str) -> None:
    logger.warning(
        "Not tuning: the choices cannot be remembered (%s), so a seeded run would not repeat. "
        "Set KERAS_DIST_CACHE_DIR to a writable folder.",
        cause,
    )
