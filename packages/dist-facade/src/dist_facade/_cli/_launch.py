"""`keras-dist launch`."""

import os
import sys
from pathlib import Path
from typing import Any

import click
from dist_common.checkpoints.storage import find_job_seed, keep_job_seed
from dist_common.detection import Cluster, Facts, detect
from dist_common.planning import Request
from dist_common.ranks import check_one_rank_per_tpu
from dist_common.tools.launch import Hosts, plan_tasks, supervise

from .._backend import choose_backend
from . import _options


@click.command(
    context_settings={"allow_interspersed_args": False},
    epilog="""\b
Examples:
  keras-dist launch train.py --epochs 3
  keras-dist launch -n 4 --precision auto train.py
  keras-dist launch -n 8 --hosts node1,node2 --host-rank 0 -m my_package.train
  keras-dist launch -n 2 --ps 2 --backend tensorflow train.py""",
)
@click.option("-n", "--processes", type=click.IntRange(1), help="Processes on this host.")
@_options.backend_option
@_options.device_option
@_options.devices_option
@_options.precision_option
@click.option("--no-tune", is_flag=True, help="Run every step as stock Keras does.")
@_options.shard_option
@_options.memory_option
@click.option("--checkpoint-dir", metavar="FOLDER", help="Save and resume here; also s3://, gs://.")
@click.option("--checkpoint-every", type=float, help="The least seconds between two saves.")
@click.option("--profile-dir", metavar="FOLDER", help="Write a trace of a few steps here.")
@click.option("--gpu-memory-growth", is_flag=True, help="Take GPU memory on demand.")
@click.option("--timeout", type=float, help="Seconds for which a rank may be absent or silent.")
@click.option("--hosts", metavar="HOST[:PORT],...", help="All hosts, in the same order on each.")
@click.option("--host-rank", type=int, help="This host's place in --hosts, from 0.")
@click.option("--ps", type=click.IntRange(0), default=0, help="Parameter servers (TensorFlow).")
@click.option("--log-dir", type=click.Path(file_okay=False, path_type=Path), help="A log per rank.")
@click.option("--max-restarts", type=click.IntRange(0), default=0, help="Reruns after a failure.")
@_options.script_arguments
def launch(
    script: str,
    arguments: tuple[str, ...],
    module: bool,
    processes: int | None,
    backend: str | None,
    hosts: str | None,
    host_rank: int | None,
    ps: int,
    log_dir: Path | None,
    max_restarts: int,
    no_tune: bool,
    **scope_options: Any,
) -> None:
    """Run a Keras script inside a scope, on one process or many.

    The script needs no change. Everything after SCRIPT is passed to it.
    """
    with _options.as_usage_errors():
        command = _options.script_runner(script, arguments, module)
        _options.use_backend("tensorflow" if backend is None and ps else backend)
        if choose_backend() == "jax" and ps:
            raise ValueError("--ps needs TensorFlow. On JAX, --shard spreads a large model.")
        if host_rank is not None and hosts is None:
            raise ValueError("--host-rank was given without --hosts. Give both, or neither.")
        given = _options.given(scope_options)
        given |= {"tune": False} if no_tune else {}
        request, facts = Request(**given), detect()
        if (processes or 1) > 1 or ps:
            _check_can_divide(facts, request, (processes or 1) + ps, hosts is not None)
        # Without -n, a process that a scheduler started keeps the place that it was given.
        where = Hosts.of(facts.cluster) if processes else Hosts()
        where = where if hosts is None else Hosts.parse(hosts, host_rank)
        seed = _job_seed(request, not where.rank if hosts else _is_chief(facts.cluster))
        code = supervise(
            command(options={name: getattr(request, name) for name in given}, seed=seed),
            lambda: plan_tasks(processes or 1, ps, where, facts.hardware),
            log_dir,
            max_restarts,
        )
    sys.exit(code)


def _check_can_divide(facts: Facts, request: Request, processes: int, has_hosts: bool) -> None:
    if facts.hardware.tpu and request.device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"  # JAX would open the chips all the same.
    check_one_rank_per_tpu(processes, facts.hardware)
    # The ranks are given a cluster of their own, so they would not notice.
    if facts.cluster.obstacle and not has_hosts:
        raise ValueError(facts.cluster.obstacle)


def _is_chief(cluster: Cluster) -> bool:
    """Every task of a parameter-server job has rank 0, and so has an evaluator."""
    chiefs = ("chief",) if cluster.has_parameter_servers else ("chief", "worker")
    return cluster.rank == 0 and cluster.task[0] in chiefs


def _job_seed(request: Request, is_chiefs_host: bool) -> int | None:
    if request.checkpoint_dir is None:
        return None
    try:
        return (keep_job_seed if is_chiefs_host else find_job_seed)(str(request.checkpoint_dir))
    except RuntimeError as error:
        raise click.ClickException(str(error)) from None
