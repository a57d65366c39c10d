"""What callbacks remember from epoch to epoch, for a checkpoint."""

import copy
import io
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from . import _keras


def states_of(callbacks: Any) -> dict[str, Any]:
    return {name: state for name, callback in _named(callbacks) if (state := _state_of(callback))}


def restore_states(callbacks: Any, states: dict[str, Any]) -> None:
    for name, callback in _named(callbacks):
        state = states.get(name, {})
        vars(callback).update(state.get("attributes", {}))
        if "csv" in state and _keeps_a_table(callback):
            # The logger has emptied its file, or it holds rows from after the checkpoint.
            callback.csv_file.truncate(0)
            callback.csv_file.seek(0)
            callback.csv_file.write(state["csv"])
            callback.csv_file.flush()
            callback.append_header = not state["csv"]
        if "own" in state:
            callback.set_state(state["own"])


def _named(callbacks: Any) -> Iterator[tuple[str, Any]]:
    """By class and turn, so that adding a callback to the script does not shift the others."""
    seen: Counter[str] = Counter()
    for callback in callbacks.callbacks:
        name = type(callback).__name__
        seen[name] += 1
        yield f"{name} {seen[name]}", callback


def _state_of(callback: Any) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for kind, names in _keras.CALLBACK_STATE.items():
        if isinstance(callback, kind):
            state["attributes"] = {name: getattr(callback, name) for name in names}
    if _keeps_a_table(callback):
        state["csv"] = Path(callback.filename).read_bytes().decode()
    if hasattr(callback, "get_state") and hasattr(callback, "set_state"):
        state["own"] = callback.get_state()
    # It is written in the background, while the callback goes on changing it.
    return copy.deepcopy(state)


def _keeps_a_table(callback: Any) -> bool:
    is_logger = isinstance(callback, keras.callbacks.CSVLogger)
    return (
        is_logger and isinstance(callback.csv_file, io.IOBase) and Path(callback.filename).is_file()
    )
