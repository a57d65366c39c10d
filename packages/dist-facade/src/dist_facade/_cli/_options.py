"""What the commands take in common."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
from dist_common.planning import one_of

from .._backend import PACKAGES

backend_option = click.option("--backend", metavar="NAME", help="jax or tensorflow.")
device_option = click.option("--device", metavar="TYPE", help="auto, cpu, gpu or tpu.")
devices_option = click.option("--devices", "num_devices", type=int, help="Devices per process.")
precision_option = click.option("--precision", metavar="POLICY", help="auto, or a dtype policy.")
shard_option = click.option("--shard", is_flag=True, help="Spread weights over the devices (JAX).")
memory_option = click.option("--memory-limit", metavar="SIZE", help="Per device, such as 16GB.")


def script_arguments(command: Callable[..., None]) -> Callable[..., None]:
    command = click.argument("arguments", nargs=-1, type=click.UNPROCESSED)(command)
    command = click.argument("script")(command)
    module_help = "SCRIPT is a module, as in `python -m`."
    return click.option("-m", "--module", is_flag=True, help=module_help)(command)


@contextlib.contextmanager
def as_usage_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, ImportError, OSError) as error:
        raise click.UsageError(str(error)) from None


def use_backend(name: str | None) -> None:
    if name is not None:
        os.environ["KERAS_BACKEND"] = one_of("--backend", name, PACKAGES)


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: v for name, v in options.items() if v is not None and v is not False}


def script_runner(script: str, arguments: Sequence[str], module: bool) -> Callable[..., list[str]]:
    """What gives the command for one process, from the fields of its job."""
    if not module and not Path(script).exists():
        raise ValueError(f"There is no file {script!r}. For a module, add -m before its name.")
    python = [sys.executable, "-P", "-m", "dist_facade._rank"]
    return lambda **job: [*python, json.dumps(job | {"module": module}), script, *arguments]
