"""The control connection alone, with a thread for each rank: its start-up, and one round."""

import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor

from dist_common.detection import LOOPBACK, Address, Cluster, free_ports
from dist_common.ranks import TOKEN, meet

ROUNDS = 20


def measure(size):
    """Seconds to start, and seconds per round."""
    address, started = Address(LOOPBACK, free_ports(1)[0]), time.perf_counter()

    def run(rank):
        group = meet(Cluster("benchmark", rank, size, address), 120)
        group.barrier()
        joined = time.perf_counter()
        for _ in range(ROUNDS):
            assert group.reduce(rank, sum, "a round") == sum(range(size))
        ended = time.perf_counter()
        group.leave()
        return joined - started, (ended - joined) / ROUNDS

    with ThreadPoolExecutor(size) as pool:
        return next(iter(list(pool.map(run, range(size)))))


if __name__ == "__main__":
    os.environ[TOKEN] = os.urandom(16).hex()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for size in (8, 32, 128, 512):
        start, round_ = measure(size)
        print(
            f"{size:4} ranks: start-up {start:.2f} s, a round {1000 * round_:.1f} ms, "
            f"or {1e6 * round_ / size:.0f} µs per rank",
            flush=True,
        )
