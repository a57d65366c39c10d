"""What a call's callbacks need: every batch, fresh arrays, or files that only the chief keeps."""

import copy
import enum
import os
from typing import Any

import keras

from .. import keras_api
from ..contract import Mode
from ..inspection.idleness import does_nothing
from ..ranks import scratch_folder

_WRITERS = (
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.BackupAndRestore,
    keras_api.OrbaxCheckpoint,
    keras.callbacks.TensorBoard,
)


class Watch(enum.IntEnum):
    """What the callbacks have to see of the steps."""

    NOTHING = 0
    #: The first whose loss is not finite, and no step may follow it.
    NAN = 1
    EVERY_STEP = 2


def watch_of(callbacks: Any, mode: Mode) -> Watch:
    if type(callbacks) is not keras.callbacks.CallbackList:
        return Watch.EVERY_STEP
    hooks = [f"on_{mode}_batch_begin", f"on_{mode}_batch_end"]
    if mode == "train":
        hooks += ["on_batch_begin", "on_batch_end"]
    found = (_watch_of(callback, name) for callback in callbacks.callbacks for name in hooks)
    return max(found, default=Watch.NOTHING)


def runs_user_code(callbacks: Any) -> bool:
    """Whether a callback might do anything, such as change the input arrays."""
    return any(
        isinstance(callback, keras.callbacks.LambdaCallback)
        or not type(callback).__module__.startswith("keras.")
        for callback in callbacks.callbacks
    )


def _watch_of(callback: Any, name: str) -> Watch:
    method = getattr(callback, name)
    function = getattr(method, "__func__", method)
    if keras_api.is_default(method) or function is getattr(keras.callbacks.ProgbarLogger, name):
        return Watch.NOTHING
    if function is keras.callbacks.TerminateOnNaN.on_batch_end:
        return Watch.NAN if keras_api.is_default(callback.on_train_batch_end) else Watch.EVERY_STEP
    is_writer = any(function is getattr(writer, name) for writer in _WRITERS)
    is_idle = keras_api.saves_by_epoch(callback) if is_writer else does_nothing(method, 2)
    return Watch.NOTHING if is_idle else Watch.EVERY_STEP


def for_this_rank(callbacks: Any, rank: int) -> Any:
    """On other ranks than the chief, Keras's loggers do all their work but keep nothing."""
    if not rank or not callbacks or isinstance(callbacks, keras.callbacks.CallbackList):
        return callbacks
    return [_without_files(callback) for callback in keras.tree.flatten(callbacks)]


def _without_files(callback: Any) -> Any:
    if isinstance(callback, keras.callbacks.CSVLogger):
        callback = copy.copy(callback)
        callback.filename = os.devnull
    elif isinstance(callback, keras.callbacks.TensorBoard):
        callback = copy.copy(callback)
        callback.log_dir = scratch_folder()
    return callback
