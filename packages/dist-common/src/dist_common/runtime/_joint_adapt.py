"""Where all ranks call `adapt`, all get the chief's result at once.

`fit` would be too late for a layer that sizes others, or that encodes the input outside the model.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from ..context_vars import setting
from ..contract import Topology
from ..data import by_itself
from ..detection import rank_reads
from ..loop import joint_calls
from ..model import agree_on_tables, agree_on_values, follow_weights
from .binding import ambient

_LAYERS = "Discretization", "IntegerLookup", "Normalization", "StringLookup", "TextVectorization"
ADAPT = [*(f"keras.layers.{name}.adapt" for name in _LAYERS), "keras.utils.FeatureSpace.adapt"]
ENCODE = "keras.utils.FeatureSpace.get_encoded_features"
_agree: ContextVar[Callable[[], None] | None] = ContextVar("agree", default=None)


def adapt(stock: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    runtime = ambient()
    if runtime is None or (group := runtime.topology.group).size == 1:
        return stock(layer, *args, **kwargs)
    with joint_calls.offer("adapt", group) as is_joint:
        # A script that knows its rank may be adapting another feature on each.
        if not is_joint or group.reduce(any(rank_reads.clues()), any, "adapt"):
            return stock(layer, *args, **kwargs)
        agree = functools.partial(_take_chiefs, layer, runtime.topology)
        with by_itself(), runtime.topology.outside_scope(), setting(_agree, agree):
            result = stock(layer, *args, **kwargs)
        agree()
        return result


def encode_features(stock: Callable[[Any], Any], features: Any, /) -> Any:
    """`adapt` ends with this, which makes encoders as wide as the vocabularies."""
    if agree := _agree.get():
        agree()
    return stock(features)


def _take_chiefs(layer: Any, topology: Topology) -> None:
    agree_on_tables(layer, topology)
    whole = [weight for weight in layer.weights if not topology.spans_processes(weight)]
    follow_weights(layer, agree_on_values(whole, topology.group))
