"""What a backend supplies. Everything else is written once, in this package.

It must implement the abstract methods of `Backend`, `Topology` and `Executor`. `TunableExecutor`,
`FrugalExecutor`, `Sharding` and `Strategies` are optional.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .detection import Cluster, Hardware
from .planning import Inventory, Placement, Request
from .ranks import ProcessGroup

Mode: TypeAlias = Literal["train", "test", "predict"]
Model: TypeAlias = Any
#: Arrays nested in tuples, lists and dicts, as Keras takes and returns them.
Tree: TypeAlias = Any
Rows: TypeAlias = NDArray[np.integer[Any]]
#: A block of an array.
Region: TypeAlias = tuple[slice, ...]
STEPS_DONE = "keras-dist steps done"


@dataclass(frozen=True)
class Way:
    """How a step saves memory. All ways give the same numbers, up to rounding."""

    #: How many rows each device computes at a time. 0 is all of its own.
    rows: int = 0
    #: How often activations are dropped and computed again.
    recomputes: int = 0
    #: 1 spreads the optimizer's state over the devices, and 2 the weights as well.
    spread: int = 0

    def __str__(self) -> str:
        parts = [f"in pieces of {self.rows} row{'s' * (self.rows > 1)}"] * bool(self.rows)
        parts += ["with its layers recomputed"] * bool(self.recomputes)
        state = "the optimizer's state" + " and the weights" * (self.spread > 1)
        parts += [f"with {state} sharded"] * bool(self.spread)
        return ", ".join(parts) or "in one piece"


class Need(NamedTuple):
    #: The bytes on each device, and those of them that hold the state and the batch.
    peak: int
    fixed: int
    #: In any unit.
    work: float


@dataclass(frozen=True)
class Recipe:
    """One way to run a step. All recipes give the same numbers, up to rounding."""

    #: Many steps in one call, by a compiled loop.
    fused: bool
    xla: bool
    #: Names of the backend's own changes to how the step is computed.
    rewrites: tuple[str, ...] = ()
    #: The share of a step that the rewrites may save.
    gain: float = field(default=0.0, compare=False, repr=False)
    way: Way = Way()
    #: Whether a block ends after a step whose loss is not finite. Its logs then have `STEPS_DONE`.
    stops_at_nan: bool = False

    def __str__(self) -> str:
        steps = "many steps in one call" if self.fused else "one step at a time"
        way = [str(self.way)] * (self.way != Way())
        return ", ".join([steps, "XLA" if self.xla else "no XLA", *self.rewrites, *way])


@dataclass(frozen=True)
class Block:
    """Up to a fixed number of equal-shaped batches, so one compiled loop serves any count.

    Batch `i` is `data[i]`, or `data[rows[i]]` where the whole table is on the device.
    Entries from `count` on are padding.
    """

    data: Tree
    count: int
    rows: Rows | None = None


class LocalBatch(NamedTuple):
    """This process's rows of a global batch. Every other process has as many.

    It is a nest of arrays too, so the data of a block may be one.
    """

    batch: Tree


def own_rows(batch: Tree | LocalBatch) -> Tree:
    return batch.batch if isinstance(batch, LocalBatch) else batch


@dataclass(frozen=True)
class DeviceStats:
    #: What it is, not where.
    name: str
    #: The most that has been in use. None on the CPU, whose memory is the host's.
    peak_bytes: int | None = None
    #: The most that this process can get.
    limit_bytes: int = 0
    used_bytes: int = 0


def is_out_of_memory(error: BaseException) -> bool:
    # The last is how a failed copy to a GPU may be reported.
    signs = "ResourceExhausted", "RESOURCE_EXHAUSTED", "Dst tensor is not initialized"
    return any(sign in f"{type(error).__name__} {error}" for sign in signs)


class Executor(ABC):
    """Runs one model's own `train_step`, `test_step` or `predict_step` on global batches.

    A result is the last step's logs, or the outputs when predicting. It may still be
    in the making until it is given to `fetch`.
    """

    #: Changes whenever a call has had to trace or compile.
    compilations = 0
    #: Is entered around each trace of the step.
    while_tracing: Callable[[], AbstractContextManager[None]] = nullcontext

    def __init__(self, model: Model, mode: Mode, topology: "Topology") -> None:
        self._model, self._mode, self._topology = model, mode, topology

    @abstractmethod
    def begin(self, peek: Callable[[], Tree]) -> None:
        """Readies the model for a call, before its callbacks start. `peek` reads a first batch."""

    @abstractmethod
    def run_batch(self, batch: Tree | LocalBatch, recipe: Recipe) -> Any: ...

    @abstractmethod
    def fetch(self, result: Any) -> Tree:
        """Waits for a result and brings it to the host."""

    @abstractmethod
    def sync(self) -> None:
        """Makes the model's variables current."""

    def build(self, batch: Tree) -> None:  # noqa: B027
        """Makes any variable that the first step would make, and that `begin` has not."""

    def is_busy(self) -> bool:
        """Whether the latest step is still running."""
        return False

    def stock_recipe(self) -> Recipe:
        """How Keras itself would run one step."""
        return Recipe(
            fused=False, xla=bool(self._model.jit_compile and not self._model.run_eagerly)
        )

    def concatenate(self, parts: Sequence[Any]) -> Any:
        """Joins the fetched predictions of one output."""
        # A scalar output has no rows to join: one batch gives it as it is, several a vector.
        return np.concatenate(parts) if np.ndim(parts[0]) else np.squeeze(np.stack(parts))


