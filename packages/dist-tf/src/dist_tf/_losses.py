"""Losses over the global batch.

Each replica computes a *part*, and the parts add up to the loss of one device; so do their
gradients. Code outside `compute_loss` sees the whole loss's value with the part's gradient.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from dist_common import Mode, Model, Tree
from dist_common.training import layers_of, map_arrays, row_count

from . import _keras
from ._replica import Replica

Stock = Callable[..., Any]
_PROBE_ROWS = 8
_PROBE_COPIES = 4


def loss(
    replica: Replica, stock: Stock, self: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> Any:
    if "loss" in replica.within:
        return stock(self, y_true, y_pred, sample_weight)
    with replica.inside("loss"):
        value = stock(self, y_true, y_pred, sample_weight)
        per_row, divisor = replica.notes["reduction"]
        if value.shape.rank and per_row:
            return value
        if not replica.split:
            part = value / replica.count
        elif not per_row or isinstance(self, keras.losses.Circle):
            # The function mixes rows, as Dice does, so it gets them all.
            part = stock(self, *gather(replica, (y_true, y_pred, sample_weight))) / replica.count
        elif self.reduction == "sum":
            part = value
        elif divisor is None:
            part = value * replica.share(value)
        else:
            part = value * tf.cast(
                tf.math.divide_no_nan(divisor, replica.sum(divisor)), value.dtype
            )
    return part if "total" in replica.within else _whole_value(replica, part)


def gather(replica: Replica, tensors: Tree) -> Tree:
    """All replicas' rows, with their masks. A scalar weight has no rows."""

    def with_mask(tensor: Any) -> Any:
        if not getattr(tensor, "ndim", 0):
            return tensor
        gathered = replica.gather(tensor)
        if (mask := _keras.get_mask(tensor)) is not None:
            _keras.set_mask(gathered, replica.gather(tf.cast(mask, tf.float32)) > 0)
        if (logits := _keras.logits_of(tensor)) is not None:
            _keras.set_logits(gathered, replica.gather(logits))
        return gathered

    return map_arrays(with_mask, tensors)


def reduce(
    replica: Replica,
    stock: Stock,
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    """Notes for `loss` what this replica's mean was divided by, where that is not its rows."""
    values = keras.ops.convert_to_tensor(values, dtype=dtype)
    divisor = None
    if reduction == "mean_with_sample_weight" and (sample_weight is not None or mask is not None):
        weights = _keras.apply_mask(sample_weight, mask, dtype=values.dtype, reduction=reduction)
        weights = tf.cast(weights, tf.float32)
        # One weight for all rows is the same on every replica, and is not summed over them.
        divisor = tf.reduce_sum(weights) if weights.shape.rank else None
    elif mask is not None:
        divisor = tf.reduce_sum(tf.cast(mask, tf.float32))
    elif isinstance(values, tf.RaggedTensor):
        divisor = tf.cast(tf.size(values), tf.float32)
    replica.notes["reduction"] = values.shape.rank != 0, divisor
    return stock(values, sample_weight=sample_weight, mask=mask, reduction=reduction, dtype=dtype)


def leave_unscaled(replica: Replica, stock: Stock, value: Any) -> Any:
    """Keras gives each replica an equal weight, which is right only for equal parts."""
    return value


def additional(replica: Replica, stock: Stock, model: Model, term: Any) -> Any:
    """A regularizer or an `add_loss` term."""
    value = stock(model, term)
    summed = next(replica.notes["summed"], False)
    return value if summed and replica.split else value * replica.share(value)


def total(replica: Replica, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    if "total" in replica.within:
        return stock(*args, **kwargs)
    replica.notes["summed"] = iter(replica.shared.summed_losses)
    with replica.inside("total"):
        part = tf.convert_to_tensor(stock(*args, **kwargs))
    if not part.shape.rank:
        return _whole_value(replica, part)
    return part if replica.split else _with_gradient_of(part / replica.count, part)


def for_logging(replica: Replica, stock: Stock, value: Any) -> Any:
    """What a loss tracker must get, given that Keras weights it by this replica's rows."""
    if value.shape.rank:
        return replica.gather(tf.stop_gradient(value)) if replica.split else value
    return value / replica.share(value) if "total" in replica.within else value


def _whole_value(replica: Replica, part: Any) -> Any:
    value = replica.sum(tf.stop_gradient(part)) if replica.split else part * replica.count
    return _with_gradient_of(part, value)


def _with_gradient_of(part: Any, value: Any) -> Any:
    return tf.grad_pass_through(lambda _: tf.stop_gradient(value))(part)


def find_summed(model: Model, mode: Mode, batch: Tree) -> list[bool]:
    """Tells for each `add_loss` term whether it sums over rows, by repeating a few rows.

    A mean stays as it is and a sum grows. Keras's own layers add means only.
    """
    layers = layers_of(model)
    custom = any(not type(layer).__module__.startswith("keras.") for layer in layers)
    # A layer that no call uses stays unbuilt for good, and is no obstacle.
    built = model.built and (bool(model.weights) or all(layer.built for layer in layers))
    x = keras.utils.unpack_x_y_sample_weight(batch)[0]
    if mode == "predict" or not custom or not built or not row_count(x):
        return []

    def terms(copies: int, training: bool) -> list[float]:
        rows = map_arrays(lambda array: tf.concat([array[:_PROBE_ROWS]] * copies, 0), x)
        return [abs(float(tf.reduce_sum(t))) for t in _keras.added_losses(model, rows, training)]

    def term_count(training: bool) -> int:
        """By tracing, so that a model with no such terms is not run at all."""
        call = tf.function(lambda x: _keras.added_losses(model, x, training), autograph=False)
        return len(call.get_concrete_function(x).structured_outputs)

    try:
        count = term_count(mode == "train")
        if not count:
            return []
        # Without dropout the comparison is exact, but some terms exist only in training.
        training = mode == "train" and term_count(False) != count
        once, repeated = terms(1, training), terms(_PROBE_COPIES, training)
    except Exception:  # A custom step need not call the model on x, so this call may not be valid.
        return []
    return [many > 2 * one for one, many in zip(once, repeated, strict=False)]
