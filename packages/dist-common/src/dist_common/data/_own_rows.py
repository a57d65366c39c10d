"""Each rank's rows of a global batch, for it to read or be sent in place of all."""

from ..arrays import is_dense, map_arrays, row_count, size_in_bytes
from ..contract import LocalBatch, Topology, Tree

# Every rank may as well have all of a smaller batch.
_MIN_BYTES = 16 << 10


def divides(batch: Tree, topology: Topology) -> bool:
    if topology.group.size == 1 or topology.user_defined or isinstance(batch, LocalBatch):
        return False
    rows = row_count(batch)
    is_even = bool(rows and not rows % topology.num_replicas)
    return is_even and is_dense(batch) and size_in_bytes(batch) >= _MIN_BYTES


def own_span(rows: int, rank: int, ranks: int) -> slice:
    return slice(rows // ranks * rank, rows // ranks * (rank + 1))


def rows_of(batch: Tree, rank: int, ranks: int) -> LocalBatch:
    return LocalBatch(map_arrays(lambda a: a[own_span(a.shape[0], rank, ranks)], batch))


def for_each_rank(batch: Tree | None, topology: Topology) -> list[Tree | LocalBatch | None]:
    ranks = topology.group.size
    if batch is None or not divides(batch, topology):
        return [batch] * ranks
    return [rows_of(batch, rank, ranks) for rank in range(ranks)]
