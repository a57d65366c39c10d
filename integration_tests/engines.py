"""Jobs under real Ray Train, torchrun and SLURM. `nox -s engines` installs them.

They listen on every interface, so the session runs in a network namespace with loopback alone.
"""

import contextlib
import getpass
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import pytest
import ray
import ray.train
from ray.cluster_utils import Cluster

from .harness import ON_TENSORFLOW, assert_close
from .jobs import elastic
from .test_jobs import _secret_outside_the_home, running  # noqa: F401

if ON_TENSORFLOW:
    from ray.train.tensorflow import TensorflowTrainer as Trainer
else:
    from ray.train.v2.jax import JaxTrainer as Trainer

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module", autouse=True)
def _cut_off():
    assert [name for name, found in psutil.net_if_stats().items() if found.isup] == ["lo"]


@pytest.fixture(autouse=True)
def _no_leaks():
    """In place of the suite's check, since the engines set variables."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="module")
def stock():
    model = elastic.build()
    history = model.fit(*elastic.data(), 16, elastic.EPOCHS, verbose=0).history
    return model.get_weights(), history["loss"][-1]


def weights_in(file):
    model = elastic.build()
    model.load_weights(file)
    return model.get_weights()


def journal(folder):
    """Each attempt's number of ranks, its chief's process, and its epochs."""
    file = folder / "journal"
    lines = map(json.loads, file.read_text().splitlines()) if file.exists() else ()
    attempts = itertools.groupby(lines, lambda line: line[1:])
    return [(*job, [line[0] for line in found]) for job, found in attempts]


def wait_for(folder, sizes, has_ended):
    """Until attempts of these sizes have run, the last for three epochs."""
    found = []
    while [size for size, *_ in found] != sizes or len(found[-1][2]) < 3:
        found = journal(folder)
        assert not has_ended(), found
        time.sleep(0.2)


def assert_continued(folder, sizes, repeats):
    """No attempt skips an epoch, or does more than `repeats` again."""
    attempts = journal(folder)
    assert [size for size, *_ in attempts] == sizes
    for (*_, earlier), (*_, later) in itertools.pairwise(attempts):
        assert 0 <= earlier[-1] + 1 - later[0] <= repeats


@pytest.fixture
def cluster():
    with tempfile.TemporaryDirectory() as folder:  # Its sockets need a short path.
        os.environ.update(RAY_TMPDIR=folder, PYTHONPATH=str(Path.cwd()))
        head = {"num_cpus": 2, "include_dashboard": False}
        found = Cluster(initialize_head=True, connect=True, head_node_args=head)
        yield found
        ray.shutdown()
        found.shutdown()


@contextlib.contextmanager
def fitting(function, folder, **scaling):
    run = ray.train.RunConfig("run", str(folder), failure_config=ray.train.FailureConfig(2))
    scaling = ray.train.ScalingConfig(**scaling)
    with ThreadPoolExecutor() as pool:
        try:
            yield pool.submit(Trainer(function, scaling_config=scaling, run_config=run).fit)
        finally:
            (folder / "hurry").touch()


def test_ray_retries_exactly_after_a_killed_worker(cluster, stock, tmp_path):
    def train():
        elastic.train(tmp_path, checkpoint_every=1)

    with fitting(train, tmp_path, num_workers=2) as job:
        wait_for(tmp_path, [2], job.done)
        while len(journal(tmp_path)[0][2]) < 12:
            time.sleep(0.2)
        os.kill(journal(tmp_path)[0][1], signal.SIGKILL)
        wait_for(tmp_path, [2, 2], job.done)
    result = job.result()
    assert journal(tmp_path)[1][2][0] > 0
    assert_close(weights_in(f"{result.checkpoint.path}/model.weights.h5"), stock[0])
    assert_close(result.metrics["loss"], stock[1])
    assert len(result.metrics_dataframe) > 1

    (unbroken := tmp_path / "unbroken").mkdir()
    with fitting(lambda: elastic.train(unbroken), unbroken, num_workers=2) as job:
        pass
    assert job.result().metrics == result.metrics
    assert_close(*(weights_in(folder / "last.weights.h5") for folder in (tmp_path, unbroken)), 0)


def test_a_script_that_reports_to_ray_finds_only_its_own_checkpoints(cluster, tmp_path):
    def train():
        elastic.train(tmp_path, checkpoint_every=0)
        return ray.train.get_checkpoint() or "none"

    with fitting(train, tmp_path, num_workers=1) as job:
        pass
    assert job.result().return_value == "none"


def test_elastic_ray_goes_from_2_to_3_to_2_workers(cluster, stock, tmp_path):
    def train():
        elastic.train(tmp_path, checkpoint_every=1)

    with fitting(train, tmp_path, num_workers=(2, 3), elastic_resize_monitor_interval_s=2) as job:
        wait_for(tmp_path, [2], job.done)
        node = cluster.add_node(num_cpus=1)
        wait_for(tmp_path, [2, 3], job.done)
        cluster.remove_node(node)
        wait_for(tmp_path, [2, 3, 2], job.done)
    assert_close(weights_in(f"{job.result().checkpoint.path}/model.weights.h5"), stock[0])
    assert journal(tmp_path)[-1][2][0] > 0


def test_elastic_torchrun_goes_from_2_to_3_to_2_workers(stock, tmp_path):
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"

    def agent(workers):
        return [
            *[sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", "--max-restarts=3"],
            *["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:29400", "--rdzv-id=elastic"],
            *["--rdzv-conf=last_call_timeout=2", "--local-addr=127.0.0.1"],
            *[f"--nproc-per-node={workers}", elastic.__file__, tmp_path],
        ]

    with running([agent(2)], stdout=None) as (first,):
        wait_for(tmp_path, [2], first.poll)
        with running([agent(1)], stdout=None) as (second,):
            wait_for(tmp_path, [2, 3], first.poll)
            second.terminate()
            second.wait(60)
        wait_for(tmp_path, [2, 3, 2], first.poll)
        (tmp_path / "hurry").touch()
        assert first.wait(120) == 0
    assert_continued(tmp_path, [2, 3, 2], repeats=0)
    assert_close(weights_in(tmp_path / "last.weights.h5"), stock[0])


@pytest.fixture
def slurm(tmp_path):
    """One node of two cores."""
    (folder := tmp_path / "slurm").mkdir()
    host = socket.gethostname().partition(".")[0]
    settings = f"""
        ClusterName=test SlurmctldHost={host}(127.0.0.1) SlurmUser={getpass.getuser()}
        AuthType=auth/none CredType=cred/none MpiDefault=none ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none SlurmdParameters=config_overrides CommunicationParameters=NoAddrCache
        StateSaveLocation={folder} SlurmdSpoolDir={folder} AuthInfo=cred_expire=5
        SlurmctldPidFile={folder}/controller.pid SlurmdPidFile={folder}/node.pid
        """.split()
    settings += [
        f"NodeName={host} NodeAddr=127.0.0.1 CPUs=2",
        "PartitionName=all Nodes=ALL Default=YES",
    ]
    (folder / "slurm.conf").write_text("\n".join(settings))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    with running([["slurmctld", "-D"], ["slurmd", "-D"]], stdout=None):
        yield
        subprocess.run(["scancel", "--me"], check=True)
        while subprocess.run(["squeue", "--noheader"], capture_output=True).stdout:
            time.sleep(0.5)


def test_slurm_requeues_a_job_at_its_time_limit(slurm, stock, tmp_path):
    manual = (Path(__file__).parents[1] / "docs" / "engines.md").read_text()
    recipe = "#!/bin/bash" + manual.partition("#!/bin/bash")[2].partition("```")[0]
    script = recipe.replace("python train.py", f"{sys.executable} {elastic.__file__} {tmp_path}")
    options = ["--nodes=1", "--ntasks-per-node=2", "--time=3", "--wait"]
    (tmp_path / "job.sh").write_text(script)
    with running([["sbatch", *options, "job.sh"]], cwd=tmp_path) as (job,):
        while len(journal(tmp_path)) < 2:
            assert job.poll() is None
            time.sleep(0.2)
        (tmp_path / "hurry").touch()
        assert job.wait(300) == 0
    assert_continued(tmp_path, [2] * len(journal(tmp_path)), repeats=0)
    assert "Stopped by SIGUSR1" in next(tmp_path.glob("slurm-*.out")).read_text()
    assert_close(weights_in(tmp_path / "last.weights.h5"), stock[0])
