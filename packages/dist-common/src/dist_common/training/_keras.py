"""Every private Keras name that dist-common uses.

integration_tests/test_keras_contract.py reads this file and names what a Keras release moved.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras.src import backend
from keras.src.backend.common import global_state
from keras.src.models.model import Trainer
from keras.src.random import seed_generator
from keras.src.saving import saving_api
from keras.src.trainers.data_adapters import array_slicing, data_adapter_utils
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter, can_convert_arrays
from keras.src.trainers.epoch_iterator import EpochIterator
from keras.src.trainers.trainer import BaseTrainer
from keras.src.utils import file_utils
from keras.src.utils.python_utils import is_default, pythonify_logs
from keras.src.utils.traceback_utils import filter_traceback

from .._contract import Mode, Model, Tree

__all__ = ["BaseTrainer", "Trainer", "filter_traceback", "is_default", "pythonify_logs"]

Logs = dict[str, Any]
split_validation = array_slicing.train_validation_split
weights_for_classes = data_adapter_utils.class_weight_to_sample_weights
#: The keyword by which `fit` tells `evaluate` to reuse the validation input.
CACHED_VALIDATION = "_use_cached_eval_dataset"
SAVE_FUNCTIONS = [
    (saving_api, "save_model"),
    (saving_api, "save_weights"),
    (keras.saving, "save_model"),
    (keras.saving, "save_weights"),
    (keras.models, "save_model"),
]
#: All that take a `filepath`.
FILE_FUNCTIONS = [
    *SAVE_FUNCTIONS,
    (keras.Model, "export"),
    (saving_api, "load_model"),
    (saving_api, "load_weights"),
    (keras.saving, "load_model"),
    (keras.saving, "load_weights"),
    (keras.models, "load_model"),
]
#: Where every one of Keras's random draws ends up.
BACKEND_RANDOM = backend.random
BACKUP = keras.callbacks.BackupAndRestore, "_save_model"
MAKE_FOLDERS = file_utils, "makedirs"
#: What Keras's own callbacks carry from one epoch or batch to the next.
CALLBACK_STATE = {
    keras.callbacks.EarlyStopping: ("best", "best_epoch", "best_weights", "stopped_epoch", "wait"),
    keras.callbacks.History: ("epoch", "history"),
    keras.callbacks.ModelCheckpoint: (
        "best",
        "_batches_seen_since_last_saving",
        "_last_batch_seen",
    ),
    keras.callbacks.ReduceLROnPlateau: ("best", "cooldown_counter", "wait"),
    keras.callbacks.SwapEMAWeights: ("_ema_weights_in_model",),
    keras.callbacks.TensorBoard: ("_global_test_batch", "_global_train_batch"),
}
ADDITIONAL_LOSS = BaseTrainer, "_aggregate_additional_loss"


def hook(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Sends calls of `owner.name` to `replacement`, with the original as first argument."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return replacement(stock, *args, **kwargs)

    # Keras derives layer configs from `getfullargspec`, which does not look through wrappers.
    vars(hooked)["__signature__"] = inspect.signature(stock)
    setattr(owner, name, hooked)


def hook_once(owner: Any, name: str, callback: Callable[[], object]) -> None:
    """Calls back before the first call of `owner.name`."""
    stock = getattr(owner, name)

    def first_call(_: object, *args: Any, **kwargs: Any) -> Any:
        if getattr(owner, name) is not stock:
            setattr(owner, name, stock)
            callback()
        return stock(*args, **kwargs)

    hook(owner, name, first_call)


def session_token() -> object:
    """Changes with every `clear_session`."""
    return global_state.GLOBAL_STATE_TRACKER


def global_seed_state() -> Any | None:
    """Of the generator behind `keras.random` calls that are given no seed."""
    generator = global_state.get_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR)
    return generator and generator.state.numpy()


def set_global_seed_state(state: Any | None) -> None:
    generator = global_state.get_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR)
    if generator is not None and state is not None:
        generator.state.assign(state)


def layers_of(model: Model) -> list[Any]:
    """The model and every layer in it."""
    return list(model._flatten_layers())


def output_layers(model: Model) -> list[Any]:
    """The layers that make a Sequential or Functional model's outputs."""
    if isinstance(model, keras.Sequential):
        return list(model.layers[-1:])
    if isinstance(model, keras.Function):
        return [output._keras_history.operation for output in model.outputs]
    return []


def assert_compiled(model: Model, method: str) -> None:
    model._assert_compile_called(method)


def automatic_jit_compile(model: Model) -> bool:
    return bool(model._resolve_auto_jit_compile())


