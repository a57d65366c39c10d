"""The `keras-dist` command."""

import click

from ._check import check
from ._checkpoints import checkpoints
from ._doctor import doctor
from ._launch import launch


@click.group(
    commands=[launch, doctor, check, checkpoints],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="""\b
Examples:
  keras-dist doctor                      # what is here, and what is wrong with it
  keras-dist check --devices 8 train.py  # will it give the same numbers on 8 devices?
  keras-dist launch -n 4 train.py        # run it on 4 processes
  keras-dist checkpoints runs/first      # how far has it got?""",
)
def main() -> None:
    """Run Keras 3 on any hardware, on JAX or TensorFlow."""
