"""Runs pytest once per rank of a local job: `python -m integration_tests.ranks 2 -m parity`.

Not through `keras-dist launch`, under which the stock models to compare with would be bound too.
"""

import dataclasses
import sys
import tempfile
from pathlib import Path

from dist_common.detection import detect
from dist_common.tools.launch import Hosts, plan_tasks, supervise

if __name__ == "__main__":
    processes, *options = sys.argv[1:]
    command = [sys.executable, "-m", "pytest", "--exitfirst", "-p", "no:cacheprovider", *options]
    with tempfile.TemporaryDirectory() as logs, tempfile.TemporaryDirectory() as scratch:
        tasks = [
            # In a shared folder, each pytest would clear up the others' files as it ends.
            dataclasses.replace(
                task,
                environment={
                    **task.environment,
                    "PYTEST_DEBUG_TEMPROOT": tempfile.mkdtemp(dir=scratch),
                },
            )
            for task in plan_tasks(int(processes), 0, Hosts(), detect().hardware)
        ]
        code = supervise(command, lambda: tasks, Path(logs))
        # A test may fail on one rank alone, and only the chief's report has been shown.
        for log in sorted(Path(logs).iterdir())[1:] if code else ():
            print(f"--- {log.stem} ---\n{log.read_text()[-8000:]}")
    sys.exit(code)
