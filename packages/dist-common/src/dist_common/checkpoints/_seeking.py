"""Finds out whether making a PyDataset's batches changes anything. If not, a resume skips them."""

from collections.abc import Callable
from typing import Any, final

from .. import keras_api
from ..data import fingerprint, with_stand_ins
from ..inspection.reach import Reach
from ._digests import is_in_memory


@final
class Seeker:
    def __init__(self, adapter: Any, other_state: Callable[[], object]) -> None:
        """`other_state` stands for what lies outside the dataset, such as random generators."""
        self._dataset: Any = keras_api.indexed_dataset(adapter)
        self._other_state = other_state
        #: Whether no batch so far is known to have left a trace.
        self.is_traceless = self._dataset is not None
        self._at_start: object = None
        if self.is_traceless:
            keras_api.wrap(adapter, "on_epoch_begin", self._begin_epoch)
            keras_api.read_by(
                adapter,
                lambda: with_stand_ins(
                    lambda index: keras_api.standardized(adapter, self._dataset[index]),
                    keras_api.batch_order(adapter),
                ),
            )

    def _state(self) -> object:
        own = fingerprint(Reach({"dataset": self._dataset}), _is_lost_at_exit)
        self.is_traceless &= own is not None
        return own, self._other_state()

    def _begin_epoch(self, stock: Callable[[], None]) -> None:
        stock()
        self._at_start = self._state() if self.is_traceless else None

    def look(self, is_epochs_end: bool) -> None:
        """Compares with the epoch's start."""
        if self.is_traceless and self._at_start is not None:
            self.is_traceless &= self._state() == self._at_start
        if is_epochs_end:
            self._at_start = None


def _is_lost_at_exit(data: Any) -> bool:
    """What a batch has written to a file is still there for the next run."""
    return is_in_memory(data) or not hasattr(data, "__array__")
