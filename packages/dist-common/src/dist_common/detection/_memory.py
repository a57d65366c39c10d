"""The host's memory, as far as this process's container or job may use it."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

#: Per version of Linux's control groups: the folder, the limit, the use, and the cache in that.
_FILES = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


class HostMemory(NamedTuple):
    free: int
    #: If all else made way, and with swap.
    most: int


def host_memory(root: Path = Path("/")) -> HostMemory:
    memory = psutil.virtual_memory()
    # macOS makes swap as it is needed.
    most = 2 * memory.total if psutil.MACOS else memory.total
    found = [HostMemory(memory.available, most), *_control_groups(root)]
    free, most = map(min, zip(*found, strict=True))
    return HostMemory(free, most + psutil.swap_memory().total)


def _control_groups(root: Path) -> Iterator[HostMemory]:
    """Each one from this process's up, since a scheduler limits the job and not its tasks."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _FILES:
            continue
        mount, limit, usage, cache = _FILES[controller]
        own = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / part for part in (own, *own.parents)):
            try:
                most, used = (int((folder / name).read_text()) for name in (limit, usage))
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # It is not mounted here, or its limit is "max".
                continue
            yield HostMemory(max(0, most - used + int(stats.get(cache, 0))), most)