def overrides_step_function(model: Model) -> str | None:
    for name in ("make_train_function", "make_test_function", "make_predict_function"):
        if getattr(getattr(model, name), "__func__", None) is not getattr(Trainer, name):
            return name
    return None


def step_function(model: Model, mode: Mode) -> object:
    """Keras's own function for the mode. It is never called: a new one means a stale trace."""
    if getattr(model, f"{mode}_function") is None:
        getattr(model, f"make_{mode}_function")()
    return getattr(model, f"{mode}_function")


def first_epoch(model: Model, initial_epoch: int) -> int:
    return int(model._initial_epoch or initial_epoch)


def should_validate(model: Model, epoch: int, frequency: int | list[int]) -> bool:
    return bool(model._should_eval(epoch, frequency))


def final_logs(model: Model, last_step_logs: Logs) -> Logs:
    return dict(model._get_metrics_result_or_logs(last_step_logs))


def in_metrics_order(model: Model, logs: Logs) -> Any:
    return model._flatten_metrics_in_order(logs)


def callback_list(callbacks: Any, model: Model, **params: Any) -> Any:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return callbacks
    made = keras.callbacks.CallbackList(
        callbacks, model=model, add_progbar=params["verbose"] != 0, **params
    )
    # The loop overlaps callbacks with device work by itself, and on one thread.
    made._async_train = made._async_test = made._async_predict = False
    return made


def backup_weights_path(backup: Any) -> str:
    return str(backup._weights_path)


def is_remote(path: str) -> bool:
    return bool(file_utils.is_remote_path(path)) or path.startswith("hf://")


def saves_by_epoch(callback: Any) -> bool:
    """Whether one of Keras's writers was set up to do nothing between batches."""
    if isinstance(callback, keras.callbacks.TensorBoard):
        return callback.update_freq == "epoch" and not callback._should_trace
    return bool(getattr(callback, "save_freq", None) == "epoch")


class Epochs(EpochIterator):
    """Keras's rules for where an epoch ends and when its input starts over."""

    open: Callable[[], Iterable[Any]]
    data_adapter: Any

    def __init__(self, **arguments: Any) -> None:
        # Under a distribution, adapters would split the data; here every batch is global.
        distribution = keras.distribution.distribution()
        keras.distribution.set_distribution(None)
        try:
            super().__init__(**arguments)
        finally:
            keras.distribution.set_distribution(distribution)

    def _get_iterator(self) -> Iterable[Any]:
        return self.open()

    def set_length(self, batches: int | None) -> None:
        """Overrides the adapter's own count."""
        self.data_adapter = _WithLength(self.data_adapter, batches)
        self._num_batches = batches

    def stop_prefetching(self) -> None:
        """For a rank that is sent its batches: a PyDataset's workers need not run there."""
        if hasattr(self.data_adapter, "enqueuer"):
            self.data_adapter.enqueuer = None

    def groups(self) -> Iterator[tuple[int, int, Iterator[Any]]]:
        """Per execution: its first step, its last step, and the iterator to read from."""
        groups: Iterator[tuple[int, int, Iterator[Any]]] = self._enumerate_iterator()
        return groups

    def ran_out(self) -> None:
        with self.catch_stop_iteration():
            raise StopIteration

    def abandon(self) -> None:
        """Stops a PyDataset's workers after a pass that ended early."""
        if getattr(self.data_adapter, "_within_epoch", False):
            with contextlib.suppress(Exception):  # Whatever ended the pass is the error to show.
                self.data_adapter.on_epoch_end()


class _WithLength:
    def __init__(self, adapter: Any, batches: int | None) -> None:
        self._adapter = adapter
        self.num_batches = batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)


def takes_arrays(x: Tree) -> bool:
    return bool(can_convert_arrays(x))


def array_rows(adapter: Any) -> int | None:
    """The row count of array input; None for a stream."""
    return int(adapter._num_samples) if isinstance(adapter, ArrayDataAdapter) else None


def dense_arrays(adapter: Any) -> Tree | None:
    """Array input as NumPy, cast as Keras casts it; None if any is sparse, ragged or text."""
    dense = (
        array_slicing.NumpySliceable,
        array_slicing.TensorflowSliceable,
        array_slicing.PandasDataFrameSliceable,
        array_slicing.PandasSeriesSliceable,
    )
    sliceables = array_slicing.convert_to_sliceable(adapter._inputs)
    leaves = keras.tree.flatten(sliceables)
    if any(leaf is not None and type(leaf) not in dense for leaf in leaves):
        return None
    arrays = [leaf and np.asarray(leaf.convert_to_numpy(leaf.array)) for leaf in leaves]
    if any(array is not None and array.dtype.kind not in "biufc" for array in arrays):
        return None
    return keras.tree.pack_sequence_as(sliceables, arrays)
