"""The names of our files. Nothing of another name is ever deleted."""

import functools
import re
import secrets
from typing import NamedTuple

FROZEN = "frozen"

_RUN = r"(?:fit|run)-\d{4,}(?:-[a-z]{4})?"
_UNFINISHED = r"(?P<partial>(?:\.[0-9a-f]{8})?\.partial)?"
_OF_A_SAVE = re.compile(
    rf"(?P<stem>(?P<run>{_RUN})-(?P<serial>\d{{6,}})(?P<tag>\.[0-9a-f]{{8}})?)"
    rf"\.(?P<kind>ckpt|rank\d+\.shards){_UNFINISHED}"
)
_OF_A_FROZEN_PIECE = re.compile(rf"{FROZEN}/[0-9a-f]{{40}}\.npy{_UNFINISHED}")
# With no vowel, no word can come of them.
_LETTERS = "bcdfghjkmnpqrstvwxz"


class SaveFile(NamedTuple):
    """Sorts by age within a run."""

    run: str
    serial: int
    #: What all files of one save start with.
    stem: str
    name: str
    is_checkpoint: bool
    #: Of format 1 or 2, and so never deleted.
    is_old: bool


@functools.lru_cache(1 << 16)
def parse(name: str) -> SaveFile | None:
    if not (match := _OF_A_SAVE.fullmatch(name)):
        return None
    is_checkpoint = match["kind"] == "ckpt" and not match["partial"]
    serial, is_old = int(match["serial"]), not match["tag"]
    return SaveFile(match["run"], serial, match["stem"], name, is_checkpoint, is_old)


def new_run(number: int) -> str:
    """The letters keep apart the runs of jobs that cannot see each other."""
    return f"run-{number:04d}-{''.join(secrets.choice(_LETTERS) for _ in range(4))}"


def number_of(run: str) -> int:
    if not re.fullmatch(_RUN, run):
        raise ValueError(f"{run!r} is no run's name. Use one that the folder gave out.")
    return int(run.split("-")[1])


def new_stem(run: str, serial: int) -> str:
    """No two saves share one, so that no job can overwrite another's file."""
    return f"{run}-{serial:06d}.{secrets.token_hex(4)}"


def frozen_file(digest: str) -> str:
    return f"{FROZEN}/{digest}.npy"


def is_frozen_file(name: str) -> bool:
    return bool(_OF_A_FROZEN_PIECE.fullmatch(name))
