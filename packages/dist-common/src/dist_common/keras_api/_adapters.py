"""Input as Keras's data adapters read it, epoch by epoch."""

import contextlib
import copy
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from ..contract import Mode, Model, Tree
from . import shuffle
from ._global_state import distribution_scope
from ._patching import wrap
from ._releases import ADAPTERS, find, require, since

array_slicing = find(f"{ADAPTERS}.array_slicing")
can_convert_arrays = find(f"{ADAPTERS}.array_data_adapter.can_convert_arrays")
GeneratorDataAdapter = find(f"{ADAPTERS}.generator_data_adapter.GeneratorDataAdapter")
TFDatasetAdapter = find(f"{ADAPTERS}.tf_dataset_adapter.TFDatasetAdapter")
EpochIterator = find("keras.src.trainers.epoch_iterator.EpochIterator")
split_validation = find(f"{ADAPTERS}.array_slicing.train_validation_split")
weights_for_classes = find(f"{ADAPTERS}.data_adapter_utils.class_weight_to_sample_weights")
_any_rows: weakref.WeakKeyDictionary[Model, set[Mode]] = weakref.WeakKeyDictionary()
require(EpochIterator, "_current_iterator _enumerate_iterator _get_iterator _num_batches")


class Epochs(EpochIterator):  # type: ignore[misc, valid-type]
    """Keras's rules for where an epoch ends and when its input starts over."""

    open: Callable[[], Iterable[Any]]
    data_adapter: Any
    _current_iterator: Iterator[Any] | None

    def __init__(self, **arguments: Any) -> None:
        if inspect.isgenerator(arguments["x"]) and not since(3, 16):
            arguments["x"] = _unless_empty(arguments["x"])
        # Under a distribution, adapters would split the data; here every batch is global.
        with distribution_scope(None):
            super().__init__(**arguments)
        shuffle.track_shuffle(self.data_adapter)
        #: Each pass goes through it.
        self.watch: Callable[[Iterator[Any]], Iterator[Any]] = iter
        self._begun: Iterator[tuple[int, int, Iterator[Any]]] | None = None

    def _get_iterator(self) -> Iterable[Any]:
        return self.watch(iter(self.open()))

    def at_boundaries(self, listener: Callable[[], None]) -> None:
        """Calls back before the input hears of each start and end of an epoch."""

        def tell(stock: Callable[[], None]) -> None:
            listener()
            stock()

        for name in ("on_epoch_begin", "on_epoch_end"):
            wrap(self.data_adapter, name, tell)

    def read_ahead(self, count: int, keep: Callable[[Any], Any]) -> list[Any]:
        """Begins the next epoch now. It still gets the batches that are returned here."""
        found = self.executions()
        first, last, source = next(found)
        held = list(map(keep, itertools.islice(source, min(count, self.num_batches or count))))
        resumed = itertools.chain(held.copy(), source)
        if self._current_iterator is source:
            self._current_iterator = resumed
        later = ((a, b, resumed if each is source else each) for a, b, each in found)
        self._begun = itertools.chain([(first, last, resumed)], later)
        return held

    def set_length(self, batches: int | None) -> None:
        """Overrides the adapter's own count."""
        self.data_adapter = _WithLength(self.data_adapter, batches)
        self._num_batches = batches

    def stop_prefetching(self) -> None:
        """For a rank that is sent its batches: a PyDataset's workers need not run there."""
        if hasattr(self.data_adapter, "enqueuer"):
            self.data_adapter.enqueuer = None

    def executions(self) -> Iterator[tuple[int, int, Iterator[Any]]]:
        """Per execution: its first step, its last step, and the iterator to read from."""
        if self._begun is None:
            self.abandon()
        found, self._begun = self._begun or self._enumerate_iterator(), None
        return found

    def ran_out(self) -> None:
        with self.catch_stop_iteration():
            raise StopIteration

    def abandon(self) -> None:
        """Stops a PyDataset's workers after a pass that ended early."""
        if getattr(self.data_adapter, "_within_epoch", False):
            with contextlib.suppress(Exception):  # Whatever ended the pass is the error to show.
                self.data_adapter.on_epoch_end()


def _unless_empty(generator: Iterator[Tree]) -> Iterator[Tree]:
    """Keras would raise an IndexError. Not by `yield from`, which closes the user's generator."""
    count = 0
    for count, batch in enumerate(generator, 1):  # noqa: B007
        yield batch
    if not count:
        raise ValueError("The generator yields no batch. Check that it has not been used up.")


