"""Input that differs between ranks: the chief's stands, unless the script has sharded it."""

import functools
import itertools
import time
from collections.abc import Iterable, Sequence
from typing import Any

import keras

from ..arrays import row_digests
from ..contract import Tree
from ..detection import rank_reads
from ..log import logger
from ..ranks import ProcessGroup

_SEARCH_SECONDS = 15.0
#: For a stream that may never end.
_SEARCH_BATCHES = 4096
_SAMPLE_ROWS = 256
_CHUNK_ROWS = 4096


def sharded_input(finding: str) -> ValueError:
    return ValueError(
        f"The ranks were given different input: {finding}. Only the chief's would be used. If "
        "each rank holds its own part, pass it as dist.per_process(data). If all should hold the "
        "same, seed what splits, shuffles or augments it, as with keras.utils.set_random_seed."
    )


def is_one_cache(files: Sequence[list[bytes]], group: ProcessGroup) -> bool:
    """Whether the ranks' `tf.data` caches are one file, which only one reader may fill."""
    if not files[0] or any(other != files[0] for other in files):
        return False
    if place := next(filter(None, _clues(group)), None):
        raise ValueError(
            f"Every rank's dataset is cached in {files[0][0].decode()}, so their rows cannot be "
            f"compared, and the script reads its rank at {place}. Give each rank a cache file of "
            "its own. If each holds its own part, also pass it as dist.per_process(data)."
        )
    return True


def accept_chiefs_table(table: Tree, group: ProcessGroup) -> None:
    """For arrays that differ, and have the same length on every rank."""
    rows = len(next(array for array in keras.tree.flatten(table) if array is not None))

    def part(span: slice) -> Tree:
        return keras.tree.map_structure(lambda array: array[span], table, none_is_leaf=False)

    chunks = (part(slice(start, start + _CHUNK_ROWS)) for start in range(0, rows, _CHUNK_ROWS))
    accept_chiefs(part(slice(0, rows, -(-rows // _SAMPLE_ROWS))), chunks, group)


def accept_chiefs(
    sample: Tree, own: Iterable[Tree], group: ProcessGroup, may_be_endless: bool = False
) -> None:
    """Raises on every rank if that would drop a part that the script meant to be used.

    The other ranks look through their `own` batches for the rows of the chief's `sample`.
    """
    asked, mentioned = _clues(group)
    if asked or mentioned:
        wanted = group.broadcast([] if group.rank else row_digests(sample), "the chief's rows")
        batches = _SEARCH_BATCHES if may_be_endless else None
        lacks = _search(set(wanted), own, bool(asked), batches) if group.rank else None
        for rank, lack in enumerate(group.gather(lacks, "the search for rows")):
            if lack:
                raise sharded_input(
                    f"the script reads its rank at {asked or mentioned}, and rank {rank} {lack}"
                )
    if not group.rank:
        _say_once()


def takes_chiefs_unseen(group: ProcessGroup) -> bool:
    """For input that differs: true if the script cannot have sharded it."""
    if any(_clues(group)):
        return False
    if not group.rank:
        _say_once()
    return True


def _clues(group: ProcessGroup) -> list[str | None]:
    """Of each kind, the first that any rank has."""
    clues = group.gather(rank_reads.clues(), "the comparison of input")
    return [next(filter(None, kind), None) for kind in zip(*clues, strict=True)]


def _search(
    wanted: set[bytes], own: Iterable[Any], needs_all: bool, most: int | None
) -> str | None:
    """What is lacking, in words. Without `needs_all`, one of the rows is enough."""
    missing, sizes, deadline = set(wanted), [], time.monotonic() + _SEARCH_SECONDS
    for count, batch in zip(itertools.count(1), own):
        rows = row_digests(batch)
        sizes.append(len(rows))
        missing.difference_update(rows)
        found_some = len(missing) < len(wanted)
        if not missing or (found_some and not needs_all):
            return None
        if count == most or time.monotonic() > deadline:
            lack = f"has none of {len(wanted)} of the chief's rows among its first {sum(sizes)}"
            return None if found_some else lack
    # A stream of full batches may have dropped another remainder than the chief's.
    if len(sizes) > 1 and len(set(sizes)) == 1 and 2 * len(missing) < len(wanted):
        return None
    return f"lacks {len(missing)} of {len(wanted)} rows that the chief has"


@functools.cache
def _say_once() -> None:
    logger.warning(
        "The ranks were given different input, as after an unseeded split or shuffle, so all "
        "train and evaluate on the chief's. If each holds its own part, pass it as "
        "dist.per_process(data)."
    )
