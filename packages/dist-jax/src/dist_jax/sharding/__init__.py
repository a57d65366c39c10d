"""How batches and variables lie on the devices."""

from ._batches import DataSharding
from ._distributions import OwnDistribution
from ._draws import split_draw, split_like
from ._shard_store import JaxShardStore
from ._spreading import Spreading