class TunableExecutor(Executor):
    """Has more than one way to run a step."""

    #: What a step costs before any arithmetic, and so what a compiled loop can save.
    dispatch_seconds: float

    @abstractmethod
    def other_recipes(self, batch: Tree) -> list[Recipe]:
        """Besides stock Keras's, the most promising first."""

    @abstractmethod
    def fingerprint(self, batch: Tree | LocalBatch) -> str | None:
        """A digest of stock Keras's traced step, equal on all ranks. None if it runs eagerly."""

    @abstractmethod
    def has_outdated_trace(self, batch: Tree) -> bool:
        """Whether a Python value that the step in use has captured has changed since."""

    @abstractmethod
    def result_bytes(self, batch: Tree) -> int:
        """The size of one step's result."""

    @abstractmethod
    def has_side_effects(self, batch: Tree) -> bool:
        """Such as a print or a Python callback, which a rehearsal could not undo."""

    def hidden_state(self, batch: Tree | LocalBatch) -> str | None:
        """What the step keeps outside any variable, and what to write instead."""
        return None

    @abstractmethod
    def rehearsal(self, batch: Tree) -> AbstractContextManager[None]:
        """Steps run inside leave no trace in the model."""

    @abstractmethod
    def run_block(self, block: Block, recipe: Recipe) -> Any:
        """When predicting, the outputs are stacked like the block's batches, padding included."""


class FrugalExecutor(TunableExecutor):
    """Follows a recipe's `way`, and tells ahead how much memory it takes."""

    #: Whether needs come from the compiler, and are no estimates.
    knows_need: bool

    @abstractmethod
    def most_bytes(self, batch: Tree | LocalBatch) -> int | None:
        """A generous bound for stock Keras's step, without compiling. None if it runs eagerly."""

    @abstractmethod
    def need(self, batch: Tree | LocalBatch, recipe: Recipe) -> Need | None:
        """None if the step cannot be computed so."""

    def spreads(self) -> Sequence[int]:
        """The values of `Way.spread` that it can take, the present one first."""
        return (0,)

    def spread(self, level: int) -> None:
        """Moves the state, for good."""

    def making_spread_slots(self) -> AbstractContextManager[None]:
        """Inside, `begin` builds an optimizer without its state ever being whole."""
        return nullcontext()


class ShardStore(ABC):
    """Takes variables off the devices, and puts them back, without bringing them together."""

    @abstractmethod
    def own_shards(self, variable: Any) -> list[tuple[tuple[int, ...], NDArray[Any]]]:
        """Copies, each with the index of its first element. No two ranks return the same one."""

    @abstractmethod
    def spread(self, shape: Sequence[int], read: Callable[[Region], NDArray[Any]]) -> Any:
        """An array over all devices, of which this rank reads only its own regions."""


