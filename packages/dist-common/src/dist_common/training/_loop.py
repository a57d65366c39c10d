"""The one loop: `fit`, `evaluate`, `predict` and their one-batch forms, for a bound model.

The signatures, the order of callbacks and the results are those of Keras's own methods.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras

from .._contract import Mode, Tree
from .._log import logger
from .._meter import measured, meter
from .._per_process import PerProcess, is_marked, unmarked
from .._report import Report
from ..checkpoints._fit import Checkpoints
from ..checkpoints._inputs import Inputs
from ..checkpoints._source import Source
from ..data._own_batches import Distinct
from ..loop._settings import check_same, settings_of_call
from . import _keras
from ._bound import Bound
from ._feed import Feed
from ._inputs import one_batch, open_feed, split_validation
from ._observers import runs_user_code
from ._pauses import Waits
from ._runner import Runner
from ._writers import for_this_rank


def _measured(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def run(bound: Bound, /, *args: Any, **kwargs: Any) -> Any:
        with measured(bound.runtime.tally):
            return call(bound, *args, **kwargs)

    return run


@_measured
def fit(
    bound: Bound,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str = True,
    class_weight: Any = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | list[int] = 1,
) -> Any:
    model, group = bound.model, bound.runtime.topology.group
    _keras.assert_compiled(model, "fit")
    if (limit := keras.config.max_epochs()) and limit < epochs:
        warnings.warn(f"Limiting epochs to {limit}", stacklevel=2)
        epochs = limit
    arguments = {
        "batch_size": batch_size,
        "validation_split": validation_split,
        "shuffle": shuffle,
        "class_weight": class_weight,
        "initial_epoch": initial_epoch,
        "steps_per_epoch": steps_per_epoch,
        "validation_steps": validation_steps,
        "validation_batch_size": validation_batch_size,
        "validation_freq": validation_freq,
    }
    if group.size > 1:
        shared = arguments | {"validation_data": "given" if validation_data is not None else None}
        if not is_marked((x, y, sample_weight)):
            del shared["class_weight"]  # The chief's go with its data, from which they often come.
        check_same(settings_of_call(epochs=epochs, **shared), group, "the arguments of fit")
    if validation_split and validation_data is None:
        data = x, y, sample_weight
        (x, y, sample_weight), validation_data = split_validation(data, validation_split)
    passes = max(1, epochs - initial_epoch)
    source = Source((x, y, sample_weight), model) if bound.runtime.plan.checkpoint_dir else None
    feed = _feed(
        bound, x, y, sample_weight, batch_size, steps_per_epoch, passes, shuffle, class_weight
    )
    validation = None
    if validation_data is not None:
        size = validation_batch_size or batch_size
        validation = _Validation(
            bound, validation_data, size, validation_steps, validation_freq, passes
        )
    _, callbacks = _begin(bound, "train", feed, callbacks, verbose, epochs)
    model.stop_training = False
    checkpoints = None
    if source:
        with meter().doing("saving"):
            inputs = Inputs(bound, feed, source, validation)
            checkpoints = Checkpoints(bound, inputs, callbacks, epochs, arguments)
    with checkpoints.active() if checkpoints else contextlib.nullcontext():
        callbacks.on_train_begin()
        remaining = range(_keras.first_epoch(model, initial_epoch), epochs)
        remaining, logs = checkpoints.resume(remaining) if checkpoints else (remaining, {})
        refresh = any(group.gather(runs_user_code(callbacks), "the start of fit"))
        runner = bound.runner("train")
        for epoch in remaining:
            runner.reset_metrics()
            callbacks.on_epoch_begin(epoch)
            if refresh:
                # Such a callback may have changed the arrays or the model, on any rank.
                feed.refresh()
                runner = bound.begin("train", feed.peek)
            if checkpoints:
                logs = checkpoints.train_epoch(epoch)
            else:
                logs = runner.final_logs(runner.run_pass(feed, callbacks))
            if validation and _keras.should_validate(model, epoch, validation_freq):
                validation_logs = validation.run(callbacks, refresh)
                if checkpoints:
                    checkpoints.after_steps()
                logs.update(validation_logs)
            callbacks.on_epoch_end(epoch, logs)
            if runner.agree_to_stop():
                break
        if checkpoints:
            checkpoints.finish(logs, trained=bool(remaining))
    if isinstance(model.optimizer, keras.optimizers.Optimizer) and epochs > 0:
        model.optimizer.finalize_variable_values(model.trainable_weights)
    callbacks.on_train_end(logs=logs)
    group.barrier("the end of fit")  # What the chief's callbacks wrote is there for all to read.
    if verbose and not group.rank:
        meter().charge("other")
        report = Report.of(meter().tally, bound.runtime.backend, bound.runtime.topology)
        logger.info("%s.fit\n%s", model.name, report)
    return model.history


class _Validation:
    """Goes through `model.evaluate`, which subclasses override, with the input opened once."""

    def __init__(
        self,
        bound: Bound,
        data: Any,
        batch_size: int | None,
        steps: int | None,
        frequency: int | list[int],
        passes: int,
    ) -> None:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(unmarked(data))
        x = PerProcess(x) if is_marked(data) else x
        self._bound = bound
        self._arguments = {
            "x": x,
            "y": y,
            "sample_weight": sample_weight,
            "batch_size": batch_size,
            "steps": steps,
        }
        self.frequency, self._passes = frequency, passes
        has_folder = bound.runtime.plan.checkpoint_dir
        self.source = Source((x, y, sample_weight), bound.model) if has_folder else None
        self._feed: Feed | None = None
        self._has_run, self._are_arrays = False, y is not None or _keras.takes_arrays(unmarked(x))
        if y is not None:  # Arrays are checked now. A stream is left alone until it is due.
            self.feed()

    def open_another(self) -> Feed:
        return _feed(self._bound, **self._arguments, passes=self._passes)

    def feed(self) -> Feed:
        if self._feed is None:
            self._feed = self.open_another()
            if self.source:
                self.source.watch(self._feed)
        return self._feed

    def run(self, callbacks: Any, refresh: bool) -> _keras.Logs:
        if refresh and self._are_arrays and not self._has_run:
            self._feed = None  # Keras opens them now, after callbacks may have changed them.
        if self._feed is None:
            with self._bound.waits or contextlib.nullcontext():
                self.feed()
        elif refresh:
            self._feed.refresh()
        self._bound.validation, self._has_run = self._feed, True
        try:
            logs = self._bound.model.evaluate(
                **self._arguments,
                callbacks=callbacks,
                return_dict=True,
                **{_keras.CACHED_VALIDATION: True},
            )
        finally:
            self._bound.validation = None
        return {f"val_{name}": value for name, value in logs.items()}


@_measured
def evaluate(
    bound: Bound,
    /,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    sample_weight: Any = None,
    steps: int | None = None,
    callbacks: Any = None,
    return_dict: bool = False,
    **kwargs: Any,
) -> Any:
    model = bound.model
    _keras.assert_compiled(model, "evaluate")
    feed = bound.validation if kwargs.pop(_keras.CACHED_VALIDATION, False) else None
    halt, waits = (bound.interrupted, bound.waits) if feed else (lambda: False, None)
    if kwargs:
        raise ValueError(f"Arguments not recognized: {kwargs}")
    if feed is None:
        if (group := bound.runtime.topology.group).size > 1:
            settings = settings_of_call(batch_size=batch_size, steps=steps)
            check_same(settings, group, "the arguments of evaluate")
        feed = _feed(bound, x, y, sample_weight, batch_size, steps)
    runner, callbacks = _begin(bound, "test", feed, callbacks, verbose, waits=waits)
    model.stop_evaluating = False
    callbacks.on_test_begin()
    runner.reset_metrics()
    last_step_logs = runner.run_pass(feed, callbacks, halt=halt, waits=waits)
    logs = _keras.pythonify_logs(runner.final_logs(last_step_logs))
    callbacks.on_test_end(logs)
    return logs if return_dict else _keras.in_metrics_order(model, logs)


@_measured
def predict(
    bound: Bound,
    x: Any,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    steps: int | None = None,
    callbacks: Any = None,
) -> Tree:
    feed = _feed(bound, x, None, None, batch_size, steps, predicts=True)
    runner, callbacks = _begin(bound, "predict", feed, callbacks, verbose)
    bound.model.stop_predicting = False
    callbacks.on_predict_begin()
    outputs = runner.run_pass(feed, callbacks)
    callbacks.on_predict_end()
    return outputs


def train_on_batch(
    bound: Bound,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    return_dict: bool = False,
) -> Any:
    if class_weight is not None:
        if sample_weight is not None:
            raise ValueError("Both sample_weight and class_weight were given. Pass only one.")
        sample_weight = _keras.weights_for_classes(unmarked(y), class_weight)
    return _logs_of_batch(bound, "train", (x, y, sample_weight), return_dict)


def test_on_batch(
    bound: Bound, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
) -> Any:
    return _logs_of_batch(bound, "test", (x, y, sample_weight), return_dict)


def predict_on_batch(bound: Bound, x: Any) -> Tree:
    batch = one_batch((x,), bound.runtime.topology.group, predicts=True)
    sample = batch.batches[0] if isinstance(batch, Distinct) else batch
    return bound.begin("predict", lambda: sample, checks_again=False).run_batch(batch)


def _logs_of_batch(bound: Bound, mode: Mode, batch: Tree, return_dict: bool) -> Any:
    _keras.assert_compiled(bound.model, f"{mode}_on_batch")
    batch = one_batch(batch, bound.runtime.topology.group)
    runner = bound.begin(mode, lambda: batch, checks_again=False)
    runner.reset_metrics()
    logs = _keras.pythonify_logs(runner.run_batch(batch))
    return logs if return_dict else _keras.in_metrics_order(bound.model, logs)


def _feed(
    bound: Bound,
    x: Any,
    y: Any,
    sample_weight: Any,
    batch_size: int | None,
    steps: int | None,
    passes: int = 1,
    shuffle: bool | str = False,
    class_weight: Any = None,
    predicts: bool = False,
) -> Feed:
    return open_feed(
        bound.runtime.topology,
        passes,
        (x, y, sample_weight),
        predicts,
        batch_size=batch_size,
        steps_per_epoch=steps,
        shuffle=shuffle,
        class_weight=class_weight,
        steps_per_execution=bound.model.steps_per_execution,
    )


def _begin(
    bound: Bound,
    mode: Mode,
    feed: Feed,
    callbacks: Any,
    verbose: int | str,
    epochs: int = 1,
    waits: Waits | None = None,
) -> tuple[Runner, Any]:
    """Readies the model and the input. Also returns the callback list."""

    def peek() -> Tree:
        with waits or contextlib.nullcontext():
            return feed.peek()

    with meter().doing("other" if bound.runner(mode).has_begun else "compiling"):
        runner = bound.begin(mode, peek)
    topology = bound.runtime.topology
    if waits:
        with waits:  # It ends a PyDataset's epoch, which may stall on any rank.
            feed.epochs.reset()
            topology.group.barrier("the opening of the input")
    elif mode != "predict":
        feed.epochs.reset()
    callbacks = _keras.callback_list(
        for_this_rank(callbacks, topology.group.rank),
        bound.model,
        add_history=mode == "train",
        verbose=0 if topology.group.rank else verbose,
        epochs=epochs,
        steps=feed.epochs.num_batches,
    )
    # Nothing else could change the arrays, so the copy is spared.
    if topology.snapshots_arrays and runs_user_code(callbacks):
        feed.snapshot()
    return runner, callbacks
