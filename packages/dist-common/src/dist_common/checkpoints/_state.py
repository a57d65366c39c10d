"""All that a fit carries from one step to the next, and how it is put back."""

import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any, final

import numpy as np

from .._contract import Part, Recipe, Tree, TunableExecutor
from .._log import logger
from ..keras_api import parts
from ..training import _keras
from ..training._bound import Bound
from ..training._feed import Feed
from . import _digests, _legacy, _randomness
from ._callbacks import Callbacks
from ._setup import Setup
from ._variables import Variables

Content = dict[str, Any]

_SHOWN_NAMES = 3
_advised: weakref.WeakSet[Any] = weakref.WeakSet()


@final
class State:
    def __init__(self, bound: Bound, variables: Variables, callbacks: Callbacks) -> None:
        self._bound, self._variables, self._callbacks = bound, variables, callbacks
        model = bound.model
        self._setup = (
            Setup(model, variables) if callbacks.changes_model or model.run_eagerly else None
        )
        self._first_draws = {name: _digest(g) for name, g in _randomness.GLOBAL.items()}
        self._runner: object = None

    def note_first_step(self, batch: Tree | Part) -> None:
        runner = self._bound.runner("train")
        if self._setup and runner is not self._runner:
            self._setup.note_trace()
        self._runner = runner
        if runner not in _advised and self._variables.reach.code:
            _advised.add(runner)
            if (hidden := self._hidden_state(batch)) and self._bound.runtime.is_chief:
                logger.warning("This fit cannot be resumed before its end: %s", hidden)

    def _hidden_state(self, batch: Tree | Part) -> str | None:
        runner = self._bound.runner("train")
        if not isinstance(runner.executor, TunableExecutor):
            return None
        with runner.turn:
            return runner.executor.hidden_state(batch)

    def capture(self, is_between_epochs: bool) -> tuple[dict[str, Any], Content, list[Any]]:
        """The variables by name, all else, and those variables that change with every step."""
        self._variables.look_again()
        model, reaches = self._bound.model, self._callbacks.reaches()
        variables = self._variables.with_those_of(reaches.values())
        names = {id(variable): name for name, variable in variables.items()}
        optimizers = self._variables.optimizers()
        recipes = {mode: self._bound.runner(mode).recipe for mode in ("train", "test")}
        draws = {name: _randomness.state_of(g) for name, g in _randomness.GLOBAL.items()}
        content = self._callbacks.snapshot(reaches) | {
            "names": list(variables),
            "optimizers": {
                name: (type(part).__name__, [list(v.shape) for v in part.variables])
                for name, part in optimizers.items()
            },
            "averages": {
                names[id(weight)]: names[id(average)]
                for weight, average in parts.moving_averages(model)
            },
            "setup": self._setup and self._setup.snapshot(is_between_epochs),
            "recipes": {mode: r and dataclasses.asdict(r) for mode, r in recipes.items()},
            "global_seed": _keras.global_seed_state(),
            "draws": {
                name: (self._first_draws[name], draws[name])
                for name, generator in _randomness.GLOBAL.items()
                if _digest(generator) != self._first_draws[name]
            },
        }
        slots = [v for part in optimizers.values() for v in part.variables]
        return variables, content, [*slots, *model.metrics_variables]

    def restore_model(
        self, saved: Content, feed: Feed, sample: Tree | Part, callbacks: Any | None, is_last: bool
    ) -> None:
        """With Keras's `callbacks`, steps are to follow. It can be done again until `is_last`."""
        bound, setup = self._bound, saved.get("setup") if self._setup else None
        own_rows = sample.batch if isinstance(sample, Part) else sample
        if self._setup and setup:
            self._setup.restore(setup, self._callbacks.reaches().values())
        if bound.runner("train") is not self._runner:
            self._runner = runner = bound.begin("train", lambda: own_rows)
            if saved["facts"]["topology"] == str(bound.runtime):
                for mode, fields in saved["recipes"].items():
                    bound.runner(mode).pin(fields and Recipe(**fields))
            if self._setup and setup and not bound.model.run_eagerly:
                as_then = self._setup.while_tracing(
                    dict(zip(saved["names"], saved["variables"], strict=True))
                )
                for each in (bound.runner("train"), bound.runner("test")):
                    each.executor.while_tracing = as_then
            runner.build(own_rows)
            if set(saved.get("names", ())) - set(self._variables_now()) and bound.model.run_eagerly:
                runner.run_batch(sample)  # Only a step makes them, and all that it does is undone.
            if callbacks is not None:
                self._check_resumable(saved, sample)
                runner.ready(feed, sample, callbacks)
        self._assign(saved, is_last)
        _keras.set_global_seed_state(saved["global_seed"])
        if self._setup and setup:
            self._setup.put(setup["latest"])
            self._setup.note_restored()

    def _check_resumable(self, saved: Content, sample: Tree | Part) -> None:
        problem = self._hidden_state(sample) if self._variables.reach.code else None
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
            f"Nothing in {self._bound.runtime.plan.checkpoint_dir} was changed. To start over, use "
            "another checkpoint_dir; dist.restore loads the weights."
        )

    def _variables_now(self) -> dict[str, Any]:
        self._variables.look_again()
        return self._variables.with_those_of(self._callbacks.reaches().values())

    def _assign(self, saved: Content, is_last: bool) -> None:
        variables, stored = self._variables_now(), saved["variables"]
        names = saved.get("names") or _legacy.names_for(self._bound.model, variables, len(stored))
        values = dict(zip(names, stored, strict=True))
        unfit = [
            name
            for name, value in values.items()
            # Callbacks make some only as they begin.
            if (tuple(variables[name].shape) != value.shape if name in variables else is_last)
        ]
        # The chief has saved, and its callbacks may hold more than the other ranks'.
        if unfit := self._bound.runtime.topology.group.broadcast(unfit, "a checkpoint"):
            raise self.cannot_resume(
                f"the checkpoint has {_some(unfit)}, which the script has not made, or with "
                "another shape. If a callback makes it during the fit, make it before the fit."
            )
        with self._bound.runner("train").turn:
            assign(variables, values, keeps_values=not is_last)

    def restore_draws(self, saved: Content) -> None:
        """Where they began alike, what the script draws next is what it drew then."""
        for name, (first, state) in saved.get("draws", {}).items():
            if first == self._first_draws[name]:
                _randomness.set_state(_randomness.GLOBAL[name], state)


def assign(variables: Mapping[str, Any], values: Mapping[str, Any], keeps_values: bool) -> None:
    for name in (name for name in values if name in variables):
        value = values[name]
        # A step consumes the arrays that are on a device.
        variables[name].assign(
            value.copy() if keeps_values and not isinstance(value, np.ndarray) else value
        )


def _digest(generator: Any) -> str:
    return _digests.short(_randomness.digest_of(_randomness.state_of(generator)))


def _some(names: list[str]) -> str:
    more = len(names) - _SHOWN_NAMES
    return ", ".join(names[:_SHOWN_NAMES]) + f" and {more} more" * (more > 0)
