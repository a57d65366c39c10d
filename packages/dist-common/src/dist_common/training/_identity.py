"""What makes a `fit` call the same one as in an earlier run."""

import itertools
from typing import Any

import keras

from .._contract import Model
from . import _keras
from ._feed import Feed


def identity_of(model: Model, feed: Feed, **arguments: Any) -> dict[str, Any]:
    """In words, for the error. What cannot be known yet is left out, and is not compared."""
    adapter = feed.epochs.data_adapter
    identity = {
        "backend": keras.backend.backend(),
        "number of rows": _keras.array_rows(adapter),
        "batch size": getattr(adapter, "batch_size", None),
        "number of batches": adapter.num_batches,
        "steps_per_execution": model.steps_per_execution,
        "optimizer": type(model.optimizer).__name__,
        "dtype policy": model.dtype_policy.name,
        **{name: repr(value) for name, value in arguments.items()},
    }
    if all(layer.built for layer in _keras.layers_of(model)):
        identity["layers"] = [type(layer).__name__ for layer in _keras.layers_of(model)]
        identity["weight shapes"] = [str(tuple(weight.shape)) for weight in model.weights]
    # Once training has begun, a callback may have changed them.
    if model.optimizer is not None and not keras.ops.convert_to_numpy(model.optimizer.iterations):
        for name, value in model.optimizer.get_config().items():
            if name != "name" and isinstance(value, bool | int | float | None):
                identity[f"optimizer's {name}"] = value
    return identity


def check_same(saved: dict[str, Any], current: dict[str, Any], folder: str) -> None:
    differences = []
    for name in (name for name in current if saved.get(name, current[name]) != current[name]):
        before, now = saved[name], current[name]
        if isinstance(before, list):
            pairs = itertools.zip_longest(before, now, fillvalue="nothing")
            before, now = next(pair for pair in pairs if pair[0] != pair[1])
        differences.append(f"{name}: {before} then, {now} now")
    if differences:
        raise ValueError(
            f"The checkpoint in {folder} is of another run ({'; '.join(differences)}). Nothing "
            "was changed. Undo the difference, or use another checkpoint_dir."
        )
