"""A scope's dtype policy: set for the block, with the model's outputs kept in float32."""

import contextlib
from collections.abc import Callable, Iterator

import keras

from .._contract import Model
from . import _keras


@contextlib.contextmanager
def policy_scope(policy: str | None) -> Iterator[Callable[[], None]]:
    """Yields what sets the policy again after `clear_session`."""
    if policy is None:
        yield lambda: None
        return
    outer = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)
    try:
        yield lambda: keras.config.set_dtype_policy(policy)
    finally:
        keras.config.set_dtype_policy(outer)


def is_mixed(policy: str | None) -> bool:
    return policy is not None and policy.startswith("mixed_")


def keep_outputs_in_float32(model: Model) -> None:
    """A softmax or a regression target loses too much in 16 bits."""
    for layer in _keras.output_layers(model):
        if isinstance(layer, keras.Model):
            keep_outputs_in_float32(layer)
        elif isinstance(layer, keras.Layer) and is_mixed(layer.dtype_policy.name):
            for part in _keras.layers_of(layer):
                if is_mixed(part.dtype_policy.name):
                    part.dtype_policy = "float32"
