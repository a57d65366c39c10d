"""What the ranks say to each other on their line, and who may say it."""

from . import _handshake as handshake
from . import _parcels as parcels
from ._codec import Encoded, decode, encode, register_type
from ._identity import JOB_ID, Identity, job_id
from ._offers import Offers
from ._script_end import let_excepthook_run, note_failing_exit, watch_script
from ._secret import TOKEN, find_secret
from ._seeding import is_numpy_seeded, is_seeded, recent_draws, take_unless_seeded

__all__ = [
    "JOB_ID",
    "TOKEN",
    "Encoded",
    "Identity",
    "Offers",
    "decode",
    "encode",
    "find_secret",
    "handshake",
    "is_numpy_seeded",
    "is_seeded",
    "job_id",
    "let_excepthook_run",
    "note_failing_exit",
    "parcels",
    "recent_draws",
    "register_type",
    "take_unless_seeded",
    "watch_script",
]
