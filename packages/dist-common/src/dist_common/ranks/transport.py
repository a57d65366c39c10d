"""Rows and weights between ranks. The framework carries them, and our connection only their size.

That size comes first, so a rank that is missing or out of step is named before any collective.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ._codec import Bytes, Encoded, decode, encode
from ._group import ProcessGroup

T = TypeVar("T")

# Less goes with the size, which spares a collective.
_INLINE_BYTES = 768
# Of one collective, on each rank.
_CHUNK_BYTES = 32 << 20
_WORD = 8


def connect(group: ProcessGroup, all_to_all: Callable[[Bytes], Bytes]) -> None:
    """`all_to_all` sends row `i` to the framework's `i`th process, whatever its rank."""
    ranks = all_to_all(np.full((group.size, 1), group.rank, np.int64).view(np.uint8))
    order = np.ascontiguousarray(ranks).view(np.int64)[:, 0]
    if (order == np.arange(group.size)).all():
        group.all_to_all = all_to_all
    else:
        group.all_to_all = lambda rows: all_to_all(rows[order])[np.argsort(order)]


def exchange(group: ProcessGroup, values: Sequence[Any], call: str) -> list[Any]:
    """Sends one value to each rank, and returns the one from each."""
    parts = [encode(None if rank == group.rank else value) for rank, value in enumerate(values)]
    is_small = not group.all_to_all or sum(part.size for part in parts) <= _INLINE_BYTES
    own = max(part.size for part in parts), parts if is_small else None
    size, inline = group.reduce(own, _largest_or_all, call)
    if inline:
        received = [sent[group.rank] for sent in inline]
    else:
        received = list(map(Encoded, _carry(group, _table(parts, size))))
    return [values[r] if r == group.rank else decode(part) for r, part in enumerate(received)]


def gather(group: ProcessGroup, value: T, call: str) -> list[T]:
    return exchange(group, [value] * group.size, call)


def broadcast(group: ProcessGroup, value: T, call: str) -> T:
    """Each rank gets a slice from the chief and passes it on, so that none sends it all to all."""
    whole = encode(None if group.rank else value)
    is_small = not group.all_to_all or whole.size <= _INLINE_BYTES
    told: Encoded | int = group.broadcast(whole if is_small else whole.size, call)
    if isinstance(told, int):
        padded = _table([whole], -(-told // group.size) * group.size)
        chiefs = _carry(group, padded.reshape(group.size, -1))[0]
        told = Encoded(_carry(group, np.broadcast_to(chiefs, (group.size, len(chiefs)))).ravel())
    return decode(told) if group.rank else value


def _largest_or_all(found: list[tuple[int, Any]]) -> tuple[int, list[Any] | None]:
    sizes, inline = zip(*found, strict=True)
    return max(sizes), list(inline) if all(inline) else None


def _table(parts: Sequence[Encoded], size: int) -> Bytes:
    table = np.zeros((len(parts), size), np.uint8)
    for row, part in zip(table, parts, strict=True):
        np.concatenate([np.frombuffer(c, np.uint8) for c in part.chunks], out=row[: part.size])
    return table


def _carry(group: ProcessGroup, table: Bytes) -> Bytes:
    assert group.all_to_all
    received, step = np.empty(table.shape, np.uint8), max(_WORD, _CHUNK_BYTES // group.size)
    for start in range(0, table.shape[1], step):
        chunk = table[:, start : start + step]
        width = chunk.shape[1]
        padded = np.pad(chunk, [(0, 0), (0, _rounded(width) - width)])
        received[:, start : start + step] = group.all_to_all(padded)[:, :width]
    return received


def _rounded(size: int) -> int:
    """To four sizes per doubling, since the frameworks prepare a collective for each."""
    unit = max(_WORD, 1 << max(0, size.bit_length() - 3))
    return -(-size // unit) * unit
