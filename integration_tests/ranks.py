"""Runs pytest once per rank of a local job: `python -m integration_tests.ranks 2 -m parity`.

Not through `keras-dist launch`, under which the stock models to compare with would be bound too.
"""

import sys

from dist_common import detect
from dist_common.launching import Hosts, plan_tasks, supervise

if __name__ == "__main__":
    processes, *options = sys.argv[1:]
    command = [sys.executable, "-m", "pytest", "--exitfirst", "-p", "no:cacheprovider", *options]
    sys.exit(supervise(command, lambda: plan_tasks(int(processes), 0, Hosts(), detect().hardware)))
