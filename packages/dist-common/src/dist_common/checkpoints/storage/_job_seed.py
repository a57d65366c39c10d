"""One random seed per folder, so that a launched script draws the same numbers when run again."""

import random
import secrets
import time

import numpy as np

from ._folder import Damage, Folder, StorageFailure, patiently
from ._site import open_folder

_NAME = "keras-dist.seed"
_DIGITS = 32
# For how long another host looks for the seed, which the chief's may be just about to write.
_WAIT_SECONDS = 5.0
_WORDS = 624


def keep_job_seed(location: str) -> int:
    """On the chief's host. Makes the seed, unless the folder has one."""
    folder = open_folder(location)

    def keep() -> int:
        if (seed := _read(folder)) is None:
            seed = secrets.randbits(4 * _DIGITS)
            with folder.writing(_NAME) as file:
                file.write(f"{seed:0{_DIGITS}x}\n".encode())
        return seed

    return patiently(keep)


def find_job_seed(location: str) -> int | None:
    """On the other hosts, which need not reach the folder."""
    folder, deadline = open_folder(location), time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline:
        try:
            if (seed := _read(folder)) is not None:
                return seed
        except StorageFailure as failure:
            if not failure.may_pass:
                break
        time.sleep(0.2)
    return None


def _read(folder: Folder) -> int | None:
    try:
        with folder.reading(_NAME) as file:
            text = file.read(2 * _DIGITS).strip()
    except Damage:  # It is missing.
        return None
    if len(text) != _DIGITS or text.strip(b"0123456789abcdef"):
        raise RuntimeError(
            f"{folder.location}/{_NAME} is damaged: it should hold {_DIGITS} hexadecimal digits. "
            "Restore it from a backup, or delete it, so that the script draws other numbers."
        )
    return int(text, 16)


def use_job_seed(seed: int, rank: int) -> None:
    """Python's generator is the same on all ranks, and NumPy's differs.

    The states are filled whole, as the system fills them: a short key would pass for the script's.
    """
    words = np.random.SeedSequence(seed, spawn_key=(0,)).generate_state(_WORDS)
    random.setstate((random.Random.VERSION, (*words.tolist(), _WORDS), None))
    words = np.random.SeedSequence(seed, spawn_key=(1, rank)).generate_state(_WORDS)
    np.random.set_state(("MT19937", words.astype(np.uint32), _WORDS, 0, 0.0))
