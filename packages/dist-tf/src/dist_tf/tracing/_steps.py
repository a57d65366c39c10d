"""A model's step as a function of the global batch."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, final

import tensorflow as tf
from dist_common.contract import Mode, Model, Tree

from .. import keras_api
from .one_device import OneDevice


class Step(ABC):
    """With `part`, a batch holds only this process's rows."""

    #: Whether XLA is a choice here.
    offers_xla = True
    #: Whether XLA takes the whole step, and so a loop around it too.
    compiles_whole = True
    #: Whether the functions with and without XLA come from one trace of the model.
    traces_once = False

    def __init__(self, model: Model, mode: Mode) -> None:
        self._model = model
        self._mode = mode
        self._name = f"{mode}_step"
        #: Keras variables that the traces change, whether or not the model holds them.
        self.assigned: dict[int, Any] = {}

    def forget(self) -> None:  # noqa: B027
        """The variables have moved, so that no trace may be used again."""

    def program(self, function: Any) -> Any:
        """The traced function that says what this one computes."""
        return function

    def variant(self, batch: Tree, part: bool) -> Hashable:
        """Batches of different variants need different traces, even under one signature."""
        return None

    def trace(self, batch: Tree, specs: Tree, xla: bool, part: bool) -> Any:
        """A concrete function of a batch that matches `specs`, of which `batch` is one."""
        xla = xla and self.compiles_whole
        function = tf.function(lambda b: self.run_eagerly(b), jit_compile=xla, autograph=False)
        return function.get_concrete_function(specs)

    def sketch(self, batch: Tree, specs: Tree, part: bool) -> Any:
        """Like `trace`, but only to be measured: every part is as large as the largest."""
        return self.trace(batch, specs, False, part)

    @abstractmethod
    def run_eagerly(self, batch: Tree, part: bool = False) -> Tree: ...


@final
class LocalStep(Step):
    def __init__(self, model: Model, mode: Mode, strategy: Any | None) -> None:
        super().__init__(model, mode)
        self._strategy = strategy

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def run_eagerly(self, batch: Tree, part: bool = False) -> Tree:
        step = getattr(self._model, self._name)
        return self._strategy.run(step, (batch,)) if self._strategy else step(batch)


@final
class UnsplitStep(Step):
    """On one device, with no exchange. Every copy of a mirrored variable gets each update."""

    offers_xla = compiles_whole = False

    def trace(self, batch: Tree, specs: Tree, xla: bool, part: bool) -> Any:
        with keras_api.outside_strategy_scope():
            return super().trace(batch, specs, xla, part)

    def run_eagerly(self, batch: Tree, part: bool = False) -> Tree:
        with OneDevice().active():
            return getattr(self._model, self._name)(batch)
