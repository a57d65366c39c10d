"""The `keras-dist` command."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import click
from dist_common import Request, detect, one_of
from dist_common.launching import Hosts, plan_tasks, supervise

from ._backend import PACKAGES, choose_backend


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Run Keras 3 on any hardware, on JAX or TensorFlow."""


@main.command(
    context_settings={"allow_interspersed_args": False},
    epilog="""\b
Examples:
  keras-dist launch train.py --epochs 3
  keras-dist launch -n 4 --precision auto train.py
  keras-dist launch -n 8 --hosts node1,node2 --host-rank 0 -m my_package.train
  keras-dist launch -n 2 --ps 2 --backend tensorflow train.py""",
)
@click.option("-n", "--processes", type=click.IntRange(1), help="Processes on this host.")
@click.option("--backend", metavar="NAME", help="jax or tensorflow.")
@click.option("--device", metavar="TYPE", help="auto, cpu, gpu or tpu.")
@click.option("--devices", "num_devices", type=int, help="Devices per process.")
@click.option("--precision", metavar="POLICY", help="auto, or a Keras dtype policy.")
@click.option("--no-tune", is_flag=True, help="Run every step as stock Keras does.")
@click.option("--shard", is_flag=True, help="Spread weights over the devices (JAX).")
@click.option("--checkpoint-dir", metavar="FOLDER", help="Save progress here, and resume from it.")
@click.option("--checkpoint-every", type=float, help="The least seconds between two saves.")
@click.option("--gpu-memory-growth", is_flag=True, help="Take GPU memory on demand.")
@click.option("--timeout", type=float, help="Seconds for which a rank may be absent or silent.")
@click.option("--hosts", metavar="HOST[:PORT],...", help="All hosts, in the same order on each.")
@click.option("--host-rank", type=int, help="This host's place in --hosts, from 0.")
@click.option("--ps", type=click.IntRange(0), default=0, help="Parameter servers (TensorFlow).")
@click.option("--log-dir", type=click.Path(file_okay=False, path_type=Path), help="A log per rank.")
@click.option("--max-restarts", type=click.IntRange(0), default=0, help="Reruns after a failure.")
@click.option("-m", "--module", is_flag=True, help="SCRIPT is a module, as in `python -m`.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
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
    try:
        if not module and not Path(script).exists():
            raise ValueError(f"There is no file {script!r}. For a module, add -m before its name.")
        if backend is not None or ps:
            os.environ["KERAS_BACKEND"] = one_of("--backend", backend or "tensorflow", PACKAGES)
        if choose_backend() == "jax" and ps:
            raise ValueError("--ps needs TensorFlow. On JAX, --shard spreads a large model.")
        if host_rank is not None and hosts is None:
            raise ValueError("--host-rank was given without --hosts. Give both, or neither.")
        given = {k: v for k, v in scope_options.items() if v is not None and v is not False}
        given |= {"tune": False} if no_tune else {}
        request, facts = Request(**given), detect()
        # Without -n, a process that a scheduler started keeps the place that it was given.
        where = Hosts.of(facts.cluster) if processes else Hosts()
        where = where if hosts is None else Hosts.parse(hosts, host_rank)
        job = {"options": {name: getattr(request, name) for name in given}, "module": module}
        command = [sys.executable, "-P", "-m", "dist_facade._rank", json.dumps(job), script]
        code = supervise(
            [*command, *arguments],
            lambda: plan_tasks(processes or 1, ps, where, facts.hardware),
            log_dir,
            max_restarts,
        )
    except (ValueError, ImportError, OSError) as error:
        raise click.UsageError(str(error)) from None
    sys.exit(code)
