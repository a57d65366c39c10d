"""A call's input as global batches: arrays, streams and per-process parts."""

from ._array_feed import ArrayFeed
from ._dataset_state import fingerprint
from ._feed import WHOLE_BATCHES, Feed, Round, no_data
from ._inputs import Data, one_batch, open_feed, split_validation
from ._own_batches import RankBatches
from ._per_process_feed import join_parts
from ._reading import by_itself, is_by_itself
from ._residency import evict_arrays, spare_bytes
from ._seeking import is_seeking, seeking, with_stand_ins
from ._tf_data import QuickToClose, close_briefly, wait_until_closed
