"""The decision: a pure function from the request and the facts to a plan."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..detection import Hardware
from ._precision import automatic_policy
from ._request import Request


@dataclass(frozen=True)
class Inventory:
    """What the started framework can use in this process."""

    counts: Mapping[str, int]
    #: Per accelerator type, why the framework would not see one that exists, and the fix.
    obstacles: Mapping[str, str] = field(default_factory=dict)
    #: How many processes train together.
    world_size: int = 1
    #: The least compute capability among all their GPUs, if there are several processes.
    oldest_gpu: tuple[int, int] | None = None


@dataclass(frozen=True)
class Placement:
    """Where a model's state lives."""

    device_type: str
    #: In this process.
    num_devices: int
    shard: bool = False
    #: Whether the framework's distribution object is needed.
    distributed: bool = False
    multi_worker: bool = False

    def __str__(self) -> str:
        return f"{self.num_devices} {self.device_type.upper()}{' (sharded)' * self.shard}"


@dataclass(frozen=True)
class Plan:
    placement: Placement
    policy: str | None = None
    tune: bool = True
    #: An absolute path, or an address in an object store.
    checkpoint_dir: str | None = None
    checkpoint_every: float = Request.checkpoint_every
    profile_dir: Path | None = None
    #: Bytes per device, in place of what it has free.
    memory_limit: int | None = None
    #: Accelerators that are present and go unused, each with its cause.
    notices: tuple[str, ...] = field(default=(), compare=False)


def decide(request: Request, hardware: Hardware, inventory: Inventory) -> Plan:
    device_type = request.device
    notices = []
    if device_type == "auto":
        for device_type in ("tpu", "gpu", "cpu"):
            if inventory.counts.get(device_type):
                break
            if obstacle := _obstacle(device_type, hardware, inventory):
                notices.append(f"Not using the {device_type.upper()}: {obstacle}.")
    available = inventory.counts.get(device_type, 0)
    if not available:
        raise RuntimeError(_absent(device_type, hardware, inventory))
    num_devices = request.num_devices or available
    if num_devices > available:
        raise RuntimeError(_too_few(num_devices, device_type, available))
    policy = request.precision
    if policy == "auto":
        own = min((gpu.compute_capability for gpu in hardware.gpus[:num_devices]), default=None)
        policy = automatic_policy(device_type, inventory.oldest_gpu or own)
    multi_worker = request.multi_worker or inventory.world_size > 1
    distributed = (
        num_devices > 1 or device_type == "tpu" or request.mirror_one_device or multi_worker
    )
    placement = Placement(device_type, num_devices, request.shard, distributed, multi_worker)
    checkpoints = None if request.checkpoint_dir is None else str(request.checkpoint_dir)
    profiles = None if request.profile_dir is None else Path(request.profile_dir)
    every, limit = request.checkpoint_every, int(request.memory_limit or 0) or None
    return Plan(
        placement, policy, request.tune, checkpoints, every, profiles, limit, tuple(notices)
    )


def _obstacle(device_type: str, hardware: Hardware, inventory: Inventory) -> str | None:
    """Why an accelerator that exists cannot be used; None where there is none."""
    if device_type == "gpu" and not hardware.gpus:
        return hardware.gpu_problem
    if device_type == "gpu":
        present = f"{len(hardware.gpus)} x {hardware.gpus[0].name}"
    elif hardware.tpu:
        present = f"{hardware.tpu.chips} TPU {hardware.tpu.generation} chips"
    else:
        return None
    return f"this machine has {present}, but {inventory.obstacles[device_type]}"


def _absent(device_type: str, hardware: Hardware, inventory: Inventory) -> str:
    asked = f"A {device_type.upper()} was requested"
    if obstacle := _obstacle(device_type, hardware, inventory):
        return f"{asked} and none is usable: {obstacle}."
    found = ", ".join(f"{n} {kind.upper()}" for kind, n in inventory.counts.items() if n)
    return f"{asked}, but this machine has none (found: {found}). Use device='auto' to run here."


def _too_few(wanted: int, device_type: str, available: int) -> str:
    if device_type == "cpu":
        return (
            f"{wanted} CPU devices were requested, but the framework has already started with "
            f"{available}, and virtual devices can only be made before that. Make "
            f"`dist.scope(num_devices={wanted})` come before any other scope, tensor or model "
            "(in a notebook, restart the kernel)."
        )
    return (
        f"{wanted} {device_type.upper()}s were requested, but only {available} can be used here. "
        f"Ask for {available} or fewer, or rehearse with device='cpu', num_devices={wanted}."
    )
