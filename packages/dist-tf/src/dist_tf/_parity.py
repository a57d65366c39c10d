"""Hooks that make a step across replicas give one device's numbers.

Each acts only on the thread of a bound model's replica, and otherwise calls Keras unchanged.
"""

import functools
from collections.abc import Callable
from typing import Any

from dist_common.training import hook, runs_in_our_loop

from . import _keras, _layers, _losses, _metrics, _optimizers
from ._replica import current_replica


def install() -> None:
    replacements: dict[str, Callable[..., Any]] = {
        "loss": _losses.loss,
        "reduce_loss": _losses.reduce,
        "scale_loss": _losses.leave_unscaled,
        "unscale_loss": _losses.for_logging,
        "compute_loss": _losses.total,
        "additional_loss": _losses.additional,
        "mean": _metrics.update_mean,
        "wrapped_mean": _metrics.update_wrapped_mean,
        "metrics_result": _metrics.all_results,
        "moments": _layers.batch_moments,
        "initialize": _layers.initialize_eagerly,
        "seed": _layers.draw_seed,
        "apply": _optimizers.apply,
        "sum_gradients": _optimizers.already_summed,
    }
    for role, replacement in replacements.items():
        for owner, name in _keras.HOOK_POINTS[role]:
            hook(owner, name, functools.partial(_on_replica, replacement))
    hook(*_keras.XLA_VETO, lambda stock, model: stock(model) and not runs_in_our_loop(model))


def _on_replica(
    replacement: Callable[..., Any], stock: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    replica = current_replica()
    if replica is None:
        return stock(*args, **kwargs)
    return replacement(replica, stock, *args, **kwargs)
