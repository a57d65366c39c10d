"""Whether two results differ by more than rounding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Array = Any

OUTPUT_TOLERANCE = 1e-4
# Adam turns a gradient near zero into a whole step either way, so updates agree less closely.
UPDATE_TOLERANCE = 0.05
# How many times the difference that a rounding error in the weights was seen to cause is allowed.
_NOISE_FACTOR = 10
_SAMPLE = 1 << 16


def size(values: Array) -> float:
    """The root mean square."""
    return float(np.sqrt(np.mean(np.square(values)))) if np.size(values) else 0.0


def differs(candidate: Array, reference: Array, allowed: float, noise: float = 0.0) -> bool:
    """A value that is not finite counts as a difference."""
    if np.shape(candidate) != np.shape(reference):
        return True
    return not size(candidate - reference) <= allowed + _NOISE_FACTOR * noise


def scales(arrays: Sequence[Array]) -> list[float]:
    """What to measure errors against. Where a true gradient is zero, all of it is rounding."""
    sizes = [size(array) for array in arrays]
    return [own + 0.4 * max(sizes) or 1.0 for own in sizes]


def sample(value: Array) -> Array:
    flat = np.asarray(value).reshape(-1)
    # An odd stride does not keep to a few columns.
    return flat[:: flat.size // _SAMPLE | 1].astype(np.float64)


def jiggled(value: Array, rounding: float) -> Array:
    """Off by a rounding error, to see what difference that alone makes."""
    noise = np.random.default_rng(value.size).standard_normal(value.shape)
    return (value * (1 + rounding * noise)).astype(value.dtype)
