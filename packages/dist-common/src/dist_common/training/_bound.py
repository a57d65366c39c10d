"""What a bound model keeps between calls."""

from collections.abc import Callable
from typing import final

from .._contract import Mode, Model, Recipe
from .._runtime import Runtime
from . import _keras
from ._feed import Feed
from ._policy import is_mixed, keep_outputs_in_float32
from ._runner import Runner


@final
class Bound:
    def __init__(self, model: Model, runtime: Runtime) -> None:
        self.model = model
        self.runtime = runtime
        #: The arguments that the user gave to `compile`.
        self.explicit: set[str] = set()
        #: The validation input of the `fit` in progress.
        self.validation: Feed | None = None
        #: Whether that `fit` has been told to save and end.
        self.interrupted: Callable[[], bool] = lambda: False
        self._runners: dict[Mode, tuple[object, Runner]] = {}

    def move_to(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._runners.clear()

    def runner(self, mode: Mode) -> Runner:
        """Compiled programs last as long as Keras's own would: until the next `compile`."""
        function = _keras.step_function(self.model, mode)
        made_for, runner = self._runners.get(mode, (None, None))
        if runner is None or made_for is not function:
            if is_mixed(self.runtime.plan.policy):
                keep_outputs_in_float32(self.model)
            runner = Runner(self.model, mode, self.runtime, self._allows)
            self._runners[mode] = function, runner
        return runner

    def _allows(self, recipe: Recipe) -> bool:
        """What the user set, in `compile` or as an attribute, is not up for tuning."""
        model = self.model
        steps_fixed = "steps_per_execution" in self.explicit or model.steps_per_execution > 1
        xla_fixed = (
            "jit_compile" in self.explicit
            or model.jit_compile != _keras.automatic_jit_compile(model)
        )
        return (not steps_fixed or recipe.fused == (model.steps_per_execution > 1)) and (
            not xla_fixed or recipe.xla == bool(model.jit_compile)
        )
