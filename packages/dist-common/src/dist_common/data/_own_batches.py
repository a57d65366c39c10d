"""Input to predict on, of which each rank gets the answers for its own."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..arrays import digest
from ..contract import Tree
from ..ranks import ProcessGroup, transport
from ._reading import next_batch


@dataclass(frozen=True)
class RankBatches:
    """The ranks' differing batches for one step. All ranks run each, and keep their own."""

    batches: list[Tree]
    #: None once this rank's input has ended.
    own: int | None


def with_the_others(batch: Tree | None, group: ProcessGroup) -> Tree | RankBatches | None:
    """The batch itself if every rank has the same, and None if none has any."""
    own = None if batch is None else digest(batch)
    digests = group.gather(own, "the next batch")
    if len(set(digests)) == 1:
        return batch
    senders = sorted({digests.index(found) for found in digests if found is not None})
    batches = transport.gather(
        group, batch if group.rank in senders else None, "the ranks' own batches"
    )
    position = None if own is None else senders.index(digests.index(own))
    return RankBatches([batches[sender] for sender in senders], position)


def side_by_side(source: Iterator[Tree], group: ProcessGroup) -> Iterator[Tree | RankBatches]:
    while (step := with_the_others(next_batch(source), group)) is not None:
        yield step
