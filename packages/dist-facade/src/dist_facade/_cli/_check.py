"""`keras-dist check`."""

import dataclasses
import sys
from typing import Any, NoReturn

import click
from dist_common.planning import Request
from dist_common.tools.check import Comparison, Run, run_and_compare, run_and_fit

from .._backend import choose_backend
from . import _options
from ._tables import show_table, size_text

_DEFAULT_DEVICES = 8
_MAX_STEPS = 100
_MAX_NAMES = 6
_OUTCOMES = {
    "same": ("Same numbers.", "green", 0),
    "random": ("No fault found.", "yellow", 0),
    "differs": ("Different numbers.", "red", 1),
    "fits": ("It fits.", "green", 0),
    "too large": ("No fit.", "red", 1),
    "not finite": ("No numbers to compare.", "red", 1),
}


@click.command(
    context_settings={"allow_interspersed_args": False},
    epilog="""\b
Examples:
  keras-dist check train.py --data small.csv
  keras-dist check --devices 4 --shard train.py
  keras-dist check --devices 8 --memory-limit 16GB train.py
  keras-dist check -n 2 --devices 2 -m my_package.train""",
)
@click.option("-n", "--processes", type=click.IntRange(1), default=1, help="Local processes.")
@click.option("--devices", "num_devices", type=int, help="Per process: 8 in one, else 1.")
@_options.backend_option
@_options.precision_option
@_options.shard_option
@_options.memory_option
@click.option("--steps", type=click.IntRange(1, _MAX_STEPS), default=3, help="How many to compare.")
@_options.script_arguments
def check(
    script: str,
    arguments: tuple[str, ...],
    module: bool,
    processes: int,
    backend: str | None,
    steps: int,
    **scope_options: Any,
) -> None:
    """Rehearse a script on virtual devices, and compare with one device.

    The script runs up to its first `fit`, without changing your files. Exits with 1 if it fails,
    or if the numbers differ. With --memory-limit, it tells instead whether the first batch fits
    such devices, and how. Everything after SCRIPT is passed to the script.
    """
    with _options.as_usage_errors():
        command = _options.script_runner(script, arguments, module)
        _options.use_backend(backend)
        can_shard = choose_backend() == "jax"
        given = _options.given(scope_options)
        given.setdefault("num_devices", 1 if processes > 1 else _DEFAULT_DEVICES)
        request = Request(**given)
        options = {name: getattr(request, name) for name in given}

        def start(options: dict[str, Any], run: Run) -> list[str]:
            return command(options=options, check=dataclasses.asdict(run))

        try:
            if request.memory_limit:
                fitting = run_and_fit(start, processes, options, can_shard)
                _end("fits" if fitting.fits else "too large", fitting.message)
            comparison = run_and_compare(start, processes, options, steps)
        except RuntimeError as error:
            raise click.ClickException(str(error)) from None
    _show(comparison)
    _end(comparison.outcome, comparison.message)


def _end(outcome: str, message: str) -> NoReturn:
    headline, colour, code = _OUTCOMES[outcome]
    click.echo(f"\n{click.style(headline, fg=colour, bold=True)} {message}")
    sys.exit(code)


def _show(comparison: Comparison) -> None:
    runs = comparison.reference, comparison.candidate
    memories = [dataclasses.asdict(run.memory) for run in runs]
    for memory in memories:
        memory["in all"] = sum(filter(None, memory.values()))
    rows = [(name, *(size_text(memory[name]) for memory in memories)) for name in memories[0]]
    show_table(rows, ["Memory per device", *(run.runtime for run in runs)])
    click.echo(f"\nRows in each step: {', '.join(map(str, comparison.candidate.rows))}")
    if names := comparison.candidate.held_still:
        more = f" and {len(names) - _MAX_NAMES} more" * (len(names) > _MAX_NAMES)
        click.echo(f"Random, and held still to compare: {', '.join(names[:_MAX_NAMES])}{more}")
