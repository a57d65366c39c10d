"""`fit` for a bound model: restore, seek, run, save.

The signature, the order of callbacks and the result are those of Keras's own method.
"""

import contextlib
import warnings
from typing import Any

import keras

from .. import keras_api
from ..checkpoints.inputs import Inputs
from ..checkpoints.source import Source
from ..data import Feed, split_validation
from ..log import logger
from ..model import check_same_arguments
from ..per_process import is_per_process
from ..preemption import InterruptGuard
from ..reporting import Report, meter
from ._bound_model import BoundModel
from ._callbacks import runs_user_code
from ._calls import begin_call
from ._checkpointing import Checkpointing
from ._pass import FirstBatch, open_pass, run_pass
from ._ray_results import RayResults
from ._validation import Validation


def fit(
    bound: BoundModel,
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
    model, group = bound.model, bound.context.topology.group
    keras_api.assert_compiled(model, "fit")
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
    shared = arguments | {"validation_data": "given" if validation_data is not None else None}
    if not is_per_process((x, y, sample_weight)):
        del shared["class_weight"]  # The chief's go with its data, from which they often come.
    check_same_arguments("fit", group, epochs=epochs, **shared)
    if validation_split and validation_data is None:
        data = x, y, sample_weight
        (x, y, sample_weight), validation_data = split_validation(data, validation_split)
    passes, data = max(1, epochs - initial_epoch), (x, y, sample_weight)
    source = Source(data, model) if bound.context.plan.checkpoint_dir else None
    feed = bound.open_feed(data, batch_size, steps_per_epoch, passes, shuffle, class_weight)
    validation = None
    if validation_data is not None:
        size = validation_batch_size or batch_size
        validation = Validation(
            bound, validation_data, size, validation_steps, validation_freq, passes
        )
    _, callbacks = begin_call(bound, "train", feed, callbacks, verbose, epochs)
    model.stop_training = False
    checkpoints, for_ray = None, RayResults(model, bound.context, callbacks)
    if source:
        inputs = Inputs(model, group, feed, source, validation)
        checkpoints = Checkpointing(bound, inputs, callbacks, epochs, arguments)

    saving = checkpoints.active() if checkpoints else contextlib.nullcontext()
    with saving, InterruptGuard().watching():
        if checkpoints:
            checkpoints.restore()
        callbacks.on_train_begin()
        remaining = range(keras_api.first_epoch(model, initial_epoch), epochs)
        remaining, logs = checkpoints.epochs_left(remaining) if checkpoints else (remaining, {})
        refresh = group.reduce(runs_user_code(callbacks), any, "the start of fit")
        runner = bound.runner("train")
        for epoch in remaining:
            runner.reset_metrics()
            callbacks.on_epoch_begin(epoch)
            if refresh:
                # Such a callback may have changed the arrays or the model, on any rank.
                feed.refresh()
                runner = bound.begin("train", feed.peek)
            if checkpoints:
                logs = _train_and_save(bound, feed, callbacks, checkpoints, epoch)
            else:
                logs = runner.final_logs(run_pass(runner, feed, callbacks))
            if validation and keras_api.should_validate(model, epoch, validation_freq):
                preemption = checkpoints.preemption if checkpoints else None
                validation_logs = validation.run(callbacks, refresh, preemption)
                if checkpoints:
                    checkpoints.exit_if_signalled(logs)
                logs.update(validation_logs)
            callbacks.on_epoch_end(epoch, logs)
            if runner.agree()[0]:
                break
            if epoch + 1 < epochs:
                for_ray.report_if_due(logs)
        if checkpoints:
            checkpoints.save_end(logs, trained=bool(remaining))

    if isinstance(model.optimizer, keras.optimizers.Optimizer) and epochs > 0:
        model.optimizer.finalize_variable_values(model.trainable_weights)
    callbacks.on_train_end(logs=logs)
    for_ray.report(logs)
    group.barrier("the end of fit")  # What the chief's callbacks wrote is there for all to read.
    if verbose and not group.rank:
        meter().charge("other")
        report = Report.of(meter().tally, bound.context.backend, bound.context.topology)
        logger.info("%s.fit\n%s", model.name, report)
    return model.history


def _train_and_save(
    bound: BoundModel, feed: Feed, callbacks: Any, checkpoints: Checkpointing, epoch: int
) -> keras_api.Logs:
    """The training steps of an epoch, or those that an earlier run has left of it."""
    if (logs := checkpoints.enter_epoch(epoch)) is not None:
        return logs
    runner = bound.runner("train")
    with open_pass(runner, feed, callbacks, checkpoints.preemption.waits) as steps:
        checkpoints.seek(steps)
        for stop in steps.run(pause_if=checkpoints.is_due):
            if isinstance(stop, FirstBatch):
                checkpoints.note_first_batch(stop.batch)
            else:
                checkpoints.save_progress(stop.steps_done, stop.logs)
    logs = runner.final_logs(steps.result())
    checkpoints.exit_if_signalled(logs)  # An epoch's last round may have no pause.
    return logs
