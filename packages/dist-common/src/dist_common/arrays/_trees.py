"""Questions about a nest of arrays."""

from collections.abc import Callable, Hashable
from typing import Any

import keras
import numpy as np
import xxhash

from ..contract import Tree
from ._digests import bytes_of


def map_arrays(function: Callable[..., Any], *trees: Tree) -> Tree:
    """Maps over the arrays, and leaves a missing input or target as None."""
    return keras.tree.map_structure(function, *trees, none_is_leaf=False)


def arrays_in(tree: Tree) -> list[Any]:
    return [leaf for leaf in keras.tree.flatten(tree) if leaf is not None]


def signature(batch: Tree) -> Hashable:
    """Equal for batches that one compiled program can take."""
    if isinstance(batch, dict):
        return tuple((key, signature(batch[key])) for key in sorted(batch))
    if isinstance(batch, tuple | list):
        return tuple(map(signature, batch))
    return batch if batch is None else (tuple(batch.shape), batch.dtype, hasattr(batch, "values"))


def row_count(batch: Tree) -> int | None:
    """The batch size; None if the arrays do not agree on one, so that rows cannot be split."""
    counts = {tuple(array.shape)[:1] for array in arrays_in(batch)}
    return int(only[0]) if len(counts) == 1 and (only := counts.pop()) else None


def first_array(tree: Tree) -> Any:
    """Found without walking the rest, since this runs for every step."""
    if not isinstance(tree, tuple | list | dict):
        return tree
    for part in tree.values() if isinstance(tree, dict) else tree:
        if (found := first_array(part)) is not None:
            return found
    return None


def is_dense(batch: Tree) -> bool:
    """Whether every array is plain numbers: not sparse, ragged or text."""
    return all(
        hasattr(array, "__array__") and np.asarray(array[:0]).dtype.kind in "biufc"
        for array in arrays_in(batch)
    )


def size_in_bytes(tree: Tree) -> int:
    return sum(getattr(array, "nbytes", 0) or np.asarray(array).nbytes for array in arrays_in(tree))


def checksum(tree: Tree) -> tuple[int, ...]:
    return tuple(xxhash.xxh3_64_intdigest(bytes_of(array)) for array in arrays_in(tree))