class _WithLength:
    def __init__(self, adapter: Any, batches: int | None) -> None:
        self._adapter = adapter
        self.num_batches = batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)


def note_input(model: Model, mode: Mode, adapter: Any) -> None:
    """Before 3.16, Keras traces a step for its dataset's shapes, and not for each batch's."""
    is_table = array_rows(adapter) is not None
    has_size = isinstance(adapter, TFDatasetAdapter) and adapter.batch_size is not None
    if not since(3, 16) and (adapter.has_partial_batch if is_table else not has_size):
        _any_rows.setdefault(model, set()).add(mode)


def traces_any_rows(model: Model, mode: Mode) -> bool:
    """Whether Keras, if it reads through `tf.data`, hides the number of rows from the step."""
    return mode != "predict" and (model.steps_per_execution > 1 or mode in _any_rows.get(model, ()))


def takes_arrays(x: Tree) -> bool:
    return bool(can_convert_arrays(x))


def array_rows(adapter: Any) -> int | None:
    """The row count of array input; None for a stream."""
    return int(adapter._num_samples) if isinstance(adapter, shuffle.ArrayDataAdapter) else None


def array_inputs(adapter: Any) -> Any:
    return adapter._inputs


def dense_arrays(arrays: Tree) -> Tree | None:
    """Array input as NumPy, cast as Keras casts it; None if any is sparse, ragged or text."""
    dense = (
        array_slicing.NumpySliceable,
        array_slicing.TensorflowSliceable,
        array_slicing.PandasDataFrameSliceable,
        array_slicing.PandasSeriesSliceable,
    )
    sliceables = array_slicing.convert_to_sliceable(arrays)
    leaves = keras.tree.flatten(sliceables)
    if any(leaf is not None and type(leaf) not in dense for leaf in leaves):
        return None
    arrays = [leaf and np.asarray(leaf.convert_to_numpy(leaf.array)) for leaf in leaves]
    if any(array is not None and array.dtype.kind not in "biufc" for array in arrays):
        return None
    return keras.tree.pack_sequence_as(sliceables, arrays)


def peeked_batches(stream: Any) -> list[Any] | None:
    """What a generator's adapter has already read. None for other adapters."""
    return stream._first_batches if isinstance(stream, GeneratorDataAdapter) else None


def reads_ahead(adapter: Any) -> bool:
    """Whether other threads may read the input before its batches are asked for."""
    # An adapter has a signature once it has been made a `tf.data` dataset.
    readers = (getattr(adapter, name, None) for name in ("_output_signature", "enqueuer"))
    return isinstance(adapter, TFDatasetAdapter) or any(each is not None for each in readers)


def indexed_dataset(adapter: Any) -> Any | None:
    """A PyDataset without workers. Before 3.16 its order is drawn by each rank."""
    is_plain = since(3, 16) and hasattr(adapter, "py_dataset") and adapter.enqueuer is None
    return adapter.py_dataset if is_plain else None


def batch_order(indexed: Any) -> Iterator[int]:
    """The indices that this epoch asks its PyDataset for."""
    indexed = copy.copy(indexed)
    indexed.py_dataset = _Indices(indexed.num_batches)
    indexed._standardize_batch = int
    order: Iterator[int] = type(indexed)._get_iterator(indexed)
    return order


class _Indices:
    def __init__(self, count: int | None) -> None:
        self.num_batches = count

    def __getitem__(self, index: int) -> int:
        return index


def standardized(indexed: Any, batch: Tree) -> Tree:
    """A PyDataset's batch, as a tuple and with the classes' weights."""
    return indexed._standardize_batch(batch)


def read_by(indexed: Any, open_pass: Callable[[], Iterator[Tree]]) -> None:
    indexed._get_iterator = open_pass


def python_batches(adapter: Any) -> Callable[[], Iterator[Tree]] | None:
    """What opens a pass over a generator or PyDataset, as they give it. None for other input."""
    if isinstance(adapter, GeneratorDataAdapter):
        return lambda: iter(adapter.generator())
    # It is looked up late, since `read_by` may replace it.
    return None if indexed_dataset(adapter) is None else lambda: iter(adapter._get_iterator())


def left_by_workers(adapter: Any) -> Any | None:
    """The batches that a PyDataset's workers made for one epoch, and Keras gives to the next."""
    enqueuer = getattr(adapter, "enqueuer", None)
    return enqueuer and enqueuer.ready_queue.queue
