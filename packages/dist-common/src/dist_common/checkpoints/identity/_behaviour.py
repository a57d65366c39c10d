"""What the user's own layers, losses and steps do: one step on made-up weights and input."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from ...arrays import arrays_in, is_dense, map_arrays, row_count
from ...contract import Model, Tree, TunableExecutor
from ...execution import ExecutionContext
from ...keras_api import spare_seed_generator
from ...log import logger
from ...memory import Planner
from ...model import state_bytes
from ...proof.layers import rounding_of
from ...proof.randomness import constant_draws
from ...proof.tolerance import size

Behaviour = dict[str, Any]

# The state is copied to the host and back.
_MAX_STATE_BYTES = 256 << 20
_TOLERANCE, _COARSE_TOLERANCE = 2e-3, 5e-2
_FLOAT32_ROUNDING = 2e-7


def behaviour_of(
    model: Model,
    context: ExecutionContext,
    sample: Tree,
    variables: Sequence[Any],
    optimizers: Sequence[Any],
) -> Behaviour | None:
    """None where such a step cannot be taken, or would leave a trace."""
    executor = context.topology.executor(model, "train")
    if not isinstance(executor, TunableExecutor) or model.run_eagerly:
        return None
    is_small = (
        state_bytes(v for v in variables if isinstance(v, keras.Variable)) <= _MAX_STATE_BYTES
    )
    if not is_small or not row_count(sample) or not is_dense(sample):
        return None
    batch = _made_up_batch(sample)
    saved = [(variable, np.array(variable.numpy())) for variable in variables]
    metrics = set(map(id, model.metrics_variables))
    slots = {id(variable) for optimizer in optimizers for variable in optimizer.variables}
    before = [
        (variable, _made_up(value, id(variable) in slots))
        for variable, value in saved
        if id(variable) not in metrics and value.dtype.kind not in "OSUT"
    ]
    try:
        with spare_seed_generator(), constant_draws(lambda _: None):
            model.reset_metrics()
            for variable, value in before:
                variable.assign(value)
            logs = _step(executor, Planner(model, "train", executor, context, is_quiet=True), batch)
        changes = [_change(value, v.numpy()) for v, value in before if _is_float(value)]
    except Exception as error:  # Made-up input may be invalid. Then the code itself has to agree.
        logger.debug("%s cannot take a step on made-up input: %s", model.name, error)
        return None
    finally:
        executor.sync()
        for variable, value in saved:
            variable.assign(value)
    if logs is None or not np.isfinite([*logs, *(n for change in changes for n in change)]).all():
        return None
    return {
        "batch": repr([(tuple(a.shape), a.dtype.kind) for a in arrays_in(batch)]),
        "device": context.device_type,
        "is_coarse": rounding_of(model) > _FLOAT32_ROUNDING,
        "keras": keras.__version__,
        "logs": logs,
        "changes": changes,
    }


def _step(executor: TunableExecutor, planner: Planner, batch: Tree) -> list[float] | None:
    executor.begin(lambda: batch)
    if executor.has_side_effects(batch):
        return None
    recipe = dataclasses.replace(executor.stock_recipe(), way=planner.room_for(batch).way)
    logs = executor.fetch(executor.run_batch(batch, recipe))
    executor.sync()
    # Their keys may be automatic names.
    return sorted(float(np.mean(np.asarray(value, np.float64))) for value in arrays_in(logs))


def _noise(shape: Sequence[int], seed: int = 0) -> np.ndarray[Any, Any]:
    """From 0 to 1. A bit generator's stream is the same in every release of NumPy."""
    return (np.random.PCG64(seed).random_raw(math.prod(shape)) / 2.0**64).reshape(shape)


def _is_float(array: np.ndarray[Any, Any]) -> bool:
    return "float" in array.dtype.name


def _made_up_batch(sample: Tree) -> Tree:
    seeds = iter(range(1, 1 << 30))

    def like(array: Any, low: float) -> np.ndarray[Any, Any]:
        array = np.asarray(array)
        noise = _noise(array.shape, next(seeds))
        # Zero and one are valid as tokens, labels and masks alike.
        return (low + (1 - low) * noise if _is_float(array) else noise > 0.3).astype(array.dtype)

    x, *rest = sample if isinstance(sample, tuple) else (sample,)
    made = map_arrays(lambda a: like(a, -1), x), *map_arrays(lambda a: like(a, 0), rest)
    return made if isinstance(sample, tuple) else made[0]


def _made_up(value: np.ndarray[Any, Any], is_optimizers: bool) -> np.ndarray[Any, Any]:
    if not _is_float(value):
        is_count_or_seed = is_optimizers or value.shape in ((), (2,))
        return np.full_like(value, 7) if is_count_or_seed else value
    if is_optimizers:  # With second moments of zero, rounding would decide the sign of a step.
        return np.full_like(value, 1e-3 if value.ndim else 0.05)
    noise = _noise(value.shape, value.size)
    if value.ndim < 2:  # Variances have to be positive.
        return np.asarray(0.2 + 0.6 * noise, value.dtype)
    return np.asarray(
        (noise - 0.5) * 3 / math.sqrt(max(1, math.prod(value.shape[:-1]))), value.dtype
    )


def _change(before: np.ndarray[Any, Any], after: Any) -> list[float]:
    """Its size, its length along a fixed direction, and what rounding alone may do to these."""
    change = np.asarray(after, np.float64) - before.astype(np.float64)
    direction = _noise(change.shape, 1) - 0.5
    along = float(np.sum(change * direction)) / math.sqrt(max(1, change.size))
    return [size(change), along, 4 * _FLOAT32_ROUNDING * size(before.astype(np.float64))]


def behave_alike(then: Behaviour | None, now: Behaviour | None) -> bool | None:
    """None if they cannot be compared."""
    if not then or not now or then["batch"] != now["batch"]:
        return None
    if [len(then[key]) for key in ("logs", "changes")] != [len(now["logs"]), len(now["changes"])]:
        return False
    is_coarse = then["is_coarse"] or {then["device"], now["device"]} != {"cpu"}
    tolerance = _COARSE_TOLERANCE if is_coarse else _TOLERANCE
    ours, theirs = (np.reshape(side["changes"], (-1, 3)) for side in (then, now))
    # Where a true gradient is zero, all of it is rounding.
    scale = ours[:, :1] + 0.05 * np.median(ours[:, 0]) if len(ours) else 0
    allowed = tolerance * scale + ours[:, 2:]
    if (np.abs(ours - theirs)[:, :2] <= allowed).all() and np.allclose(
        then["logs"], now["logs"], rtol=tolerance, atol=1e-6
    ):
        return True
    # The step runs Keras's layers too, and another release may compute these otherwise.
    return False if then.get("keras", "3.16.0") == now["keras"] else None
