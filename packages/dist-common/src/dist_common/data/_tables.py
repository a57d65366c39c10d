"""Array input as a table of dense NumPy arrays."""

from typing import Any

from .. import keras_api
from ..arrays import Mapped, arrays_in, map_arrays
from ..contract import Tree


def table_of(adapter: Any) -> Tree | None:
    """Cast as Keras casts it, but without reading a large file. None for other input."""
    if not keras_api.array_rows(adapter):
        return None
    inputs = keras_api.array_inputs(adapter)
    maps = {id(array): found for array in arrays_in(inputs) if (found := Mapped.of(array))}
    if not maps:
        return keras_api.dense_arrays(inputs)
    table = keras_api.dense_arrays(map_arrays(lambda a: a[:0] if id(a) in maps else a, inputs))

    def lazily(given: Any, cast: Any) -> Any:
        if id(given) not in maps:
            return cast
        maps[id(given)].dtype = cast.dtype
        return maps[id(given)]

    return None if table is None else map_arrays(lazily, inputs, table)
