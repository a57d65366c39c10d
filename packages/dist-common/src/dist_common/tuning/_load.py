"""Whether other programs are using the cores that a timing runs on."""

import os
import socket
import time
from typing import final

import psutil

from ..ranks import ProcessGroup

_BUSY_SHARE = 0.25
# The kernel counts in hundredths of a second.
_MIN_SECONDS = 0.1


@final
class Load:
    """From its making on. Every rank makes one."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        has_affinity = hasattr(os, "sched_getaffinity")
        self._cores = sorted(
            os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1)
        )
        self._start = self._read()

    def _read(self) -> tuple[float, float, float]:
        """Seconds: on the clock, of work on these cores, and of this process's work."""
        times = psutil.cpu_times(percpu=True)
        cores = (times[core] for core in self._cores if core < len(times))
        work = sum(t.user + t.nice + t.system + getattr(t, "steal", 0) for t in cores)
        return time.monotonic(), work, time.process_time()

    def is_busy(self) -> bool:
        """On any rank's host. The job's own processes do not count."""
        time.sleep(max(0, self._start[0] + _MIN_SECONDS - time.monotonic()))
        seconds, work, own = (b - a for a, b in zip(self._start, self._read(), strict=True))
        place = socket.gethostname(), self._cores
        ranks = self._group.gather((place, own), "tuning")
        others = work - sum(used for where, used in ranks if where == place)
        return self._group.reduce(others > _BUSY_SHARE * seconds * len(self._cores), any, "tuning")