class Sharding:
    """For a topology that spreads variables over devices. The defaults describe whole ones."""

    def share_of(self, variable: Any) -> float:
        """How much of the variable each device holds."""
        return 1.0

    def spans_processes(self, variable: Any) -> bool:
        """Whether reading the variable takes every process, as each holds only a part."""
        return False

    def shard_store(self) -> ShardStore | None:
        return None

    def as_if_whole(self) -> AbstractContextManager[None]:
        """Inside, memory is planned as it would be without `shard`. No step may run."""
        return nullcontext()


class Topology(Sharding, ABC):
    """A placement applied to real devices."""

    placement: Placement
    num_replicas: int
    #: This process's devices, as the framework's own objects.
    devices: Sequence[Any]
    #: The processes that share the work.
    group: ProcessGroup
    #: Laid out by the user, so that a model stays here whatever scope it is used in.
    user_defined = False
    #: Whether Keras copies array input when a call opens it, and so misses later changes.
    snapshots_arrays = False
    #: The rank that holds each equal part of a batch's rows, if that is not in rank order.
    row_holders: Sequence[int] = ()

    @abstractmethod
    def scope(self) -> AbstractContextManager[Callable[[], None]]:
        """Makes new variables on these devices. Yields what undoes `clear_session`'s wipe."""

    @abstractmethod
    def place(self, model: Model) -> None:
        """Moves the model's variables here, its optimizers' and metrics' too."""

    @abstractmethod
    def executor(self, model: Model, mode: Mode) -> Executor: ...

    @abstractmethod
    def batches(self, adapter: Any) -> Callable[[], Iterable[Tree]]:
        """What opens one pass over a Keras data adapter, as this backend's `fit` reads it."""

    @abstractmethod
    def row_order(self, adapter: Any) -> Callable[[], Rows]:
        """What gives this backend's shuffled order for an array adapter's current epoch."""

    @abstractmethod
    def device_stats(self) -> list[DeviceStats]:
        """Of this process's devices."""

    @abstractmethod
    def upload(self, table: Tree) -> Tree:
        """Copies host arrays to the devices, for a `Block` with `rows`."""

    @abstractmethod
    def wait(self) -> None:
        """Returns when all queued work is done."""

    def outside_scope(self) -> AbstractContextManager[None]:
        """Suspends an open scope, if making a variable in it would take every process."""
        return nullcontext()

    def make_default(self) -> None:
        """Like a scope that never ends, as far as the framework allows. The user's own stays."""

    def alone(self, model: Model) -> AbstractContextManager["Topology"]:
        """Yields a topology on which this rank can run the model with no collective.

        It has one device and an empty group, and is the same object every time. The model is
        whole on this rank. Blocks may nest, and be open on any thread, also during a joint call.
        """
        return nullcontext(self)


class Backend(ABC):
    #: As Keras spells it.
    name: str
    #: Of the framework.
    version: str
    #: Its table of `keras_api.Patch`.
    patches: Sequence[Any] = ()

    @abstractmethod
    def start(self, request: Request, hardware: Hardware, cluster: Cluster) -> Inventory:
        """Joins the cluster, applies the settings that need an idle framework, counts devices."""

    @abstractmethod
    def before_first_use(self, callback: Callable[[], object]) -> None:
        """Calls back once, just before the framework would start by itself."""

    @abstractmethod
    def topology(self, placement: Placement) -> Topology: ...

    @abstractmethod
    def native_topology(self, adopt: bool) -> Topology | None:
        """The topology of the framework's own scope, if one is open and known to this backend.

        With `adopt`, a strategy or distribution that the user built counts too.
        """

    @abstractmethod
    def profile(self, folder: Path) -> AbstractContextManager[object]: ...


class Strategies(ABC):
    """For a backend with strategy objects of its own. Elsewhere a runtime stands in for one."""

    @abstractmethod
    def adopt(self, strategy: Any) -> None:
        """Binds the models made under a strategy that the user built."""

    @abstractmethod
    def strategy(self, topology: Topology) -> Any:
        """The object under whose scope models bind to this topology."""

    @abstractmethod
    def accelerator_handle(self, topology: Topology) -> Any: ...

    @abstractmethod
    def enable_auto_clustering(self) -> None: ...
