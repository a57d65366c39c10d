"""Seeded faults at random moments of a two-process job. After each, the job resumes exactly."""

import itertools
import json
import random
import time
import zipfile
from collections import Counter

import fsspec
import psutil
import pytest

from . import servers
from .harness import run_python
from .test_jobs import JOBS, LAUNCH

TIMEOUT = 5
KINDS, PLACES = (
    ("kill", "terminate", "freeze", "raise"),
    ("steps", "validation", "save", "start-up"),
)


@pytest.fixture
def storage(request, tmp_path):
    """The job's checkpoint folder, and a file system that sees it."""
    if scheme := request.config.getoption("storage"):
        with servers.serving(scheme) as server:
            yield server.new_folder(), server.files
    else:
        yield tmp_path / "run", fsspec.filesystem("file")


@pytest.mark.fresh_process
@pytest.mark.timeout(0)
def test_every_fault_ends_the_job_and_the_next_run_is_exact(request, storage, tmp_path):
    run, files = storage
    count, shard = request.config.getoption("faults"), request.config.getoption("shard")

    def launch(folder, epochs, fault=None):
        options = ["-n", 2, "--device", "cpu", "--checkpoint-dir", folder, "--checkpoint-every", 0]
        options += ["--shard"] * shard
        # A rank's late arrival counts against the timeout too, so it is short only where needed.
        options += ["--timeout", TIMEOUT] if fault and fault["kind"] == "freeze" else []
        environment = {"FAULT": json.dumps(fault or {}), "CHAOS": str(tmp_path)}
        script = [JOBS / "under_fire.py", epochs]
        finished = run_python(
            *LAUNCH, *options, *script, cwd=tmp_path, env=environment, check=not fault
        )
        lines = [
            line.split()[1:] for line in finished.stdout.splitlines() if line.startswith("epoch ")
        ]
        return finished, {int(epoch): digest for epoch, digest in lines}

    rng, logged, slowest = random.Random(0), [], Counter()
    # Every kind within any four faults, and every kind in every place within sixteen.
    schedule = itertools.cycle((KINDS[i % 4], PLACES[(i + i // 4) % 4]) for i in range(16))
    epochs = 30 + 12 * count
    reference = launch("uninterrupted", epochs)[1]
    for kind, place in itertools.islice(schedule, count):
        rank = 0 if place == "save" and not shard else rng.randrange(2)
        fault = {"kind": kind, "place": place, "rank": rank, "moment": rng.random()}
        finished, digests = launch(run, epochs, fault)
        seconds = time.time() - float((tmp_path / "struck").read_text())
        (tmp_path / "struck").unlink()
        slowest[kind] = max(slowest[kind], seconds)
        assert finished.returncode, fault
        assert kind != "terminate" or finished.returncode == 143, finished.stderr
        if kind != "terminate" and (kind, place) != ("freeze", "start-up"):
            assert f"rank {rank}" in finished.stderr.splitlines()[-1], (fault, finished.stderr)
        logged += digests.items()
        assert "is damaged" not in finished.stderr, fault
        assert all(reference[epoch] == digest for epoch, digest in digests.items()), fault
        for path in files.glob(f"{run}/*.ckpt"):
            with files.open(path) as file, zipfile.ZipFile(file) as archive:
                assert archive.testzip() is None
        environments = (p.info["environ"] or {} for p in psutil.process_iter(["environ"]))
        assert not any(found.get("CHAOS") == str(tmp_path) for found in environments)
    last = launch(run, epochs)[1]
    assert last[epochs - 1] == reference[epochs - 1]
    assert min(last) > 0
    assert any(files.glob(f"{run}/*.shards")) == shard
    print(f"{count} faults, {len(logged)} epochs checked; most seconds to end: {dict(slowest)}")
