"""Takes the script over where it would begin to train, and ends it there."""

import copy
import functools
import inspect
import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from ... import keras_api
from ...contract import Model, Tree
from ...keras_api import Patch, saving
from ...keras_api.targets import TRAINER
from ...model import variables_of
from ...runtime.binding import context_of
from ._experiment import Experiment
from ._findings import Run
from ._fitting import fitting_of
from ._layer_probe import watch_call
from ._sampling import first_batches
from ._sandbox import Sandbox

Stock = Callable[..., Any]
# The frameworks take a chief that ends first for a failure.
_LAST_TO_LEAVE_SECONDS = 0.5


def install(run: Run, sandbox: Sandbox) -> None:
    training = f"{TRAINER}.fit", f"{TRAINER}.train_on_batch"
    writers = *saving.SAVE_FUNCTIONS, "keras.Model.export"
    mirrored = functools.partial(_in_mirror, sandbox)
    patches = [
        Patch(training, functools.partial(_take_over, run), "The check replaces the training."),
        Patch(writers, functools.partial(mirrored, True), "HDF5 opens files unseen by Python."),
        Patch(saving.LOAD_FUNCTIONS, functools.partial(mirrored, False), "Likewise."),
        Patch("keras.Layer.__call__", watch_call, "A difference is traced to its layer."),
    ]
    keras_api.install(patches)


def _in_mirror(sandbox: Sandbox, writes: bool, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(stock).bind(*args, **kwargs)
    path = call.arguments["filepath"]
    if isinstance(path, str | os.PathLike):
        if "://" not in os.fspath(path):
            call.arguments["filepath"] = str(mirrored := sandbox.mirrored(path))
            if writes:
                sandbox.prepare_to_write(mirrored)
        elif writes:
            return None
    return stock(*call.args, **call.kwargs)


def _take_over(run: Run, stock: Stock, model: Model, *args: Any, **kwargs: Any) -> NoReturn:
    runtime = context_of(model)
    group = runtime.topology.group
    with group.together():
        if run.fitting:
            call = inspect.signature(stock).bind(model, *args, **kwargs)
            (batch,) = _batches_of(model, call.arguments, stock.__name__, steps=1)
            findings: object = fitting_of(model, runtime, batch, run.fitting == "sharded")
        elif run.is_reference:
            batches, values = pickle.loads(run.start_file.read_bytes())
            findings = Experiment(model, runtime, batches).as_reference(values)
        else:
            call = inspect.signature(stock).bind(model, *args, **kwargs)
            batches = _batches_of(model, call.arguments, stock.__name__, run.steps)
            experiment = Experiment(model, runtime, batches)
            values = [copy.copy(variable.numpy()) for variable in variables_of(model)]
            if runtime.is_chief:
                run.start_file.write_bytes(pickle.dumps((batches, values)))
            findings = experiment.as_candidate(values)
    if runtime.is_chief:
        run.findings_file.write_bytes(pickle.dumps(findings))
    group.leave()
    time.sleep(_LAST_TO_LEAVE_SECONDS * (runtime.is_chief and group.size > 1))
    sys.stderr.flush()
    os._exit(0)  # Neither a `finally` block nor an exit handler may save this model.


def _batches_of(model: Model, arguments: dict[str, Any], method: str, steps: int) -> list[Tree]:
    if method == "fit":
        return first_batches(model, steps, arguments)
    return (
        first_batches(model, 1, arguments | {"batch_size": sys.maxsize, "shuffle": False}) * steps
    )
