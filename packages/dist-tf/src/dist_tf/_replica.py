"""One replica's view of a step: its share of the batch, and its way to the other replicas."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, final

import tensorflow as tf
from dist_common import Model, Tree
from dist_common.training import layers_of, map_arrays

from . import _keras

_thread = threading.local()


@dataclass
class Shared:
    """What all replicas of one step have in common."""

    model: Model
    #: False where every replica computes the whole batch.
    split: bool
    #: Per `add_loss` term, whether it is a sum over rows and not a mean.
    summed_losses: list[bool]
    seed_generator: Any
    #: Set while tracing, if it turns out that the rows cannot be split.
    obstacle: str | None = None


def current_replica() -> "Replica | None":
    """None outside a bound model's distributed step, where every hook defers to Keras."""
    return getattr(_thread, "replica", None)


@contextlib.contextmanager
def _as_current(replica: "Replica | None") -> Iterator[None]:
    outer, _thread.replica = current_replica(), replica
    try:
        yield
    finally:
        _thread.replica = outer


@final
class Replica:
    def __init__(self, shared: Shared, share: Any) -> None:
        self.shared = shared
        self._share = share
        self._context = tf.distribute.get_replica_context()
        self._graph = tf.compat.v1.get_default_graph()
        self.id = self._context.replica_id_in_sync_group
        self.count: int = self._context.num_replicas_in_sync
        #: The hooks that are in progress, for those that must not act twice.
        self.within: set[str] = set()
        #: Working notes that one hook leaves for another.
        self.notes: dict[str, Any] = {}

    @property
    def split(self) -> bool:
        return self.shared.split

    @contextlib.contextmanager
    def active(self) -> Iterator["Replica"]:
        # Replicas run on threads of their own, and Keras's global state is per thread.
        _keras.set_global_seed_generator(self.shared.seed_generator)
        with _as_current(self):
            yield self

    @contextlib.contextmanager
    def inside(self, hook: str) -> Iterator[None]:
        self.within.add(hook)
        try:
            yield
        finally:
            self.within.discard(hook)

    def share(self, like: Any) -> Any:
        """This replica's fraction of the global batch."""
        return tf.cast(self._share, like.dtype)

    def sum(self, values: Tree) -> Tree:
        """Over all replicas, differentiably."""
        if not self._can_meet():
            return map_arrays(lambda value: value * self.count, values)
        with self._meeting():
            totals = self._context.all_reduce(tf.distribute.ReduceOp.SUM, map_arrays(_wide, values))
        return map_arrays(lambda total, value: tf.cast(total, value.dtype), totals, values)

    def gather(self, values: Tree) -> Tree:
        """All replicas' rows in order, differentiably."""
        if not self._can_meet():
            return values
        with self._meeting():
            return map_arrays(lambda value: self._context.all_gather(_here(value), axis=0), values)

    def _can_meet(self) -> bool:
        if tf.compat.v1.get_default_graph() is self._graph:
            return True
        self.shared.obstacle = (
            "it needs the whole batch inside a tf.cond, a loop or a tf.function, where replicas "
            "cannot exchange values"
        )
        return False

    @contextlib.contextmanager
    def _meeting(self) -> Iterator[None]:
        # The other replicas run while this one waits, and the layers' loss lists are shared.
        with _keras.preserved_losses(layers_of(self.shared.model)):
            yield


def _wide(value: Any) -> Any:
    """TensorFlow keeps int32 on the host, and cannot reduce it together with other types."""
    return tf.cast(value, tf.int64) if value.dtype == tf.int32 else _here(value)


def _here(value: Any) -> Any:
    """A collective sends its result to its input's device, which a slice of the batch lacks."""
    return value if isinstance(value, tf.IndexedSlices) or value.device else tf.identity(value)
