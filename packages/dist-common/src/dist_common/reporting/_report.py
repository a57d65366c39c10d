"""The run report: where the time and the memory went."""

import dataclasses
import html
import json
import sys
from dataclasses import dataclass
from typing import Self

import psutil

from ..contract import Mode, Topology
from ._meter import Activity, Tally

# Below these, a share of the time says nothing about a long run.
_HINT_SHARE = 0.3
_HINT_SECONDS = 0.5
_ONE_READER = (
    " One process reads for all. To share the reading, give each process its own files, as in "
    "dist.per_process(files.shard(runtime.world_size, runtime.rank))."
)
_CALLS: dict[Mode, str] = {"train": "fit", "test": "evaluate", "predict": "predict"}


@dataclass(frozen=True)
class Seconds:
    """The parts add up to `total`."""

    total: float
    steps: float
    #: Reading input while the devices had nothing to do.
    input: float
    compiling: float
    tuning: float
    #: The steps of `evaluate`, inside `fit` or not.
    validation: float
    predicting: float
    saving: float
    #: Callbacks, the progress bar and each call's set-up.
    other: float


@dataclass(frozen=True)
class Report:
    backend: str
    #: This process's.
    devices: tuple[str, ...]
    num_replicas_in_sync: int
    world_size: int
    seconds: Seconds
    #: Rows trained on, by all devices.
    examples: int
    #: While training, without compiling, tuning, validation and saving.
    examples_per_second: float
    #: Since the process began.
    peak_host_bytes: int
    #: The same for each of `devices`. Empty on the CPU, whose memory is the host's.
    peak_device_bytes: tuple[int, ...]
    #: How the steps of "fit", "evaluate" and "predict" ran.
    choices: dict[str, str]
    hints: tuple[str, ...]

    @classmethod
    def of(cls, tally: Tally, backend: str, topology: Topology) -> Self:
        def spent(*activities: Activity, mode: Mode | None = None) -> float:
            return sum(
                seconds
                for (during, activity), seconds in tally.seconds.items()
                if activity in activities and mode in (None, during)
            )

        seconds = Seconds(
            total=sum(tally.seconds.values()),
            steps=spent("running", mode="train"),
            input=spent("input"),
            compiling=spent("compiling"),
            tuning=spent("tuning"),
            validation=spent("running", mode="test"),
            predicting=spent("running", mode="predict"),
            saving=spent("saving"),
            other=spent("other"),
        )
        training = spent("running", "input", "other", mode="train")
        devices = topology.device_stats()
        return cls(
            backend=backend,
            devices=tuple(device.name for device in devices),
            num_replicas_in_sync=topology.num_replicas,
            world_size=topology.group.size,
            seconds=seconds,
            examples=tally.examples,
            examples_per_second=tally.examples / training if training else 0.0,
            peak_host_bytes=_peak_host_bytes(),
            peak_device_bytes=tuple(d.peak_bytes for d in devices if d.peak_bytes is not None),
            choices={_CALLS[mode]: choice for mode, choice in tally.choices.items()},
            hints=_hints(seconds, tally.has_one_reader),
        )

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2)

    def _rows(self) -> list[tuple[str, str]]:
        parts = dataclasses.asdict(self.seconds)
        total = parts.pop("total")
        shares = [f"{name} {s / total:.0%}" for name, s in parts.items() if s > total / 200]
        place = f"{self.backend}, {self.num_replicas_in_sync} x {self.devices[0]}"
        memory = f"{self.peak_host_bytes / 1e6:,.0f} MB on the host"
        if self.peak_device_bytes:
            memory += f", {max(self.peak_device_bytes) / 1e6:,.0f} MB on the fullest device"
        speed = f"{self.examples_per_second:,.0f} examples/s"
        return [
            ("devices", place + f", {self.world_size} processes" * (self.world_size > 1)),
            ("time", f"{total:.1f} s: {', '.join(shares)}"),
            *[("speed", f"{speed} over {self.examples:,} examples")] * bool(self.examples),
            ("peak memory", memory),
            *self.choices.items(),
            *(("hint", hint) for hint in self.hints),
        ]

    def __str__(self) -> str:
        return "\n".join(f"  {name:12}{text}" for name, text in self._rows())

    def _repr_html_(self) -> str:
        row = '<tr><th>{}</th><td style="text-align:left">{}</td></tr>'
        rows = "".join(row.format(*map(html.escape, cells)) for cells in self._rows())
        return f"<table>{rows}</table>"


def _hints(seconds: Seconds, has_one_reader: bool) -> tuple[str, ...]:
    recurring = seconds.total - seconds.compiling - seconds.tuning

    def share_if_large(part: float) -> float:
        return part / recurring if part > max(_HINT_SECONDS, _HINT_SHARE * recurring) else 0

    hints = []
    if share := share_if_large(seconds.input):
        hints.append(
            f"Input is the limit: the devices waited for it {share:.0%} of the time. Cache the "
            "preprocessing, or read in parallel (tf.data's prefetch, PyDataset's workers)."
            + _ONE_READER
            * has_one_reader
        )
    if share := share_if_large(seconds.other):
        hints.append(
            f"Callbacks and set-up took {share:.0%} of the time, with the devices idle. "
            "Move work from batch hooks to epoch hooks."
        )
    return tuple(hints)


def _peak_host_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
