"""What one run of the script is told, and what it observed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

Array: TypeAlias = Any
Kind: TypeAlias = Literal["weight", "statistic", "optimizer"]


@dataclass(frozen=True)
class Run:
    """What each of the script's processes is told."""

    #: Private to the user, and removed afterwards.
    folder: str
    is_reference: bool
    steps: int
    #: If it only plans the memory, whether the user has asked for `shard`.
    fitting: Literal["whole", "sharded"] | None = None

    @property
    def start_file(self) -> Path:
        """The weights and batches that both runs start from."""
        return Path(self.folder, "start")

    @property
    def own_folder(self) -> Path:
        return Path(self.folder, "reference" if self.is_reference else "candidate")

    @property
    def findings_file(self) -> Path:
        return self.own_folder / "findings"


@dataclass(frozen=True)
class Fitting:
    fits: bool
    message: str


@dataclass(frozen=True)
class Trial:
    #: In the order of their calls: each layer's name, and a few numbers for each row it gave.
    layers: dict[int, tuple[str, Array]]
    #: Per step.
    logs: list[dict[str, Array]]
    #: Per step, for each variable, a sample of how far it has moved from the start.
    moves: list[list[Array]]


@dataclass(frozen=True)
class Memory:
    """Bytes on each device."""

    weights: int
    optimizer: int
    gradients: int
    batch: int
    #: An estimate, from the shapes of the layers' outputs. None if the model cannot be called.
    activations: int | None


@dataclass(frozen=True)
class Findings:
    backend: str
    runtime: str
    replicas: int
    loss_name: str
    #: Of each step's global batch.
    rows: list[int]
    variables: list[tuple[str, Kind]]
    memory: Memory
    #: The layers whose random draws were replaced by constants.
    held_still: list[str]
    trial: Trial
    #: On one device only: the same again, which differs where something is random.
    repeated: Trial | None = None
    #: On one device only: from weights that are off by a rounding error.
    jiggled: Trial | None = None
