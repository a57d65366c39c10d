"""The control connection between a job's processes: small messages and signs of life."""

from . import transport
from ._codec import Encoded, decode, encode, register_type
from ._devices import check_one_rank_per_tpu, check_same_devices, oldest_gpu, own_gpus
from ._failure import CAUSE_FILE, PEER_FAILED, PREEMPTED
from ._group import ProcessGroup
from ._identity import JOB_ID, Identity, job_id
from ._ray_train import with_address
from ._rendezvous import FRAMEWORK_GRACE_SECONDS, check_not_started, meet, meet_through
from ._scratch import scratch_folder
from ._script_end import note_failing_exit
from ._secret import TOKEN, find_secret
from ._seeding import is_numpy_seeded, is_seeded, recent_draws
