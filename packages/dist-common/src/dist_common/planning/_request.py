"""What the user asked for, checked and normalised before any framework starts."""

import operator
import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ..detection import Cluster
from ._location import any_folder, local_folder
from ._sizes import in_bytes

DEVICE_TYPES = ("cpu", "gpu", "tpu")
PRECISIONS = (
    "auto",
    "float32",
    "float64",
    "float16",
    "bfloat16",
    "mixed_float16",
    "mixed_bfloat16",
)
MAX_DEVICES = 256
DEFAULT_TIMEOUT = 300.0
DEFAULT_CHECKPOINT_EVERY = 120.0
MAX_TIMEOUT = 7 * 24 * 3600


@dataclass(frozen=True)
class Request:
    device: str = "auto"
    num_devices: int | None = None
    precision: str | None = None
    tune: bool = True
    shard: bool = False
    gpu_memory_growth: bool = False
    #: The name or address of a TPU that is not attached to this machine.
    tpu: str = ""
    #: Use the framework's distribution object even on one device, as the helpers gain.
    mirror_one_device: bool = False
    #: Seconds for which a rank may be absent or silent.
    timeout: float = DEFAULT_TIMEOUT
    checkpoint_dir: str | os.PathLike[str] | None = None
    #: The least number of seconds between two saves.
    checkpoint_every: float = DEFAULT_CHECKPOINT_EVERY
    profile_dir: str | os.PathLike[str] | None = None
    #: Per device. It becomes bytes.
    memory_limit: int | str | None = None
    #: Given by the user, in place of the detected one.
    cluster: Cluster | None = None
    #: Use the multi-worker strategy even in a single process.
    multi_worker: bool = False
    parameter_servers: bool = False
    #: For the variables on those servers. `...` is the default one.
    partitioner: Any = ...

    def __post_init__(self) -> None:
        normalised: dict[str, object] = {
            "device": one_of("device", self.device, ("auto", *DEVICE_TYPES))
        }
        if self.precision is not None:
            normalised["precision"] = one_of("precision", self.precision, PRECISIONS)
        if self.num_devices is not None:
            normalised["num_devices"] = _device_count(self.num_devices)
        if self.memory_limit is not None:
            normalised["memory_limit"] = in_bytes("memory_limit", self.memory_limit)
        for name in ("tune", "shard", "gpu_memory_growth"):
            if getattr(self, name) not in (True, False):
                raise ValueError(
                    f"{name}={getattr(self, name)!r} is no boolean. Pass True or False."
                )
        if not isinstance(self.timeout, int | float) or not 1 <= self.timeout <= MAX_TIMEOUT:
            raise ValueError(
                f"timeout={self.timeout!r} is out of range. Pass 1 to {MAX_TIMEOUT} seconds."
            )
        for name, folder in (("checkpoint_dir", any_folder), ("profile_dir", local_folder)):
            if getattr(self, name) is not None:
                normalised[name] = folder(name, getattr(self, name))
        if not isinstance(self.checkpoint_every, int | float) or not self.checkpoint_every >= 0:
            raise ValueError(
                f"checkpoint_every={self.checkpoint_every!r} is no duration. Pass seconds."
            )
        for name, value in normalised.items():
            object.__setattr__(self, name, value)


def one_of(setting: str, value: object, names: Collection[str]) -> str:
    """The name that `value` spells, whatever its letter case and surrounding spaces."""
    for name in names:
        if isinstance(value, str) and value.strip().lower() == name.lower():
            return name
    raise ValueError(f"{setting}={value!r} is unknown. Use one of: {', '.join(names)}.")


def _device_count(value: Any) -> int:
    whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if not whole or not 1 <= value <= MAX_DEVICES:
        raise ValueError(
            f"num_devices={value!r} is not a whole number from 1 to {MAX_DEVICES}. "
            "Pass such a number, or leave it out to use every device."
        )
    return operator.index(value)
