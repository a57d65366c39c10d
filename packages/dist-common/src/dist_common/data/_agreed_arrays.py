"""An unseeded shuffle or split gives each process other arrays; the chief's stand."""

from typing import Any, final

from ..arrays import Mapped, arrays_in, checksum, map_arrays
from ..contract import Tree
from ..ranks import ProcessGroup, transport
from ._differences import accept_chiefs_table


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
            return transport.broadcast(
                group, map_arrays(lambda array: array[:], table), "the chief's arrays"
            )
        differing = {
            i: sums[0] for i, sums in enumerate(zip(*found, strict=True)) if len({*sums}) > 1
        }
        self._chiefs = {i: kept for i, kept in self._chiefs.items() if kept[0] == differing.get(i)}
        if lacking := [place for place in differing if place not in self._chiefs]:
            accept_chiefs_table(table, group)
            sent = transport.broadcast(
                group, [own[place][:] for place in lacking], "the chief's arrays"
            )
            self._chiefs |= {i: (differing[i], a) for i, a in zip(lacking, sent, strict=True)}
        if not group.rank:
            return table
        agreed = (self._chiefs[i][1] if i in differing else array for i, array in enumerate(own))
        return map_arrays(lambda _: next(agreed), table)


def _compared_rows(array: Any) -> Any:
    """A job may never read the rest of a large file."""
    return array.sample() if isinstance(array, Mapped) else array
