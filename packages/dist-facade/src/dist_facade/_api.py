"""`scope` and its companions."""

import os
from contextlib import AbstractContextManager
from typing import TypeVar

from dist_common.detection import Facts
from dist_common.detection import detect as detect_facts
from dist_common.per_process import PerProcess
from dist_common.planning import Request, any_folder
from dist_common.reporting import Report as Report
from dist_common.runtime import Runtime

from ._backend import choose_backend, manager

ModelT = TypeVar("ModelT")


def scope(
    device: str = "auto",
    *,
    num_devices: int | None = None,
    precision: str | None = None,
    tune: bool = True,
    shard: bool = False,
    memory_limit: int | str | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: float = Request.checkpoint_every,
    profile_dir: str | os.PathLike[str] | None = None,
    gpu_memory_growth: bool = False,
    timeout: float = Request.timeout,
) -> AbstractContextManager[Runtime]:
    """Runs the models that are built, loaded or compiled inside on the best hardware here.

    They stay bound after the block. `batch_size` remains the global batch.

    Args:
        device: "auto", "cpu", "gpu" or "tpu". "auto" prefers a TPU, then GPUs, then the CPU.
        num_devices: How many of this process's devices to use; all by default. On the CPU, the
            first scope makes that many virtual ones.
        precision: None leaves Keras's dtype policy alone. "auto" or a policy name holds for
            the block.
        tune: Whether to time faster ways of running each step, and use the winner.
        shard: Spread weights and optimizer state over the devices (JAX only).
        memory_limit: What a step may take on each device, in bytes or as "12GB"; by default what
            is free. A batch that needs more is computed in pieces, with the same numbers.
        checkpoint_dir: Where `fit` saves its progress, and continues from when run again.
        checkpoint_every: The least number of seconds between two saves.
        profile_dir: Where to write the backend's own trace of a few steps.
        gpu_memory_growth: Take GPU memory as it is needed, instead of all at the start.
        timeout: Seconds for which another rank may be absent or silent before the job ends.
    """
    request = Request(
        device,
        num_devices,
        precision,
        tune,
        shard,
        gpu_memory_growth,
        timeout=timeout,
        checkpoint_dir=checkpoint_dir,
        checkpoint_every=checkpoint_every,
        profile_dir=profile_dir,
        memory_limit=memory_limit,
    )
    return manager().runtime_for(request).scope()


def runtime() -> Runtime:
    """The runtime of the open scope; outside one, the latest, or else the one `scope()` picks."""
    return manager().current()


def prepare(model: ModelT) -> ModelT:
    """Binds a model made elsewhere to `runtime()`, with its weights and optimizer state."""
    current = runtime()
    from dist_common.runtime import binding  # Imports Keras, so the backend is chosen first.

    binding.bind(model, current)
    return model


def restore(model: ModelT, folder: str | os.PathLike[str], *, run: str | None = None) -> ModelT:
    """Loads a checkpoint into a built model without training, on any topology and backend.

    Args:
        model: It gets the weights, and its optimizer's state if that is of the same kind.
        folder: A `checkpoint_dir`.
        run: A name from `keras-dist checkpoints`. By default, the latest run that fits the model.
    """
    location = any_folder("folder", folder)
    choose_backend()
    from dist_common.runtime import binding  # Imports Keras, so the backend is chosen first.

    binding.restore(model, location, run)
    return model


def per_process(data: object) -> PerProcess:
    """Declares that each process reads its own part of the data. All other input is global."""
    return PerProcess(data)


def detect() -> Facts:
    """Frozen facts about this machine and its cluster, found without a framework or the network."""
    return detect_facts()
