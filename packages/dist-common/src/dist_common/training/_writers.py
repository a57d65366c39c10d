"""Files are written once, by the chief, and appear whole or not at all."""

import copy
import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from .._contract import Model
from .._meter import meter
from .._runtime import Runtime
from .._scratch import scratch_folder
from . import _keras
from ._state import variables_of

Stock = Callable[..., Any]
RuntimeOf = Callable[[Model], Runtime | None]
_SINGLE_FILES = (".keras", ".h5", ".hdf5")


def install(runtime_of: RuntimeOf) -> None:
    for owner, name in _keras.SAVE_FUNCTIONS:
        _keras.hook(owner, name, functools.partial(_save, runtime_of))
    backup = keras.callbacks.BackupAndRestore
    _keras.hook(*_keras.BACKUP, functools.partial(_back_up, runtime_of))
    _keras.hook(backup, "on_train_end", functools.partial(_remove_backup, runtime_of))
    _keras.hook(*_keras.MAKE_FOLDERS, _make_folders)


def _save(
    runtime_of: RuntimeOf, stock: Stock, model: Model, filepath: Any, *args: Any, **kwargs: Any
) -> None:
    runtime = runtime_of(model)
    if runtime is None or not isinstance(filepath, str | os.PathLike):
        stock(model, filepath, *args, **kwargs)
        return
    path, topology = os.fspath(filepath), runtime.topology
    whereabouts = path if _keras.is_remote(path) else str(Path(path).absolute())

    def write(target: str) -> None:
        # Keras makes a throw-away optimizer while saving.
        with topology.outside_scope(), meter().doing("saving"):
            stock(model, target, *args, **kwargs)

    def write_whole() -> str:
        overwrite = args[0] if args else kwargs.get("overwrite", True)
        in_pieces = kwargs.get("max_shard_size") or kwargs.get("zipped") is False or any(args[1:])
        local_file = path.endswith(_SINGLE_FILES) and not _keras.is_remote(path)
        if overwrite and local_file and not in_pieces:
            _replace(Path(path), write)
        else:
            write(path)
        return whereabouts

    if not any(map(topology.spans_processes, variables_of(model))):
        if topology.group.chief_does(Path(path).name, write_whole) != whereabouts:
            write_whole()  # This rank asked for a file of its own.
        return
    # Each variable is gathered as it is written, so all ranks go through the motions together.
    if topology.group.broadcast(whereabouts, "save") != whereabouts or runtime.is_chief:
        write_whole()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            write(str(Path(scratch, Path(path).name)))
    topology.group.barrier("the end of save")


def _replace(path: Path, write: Callable[[str], None]) -> None:
    target = path.resolve()
    if not target.parent.is_dir():
        write(str(path))  # Keras's own error names the path that the user gave.
        return
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".saving-") as folder:
        draft = Path(folder, path.name)
        write(str(draft))
        if target.exists() and draft.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)


def _back_up(runtime_of: RuntimeOf, stock: Stock, callback: Any) -> None:
    runtime = runtime_of(callback.model)
    if runtime is None or runtime.is_chief:
        stock(callback)
    else:
        callback.model.save_weights(_keras.backup_weights_path(callback))


def _remove_backup(runtime_of: RuntimeOf, stock: Stock, callback: Any, logs: Any = None) -> None:
    runtime = runtime_of(callback.model)
    if runtime is None or runtime.is_chief:
        stock(callback, logs)


def _make_folders(stock: Stock, path: Any) -> None:
    """Callbacks check and then create, and another rank may come in between."""
    try:
        stock(path)
    except FileExistsError:
        if not Path(path).is_dir():
            raise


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
