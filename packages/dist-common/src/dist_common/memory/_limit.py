"""How much of each device's memory a step may take, with its state and its batch."""

import ctypes
import platform
from typing import NamedTuple

from ..detection import host_memory
from ..execution import ExecutionContext

# The rest is for gaps between allocations, and for what a compiler does not count.
_USABLE = 0.9
_M_MMAP_THRESHOLD, _RETURNED_BYTES = -3, 1 << 20


class DoesNotFitError(MemoryError):
    """No way of computing a step fits the devices."""


class Limit(NamedTuple):
    #: What is planned for.
    free: int
    #: What cannot be passed. A host can swap, or push other programs out.
    most: int
    is_given: bool


def return_freed_memory() -> None:
    """From now on. glibc keeps arrays of up to 32 MB in heaps, which grow from piece to piece."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _RETURNED_BYTES)


def limit_of(context: ExecutionContext, held: int) -> Limit:
    """The least of all ranks. `held` bytes of the state are on each device already."""
    topology, group = context.topology, context.topology.group
    stats = [device for device in topology.device_stats() if device.peak_bytes is not None]
    if given := context.plan.memory_limit:
        own = given, given
    elif stats:
        free = min(device.limit_bytes - max(0, device.used_bytes - held) for device in stats)
        own = int(_USABLE * free), free
    else:
        sharing = group.hosts.count(group.hosts[group.rank]) * len(topology.devices)
        host = host_memory()
        own = int(_USABLE * host.free / sharing) + held, host.most // sharing
    free, most = group.reduce(
        own, lambda limits: tuple(map(min, zip(*limits, strict=True))), "planning"
    )
    return Limit(free, most, is_given=bool(given))
