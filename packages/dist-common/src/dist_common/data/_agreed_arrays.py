"""An unseeded shuffle or split gives each process other arrays; the chief's stand."""

import mmap
from typing import Any, final

from ..arrays import arrays_in, checksum, map_arrays
from ..contract import Tree
from ..ranks import ProcessGroup
from ._differences import accept_chiefs_table

# A larger file is compared by a sample of its rows, since a job may never read the rest.
_WHOLE_FILE_BYTES = 64 << 20
_SAMPLE_ROWS = 128


@final
class AgreedArrays:
    """The chief sends only the arrays that differ, and each only once while it stays the same."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        #: By an array's place in the table, the chief's checksum and array.
        self._chiefs: dict[int, tuple[int, Any]] = {}

    def of(self, table: Tree) -> Tree:
        if (group := self._group).size == 1:
            return table
        own = arrays_in(table)
        found = group.gather(checksum([*map(_compared_rows, own)]), "the check of arrays")
        if len(set(map(len, found))) > 1:
            accept_chiefs_table(table, group)
            return group.broadcast(table, "the chief's arrays")
        differing = {
            i: sums[0] for i, sums in enumerate(zip(*found, strict=True)) if len({*sums}) > 1
        }
        self._chiefs = {i: kept for i, kept in self._chiefs.items() if kept[0] == differing.get(i)}
        if lacking := [place for place in differing if place not in self._chiefs]:
            accept_chiefs_table(table, group)
            sent = group.broadcast([own[place] for place in lacking], "the chief's arrays")
            self._chiefs |= {i: (differing[i], a) for i, a in zip(lacking, sent, strict=True)}
        if not group.rank:
            return table
        agreed = (self._chiefs[i][1] if i in differing else array for i, array in enumerate(own))
        return map_arrays(lambda _: next(agreed), table)


def _compared_rows(array: Any) -> Any:
    owner = array
    while getattr(owner, "base", None) is not None:
        owner = owner.base
    if not isinstance(owner, mmap.mmap) or array.nbytes <= _WHOLE_FILE_BYTES:
        return array
    return array[:: max(1, len(array) // _SAMPLE_ROWS)]
