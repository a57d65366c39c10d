"""A block's steps as one compiled loop."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from dist_common.contract import STEPS_DONE, Tree

from ..keras_api import State

Step = Callable[[State, Tree], tuple[Tree, State]]


def until_nan(step: Step, state: State, data: Tree, rows: Any, start: Any, stop: Any) -> Any:
    """Like `over_block`, but it ends after a step whose loss is not finite."""
    logs = jax.eval_shape(step, state, _batch(data, rows, 0))[0]
    if not isinstance(logs, dict) or "loss" not in logs:
        return over_block(step, False, state, data, rows, start, stop)
    index, logs, state = jax.lax.while_loop(
        lambda carry: (carry[0] < stop) & jnp.isfinite(carry[1]["loss"]).all(),
        lambda carry: (carry[0] + 1, *step(carry[2], _batch(data, rows, carry[0]))),
        (start, jax.tree.map(jnp.zeros_like, logs), state),
    )
    return logs | {STEPS_DONE: index - start}, state


def _batch(data: Tree, rows: Any, index: Any) -> Tree:
    return jax.tree.map(lambda array: array[index if rows is None else rows[index]], data)


def over_block(
    step: Step, stacks: bool, state: State, data: Tree, rows: Any, start: Any, stop: Any
) -> Any:
    """The last result, or with `stacks` all of them, and the state.

    The bounds are arguments, not constants, so one program serves blocks of any length.
    """

    def run(index: Any, state: State) -> Any:
        return step(state, _batch(data, rows, index))

    def advance(index: Any, carry: Any) -> Any:
        result, state = run(index, carry[1])
        if stacks:
            result = jax.tree.map(lambda stack, new: stack.at[index].set(new), carry[0], result)
        return result, state

    capacity = (len(jax.tree.leaves(data)[0] if rows is None else rows),) if stacks else ()
    shapes = jax.eval_shape(run, 0, state)[0]
    empty = jax.tree.map(lambda s: jnp.zeros(capacity + s.shape, s.dtype), shapes)
    return jax.lax.fori_loop(start, stop, advance, (empty, state))
