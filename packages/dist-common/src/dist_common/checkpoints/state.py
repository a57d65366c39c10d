"""All that a fit carries from one step to the next, and how it is put back."""

import dataclasses
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, final

import numpy as np

from .. import keras_api
from ..arrays import short_digest
from ..contract import Executor, LocalBatch, Mode, Model, Recipe, Tree, TunableExecutor, Way
from ..execution import ExecutionContext
from ..inspection import random_states
from ..log import logger
from . import _legacy
from ._callbacks import Callbacks
from ._setup import Setup
from ._variables import Variables

Content = dict[str, Any]

_SHOWN_NAMES = 3
_advised: weakref.WeakSet[Any] = weakref.WeakSet()


@final
class State:
    def __init__(
        self, model: Model, context: ExecutionContext, variables: Variables, callbacks: Callbacks
    ) -> None:
        self._model, self._context = model, context
        self._variables, self._callbacks = variables, callbacks
        self._setup = (
            Setup(model, variables) if callbacks.changes_model or model.run_eagerly else None
        )
        self._first_draws = {name: _digest(g) for name, g in random_states.GLOBAL.items()}

    def note_trace(self, executor: Executor, batch: Tree | LocalBatch) -> None:
        """Before an executor's first step."""
        if self._setup:
            self._setup.note_trace()
        if executor not in _advised:
            _advised.add(executor)
            if (hidden := self._hidden_state(executor, batch)) and self._context.is_chief:
                logger.warning("This fit cannot be resumed before its end: %s", hidden)

    def _hidden_state(self, executor: Executor, batch: Tree | LocalBatch) -> str | None:
        if self._variables.reach.code and isinstance(executor, TunableExecutor):
            return executor.hidden_state(batch)
        return None

    def capture(
        self, recipes: Mapping[Mode, Recipe | None], is_between_epochs: bool
    ) -> tuple[dict[str, Any], Content, list[Any]]:
        """The variables by name, all else, and those variables that change with every step."""
        self._variables.look_again()
        model, reaches = self._model, self._callbacks.reaches()
        variables = self._variables.with_those_of(reaches.values())
        names = {id(variable): name for name, variable in variables.items()}
        optimizers = self._variables.optimizers()
        draws = {name: random_states.state_of(g) for name, g in random_states.GLOBAL.items()}
        content = self._callbacks.snapshot(reaches) | {
            "names": list(variables),
            "optimizers": {
                name: (type(part).__name__, [list(v.shape) for v in part.variables])
                for name, part in optimizers.items()
            },
            "averages": {
                names[id(weight)]: names[id(average)]
                for weight, average in keras_api.moving_averages(model)
            },
            "setup": self._setup and self._setup.snapshot(is_between_epochs),
            "recipes": {mode: r and dataclasses.asdict(r) for mode, r in recipes.items()},
            "global_seed": (seeds := keras_api.global_seed_generator()) and seeds.state.numpy(),
            "draws": {
                name: (self._first_draws[name], draws[name])
                for name, generator in random_states.GLOBAL.items()
                if _digest(generator) != self._first_draws[name]
            },
        }
        slots = [v for part in optimizers.values() for v in part.variables]
        return variables, content, [*slots, *model.metrics_variables]

    def restore_setup(self, saved: Content) -> None:
        """What callbacks had frozen, set or compiled, which precedes the trace."""
        if self._setup and saved.get("setup"):
            self._setup.restore(saved["setup"], self._callbacks.reaches().values())

    def recipes(self, saved: Content) -> dict[Mode, Recipe]:
        """The earlier run's, if it had the same topology."""
        if saved["facts"]["topology"] != str(self._context):
            return {}
        chosen = saved["recipes"].items()
        return {
            mode: Recipe(
                r["fused"],
                r["xla"],
                r["rewrites"],
                way=Way(**r.get("way", {})),
                stops_at_nan=r.get("stops_at_nan", False),
            )
            for mode, r in chosen
            if r
        }

    def trace_as_saved(self, saved: Content, executors: Iterable[Executor]) -> None:
        if self._setup and saved.get("setup") and not self._model.run_eagerly:
            stored = dict(zip(saved["names"], saved["variables"], strict=True))
            as_then = self._setup.while_tracing(stored)
            for executor in executors:
                executor.while_tracing = as_then

    def lacks_variables(self, saved: Content) -> bool:
        return bool(set(saved.get("names", ())) - set(self._variables_now()))

    def check_resumable(
        self, saved: Content, executor: Executor, sample: Tree | LocalBatch
    ) -> None:
        problem = self._hidden_state(executor, sample)
        if lost := saved.get("lost"):
            problem = (
                f"a callback that changes the training remembers {_some(lost)}, which a checkpoint "
                "cannot hold. Give that callback get_state and set_state methods."
            )
        if problem:
            raise self.cannot_resume(problem)

    def cannot_resume(self, problem: str) -> RuntimeError:
        return RuntimeError(
            f"This fit would not end as an unbroken one does, so it is not resumed: {problem} "
            f"Nothing in {self._context.plan.checkpoint_dir} was changed. To start over, use "
            "another checkpoint_dir; dist.restore loads the weights."
        )

    def _variables_now(self) -> dict[str, Any]:
        self._variables.look_again()
        return self._variables.with_those_of(self._callbacks.reaches().values())

    def restore_values(self, saved: Content, is_last: bool) -> None:
        """It can be done again until `is_last`."""
        variables, stored = self._variables_now(), saved["variables"]
        names = saved.get("names") or _legacy.names_for(self._model, variables, len(stored))
        values = dict(zip(names, stored, strict=True))
        unfit = [
            name
            for name, value in values.items()
            # Callbacks make some only as they begin.
            if (tuple(variables[name].shape) != value.shape if name in variables else is_last)
        ]
        # The chief has saved, and its callbacks may hold more than the other ranks'.
        if unfit := self._context.topology.group.broadcast(unfit, "a checkpoint"):
            raise self.cannot_resume(
                f"the checkpoint has {_some(unfit)}, which the script has not made, or with "
                "another shape. If a callback makes it during the fit, make it before the fit."
            )
        assign(variables, values, keeps_values=not is_last)
        if (seeds := keras_api.global_seed_generator()) and saved["global_seed"] is not None:
            seeds.state.assign(saved["global_seed"])
        if self._setup and saved.get("setup"):
            self._setup.put(saved["setup"]["latest"])
            self._setup.note_restored()

    def restore_draws(self, saved: Content) -> None:
        """Where they began alike, what the script draws next is what it drew then."""
        for name, (first, state) in saved.get("draws", {}).items():
            if first == self._first_draws[name]:
                random_states.set_state(random_states.GLOBAL[name], state)


def assign(variables: Mapping[str, Any], values: Mapping[str, Any], keeps_values: bool) -> None:
    for name in (name for name in values if name in variables):
        value = values[name]
        # A step consumes the arrays that are on a device.
        variables[name].assign(
            value.copy() if keeps_values and not isinstance(value, np.ndarray) else value
        )


def _digest(generator: Any) -> str:
    return short_digest(random_states.digest_of(random_states.state_of(generator)))


def _some(names: list[str]) -> str:
    more = len(names) - _SHOWN_NAMES
    return ", ".join(names[:_SHOWN_NAMES]) + f" and {more} more" * (more > 0)
