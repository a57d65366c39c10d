"""Runs the script twice: on the topology under test, and then on one device with the same data."""

import dataclasses
import pickle
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from ...detection import detect_hardware
from ...log import logger
from ..launch import Hosts, plan_tasks, supervise
from ._comparison import Comparison, compare
from ._findings import Findings, Fitting, Run
from ._sandbox import Sandbox

# These replace whatever the script asks for.
_ON_THE_CPU = {
    "device": "cpu",
    "tpu": "",
    "cluster": None,
    "tune": False,
    "checkpoint_dir": None,
    "profile_dir": None,
    "gpu_memory_growth": False,
}
_ALONE = {"num_devices": 1, "shard": False, "mirror_one_device": False, "multi_worker": False}
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    "KERAS_DIST_RANK": "0",
    "KERAS_DIST_WORLD_SIZE": "1",
    "MPLBACKEND": "agg",  # A window would wait to be closed.
}
_SHOWN_LINES = 40


def run_and_compare(
    command: Callable[[dict[str, Any], Run], Sequence[str]],
    processes: int,
    options: dict[str, Any],
    steps: int,
) -> Comparison:
    """`command` starts one process of a run, in a scope with the given options."""
    with tempfile.TemporaryDirectory(prefix="keras-dist-check-") as folder:

        def run_on(processes: int, options: dict[str, Any], is_reference: bool) -> Findings:
            run = Run(folder, is_reference, steps)
            count = processes * options["num_devices"]
            where = f"{count} devices" if count > 1 else "one device"
            logger.info("Running the script's first %d steps on %s.", steps, where)
            _run(command(_ON_THE_CPU | options, run), processes, run, where)
            findings: Findings = pickle.loads(run.findings_file.read_bytes())
            if findings.replicas != count:
                raise RuntimeError(
                    f"The script was to run on {where}, but a strategy or distribution of its own "
                    f"has {findings.replicas} replicas. Use dist.scope() in its place, or none."
                )
            return findings

        return compare(run_on(processes, options, False), run_on(1, options | _ALONE, True))


def run_and_fit(
    command: Callable[[dict[str, Any], Run], Sequence[str]],
    processes: int,
    options: dict[str, Any],
    can_shard: bool,
) -> Fitting:
    with tempfile.TemporaryDirectory(prefix="keras-dist-check-") as folder:
        run = Run(folder, False, 1, "sharded" if options.get("shard") else "whole")
        where = f"{processes * options['num_devices']} devices"
        # Sharded, the virtual devices hold the state once between them.
        _run(command(_ON_THE_CPU | {"shard": can_shard} | options, run), processes, run, where)
        fitting: Fitting = pickle.loads(run.findings_file.read_bytes())
        return fitting


def _run(command: Sequence[str], processes: int, run: Run, where: str) -> None:
    (scratch := run.own_folder / "tmp").mkdir(parents=True)
    shared = _ENVIRONMENT | {"TMPDIR": str(scratch)}
    tasks = [
        dataclasses.replace(task, shown=False, silent=True, environment=shared | task.environment)
        for task in plan_tasks(processes, 0, Hosts(), detect_hardware())
    ]
    try:
        code = supervise(command, lambda: tasks, log_dir=run.own_folder)
    finally:
        Sandbox(run.own_folder).remove_strays()
    if code:
        output = (run.own_folder / "rank-0.log").read_text(errors="replace").splitlines()
        headline = f"The script failed on {where}, with exit code {code}. Its last words:"
        raise RuntimeError("\n".join([headline, *output[-_SHOWN_LINES:]]))
    if not run.findings_file.exists():
        raise RuntimeError(
            "The script ended without calling fit or train_on_batch, so there is nothing to "
            "compare. Give it the arguments that make it train."
        )


def enter(run: Run) -> Callable[[], None]:
    """In the script's process, before the script. Returns what to call once Keras is imported."""
    sandbox = Sandbox(run.own_folder)
    sandbox.enter()

    def take_over() -> None:
        from ._takeover import install

        install(run, sandbox)

    return take_over
