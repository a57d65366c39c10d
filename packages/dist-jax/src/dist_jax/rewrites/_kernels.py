"""Keras's kernels, where they would give another result, or take every row on every device.

Keras picks them by JAX's default platform, which need not be the step's. A wrong result is avoided
outside steps too, so that `model(x)` agrees with `predict`.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import keras
from dist_common.context_vars import setting
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .. import keras_api

Kernel = Callable[..., Any]
# Finite, so that a row with nothing to attend to gives no NaN.
_MASKED = -1e38
_device_type: ContextVar[str | None] = ContextVar("device_type", default=None)


def kernels_for(device_type: str) -> AbstractContextManager[None]:
    return setting(_device_type, device_type)


def _is_on_cpu(array: Any) -> bool:
    if device_type := _device_type.get():
        return device_type == "cpu"
    is_placed = not isinstance(array, jax.core.Tracer) and getattr(array, "committed", False)
    return is_placed and all(device.platform == "cpu" for device in array.devices())


def _rows_axis() -> tuple[Mesh, str] | None:
    """Of a step on several devices, unless its own code is written per device already."""
    distribution = keras.distribution.distribution() if _device_type.get() else None
    if distribution is None or jax.sharding.get_abstract_mesh().manual_axes:
        return None
    mesh, axis = distribution.device_mesh.backend_mesh, distribution.batch_dim_name
    return (mesh, axis) if mesh.shape[axis] > 1 else None


def _mesh_of_rows_only() -> Mesh | None:
    """On a mesh with a second axis, the user has said how the weights are divided."""
    found = _rows_axis()
    return found[0] if found and found[0].size == found[0].shape[found[1]] else None


def on_own_rows(kernel: Kernel, arrays: Sequence[Any], axes: Sequence[Any], out_axes: Any) -> Any:
    """Each device runs the kernel on its rows. Axes say where those lie, as they do for `vmap`."""
    if not (found := _rows_axis()):
        return kernel(*arrays)
    (mesh, name), rows = found, arrays[0].shape[axes[0]]

    def padded(array: Any, axis: int | None) -> Any:
        if axis is None:
            return array
        spare = -rows % mesh.shape[name]
        return jnp.pad(array, [(0, spare * (i == axis)) for i in range(array.ndim)], "edge")

    def trimmed(axis: int, part: Any) -> Any:
        return jax.tree.map(lambda array: jax.lax.slice_in_dim(array, 0, rows, axis=axis), part)

    def spec(axis: int | None) -> PartitionSpec:
        return PartitionSpec(*[] if axis is None else [None] * axis + [name])

    specs = {"in_specs": tuple(map(spec, axes)), "out_specs": jax.tree.map(spec, out_axes)}
    results = jax.shard_map(kernel, mesh=mesh, check_vma=False, **specs)(*map(padded, arrays, axes))
    return jax.tree.map(trimmed, out_axes, results)


def fourier(signal_axes: int, stock: Kernel, /, x: Any, *args: Any, **kwargs: Any) -> Any:
    parts, nest = jax.tree.flatten(x)  # A signal, or its real and imaginary parts.
    shapes = {jnp.shape(part) for part in parts}
    if not _rows_axis() or len(shapes) != 1 or len(shapes.pop()) <= signal_axes:
        return stock(x, *args, **kwargs)
    parts = list(map(keras.ops.convert_to_tensor, parts))
    return on_own_rows(
        lambda *own: stock(jax.tree.unflatten(nest, own), *args, **kwargs),
        parts,
        [0] * len(parts),
        0,
    )


def convolution(stock: Kernel, /, inputs: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """A kernel is small beside the images, so it is the one that travels."""
    if mesh := _mesh_of_rows_only():
        whole = NamedSharding(mesh, PartitionSpec())
        kernel = jax.lax.with_sharding_constraint(keras.ops.convert_to_tensor(kernel), whole)
    return stock(inputs, kernel, *args, **kwargs)


def each_image(stock: Kernel, layer: Any, /, images: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(images, jax.core.Tracer) or images.ndim != 4:
        return stock(layer, images, *args, **kwargs)
    return on_own_rows(lambda own: stock(layer, own, *args, **kwargs), [images], [0], 0)


def cudnn_lstm(stock: Kernel, /, *arrays: Any, **options: Any) -> Any:
    """Keras answers NotImplementedError with its own loop."""
    if len(arrays) != len(axes := (0, 1, 1, None, 0)):
        return stock(*arrays, **options)  # Not Keras's call.
    *floats, lengths = arrays
    if any(map(_is_on_cpu, floats)) or floats[0].dtype == jnp.float64:
        raise NotImplementedError("cuDNN's LSTM takes float32 on a GPU")
    wide = [*(array.astype(jnp.float32) for array in floats), lengths]
    results = on_own_rows(functools.partial(stock, **options), wide, axes, axes[:3])
    return tuple(result.astype(floats[0].dtype) for result in results)


def lstm_in_order(stock: Kernel, inputs: Any, /, *args: Any, **options: Any) -> Any:
    if options.pop("go_backwards", False):
        inputs = jnp.flip(inputs, 1)
    return stock(inputs, *args, **options)


def attention(
    stock: Kernel,
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    scale: Any = None,
    is_causal: bool = False,
    flash_attention: bool | None = None,
    attn_logits_soft_cap: float | None = None,
) -> Any:
    arrays = jax.tree.map(keras.ops.convert_to_tensor, (query, key, value, bias, mask))
    query, key, value, bias, mask = arrays
    if attn_logits_soft_cap is not None:
        return _capped(query, key, value, bias, mask, scale, is_causal, attn_logits_soft_cap)
    platform = jax.devices()[0].platform
    if platform == "tpu" or (platform != "cpu" and _is_on_cpu(query)):
        flash_attention = False
    run = functools.partial(
        stock, scale=scale, is_causal=is_causal, flash_attention=flash_attention
    )
    if flash_attention is False or not _mesh_of_rows_only() or not keras_api.has_flash(*arrays[:4]):
        return run(*arrays)
    has_rows = (a is not None and a.ndim == query.ndim and len(a) == len(query) for a in arrays)
    axes = [0 if has else None for has in has_rows]
    return on_own_rows(run, arrays, axes, 0)


def _capped(
    query: Any, key: Any, value: Any, bias: Any, mask: Any, scale: Any, is_causal: bool, cap: float
) -> Any:
    """Keras leaves the cap out wherever it does not use Splash."""
    key, value = (jnp.repeat(a, query.shape[2] // a.shape[2], 2) for a in (key, value))
    logits = jnp.einsum("btnh,bsnh->bnts", query, key, preferred_element_type=jnp.float32)
    logits *= query.shape[-1] ** -0.5 if scale is None else scale
    logits = cap * jnp.tanh(logits / cap) + (0 if bias is None else bias)
    allowed = jnp.tri(query.shape[1], key.shape[1], dtype=bool) if is_causal else True
    allowed &= True if mask is None else mask.astype(bool)
    weights = jax.nn.softmax(jnp.where(allowed, logits, _MASKED))
    return jnp.einsum("bnts,bsnh->btnh", weights.astype(value.dtype), value)
