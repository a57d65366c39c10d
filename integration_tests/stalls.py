"""Runs jobs/stalling.py, and signals it once its input has stalled."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from .harness import run_python

JOB = Path(__file__).parent / "jobs" / "stalling.py"
SAVED = "The work is saved"


def arguments_for(folder, ranks, options):
    launcher = ["-m", "dist_facade", "launch", "-n", ranks, "--max-restarts", 1] if ranks else []
    return [str(word) for word in (*launcher, JOB, folder, *options.split())]


def interrupt(folder, stall, ranks=0, options="", number=signal.SIGTERM, to_all=False, limit=5):
    """Returns what the job wrote. With no ranks, there is no launcher."""
    command = [sys.executable, *arguments_for(folder, ranks, options)]
    environment = os.environ | {"STALL": stall}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as job:
        try:
            output = ""
            while not output.endswith("stalled\n"):
                line = job.stderr.readline()
                assert line, output
                output += line
            time.sleep(0.5)  # Batches that were read ahead are trained on.
            family = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
            for process in family if to_all else family[:1]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
            signalled = time.monotonic()
            output += job.communicate(timeout=60)[1]  # No child holds the pipe open either.
            seconds = time.monotonic() - signalled
        finally:
            job.kill()
    print(f"{stall}: ended {seconds:.1f} s after the signal")
    assert job.returncode == 143, output
    assert output.count(f"Stopped by {number.name}") == 1, output
    assert not any(
        word in output for word in ("job failed", "stopping", "Restarting", "Traceback")
    ), output
    assert seconds < limit, output
    return output


def finish(folder, ranks=0, options=""):
    """The job itself compares its result with that of a run without checkpoints."""
    return run_python(*arguments_for(folder, ranks, options)).stderr
