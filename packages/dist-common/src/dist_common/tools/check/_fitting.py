"""Plans a training step's memory for devices that are not here, without running it."""

import contextlib

from ...arrays import row_count
from ...contract import Model, Tree
from ...execution import ExecutionContext
from ...memory import DoesNotFitError, Planner, size_text
from ._findings import Fitting


def fitting_of(model: Model, runtime: ExecutionContext, batch: Tree, is_sharded: bool) -> Fitting:
    topology = runtime.topology
    executor = topology.executor(model, "train")
    executor.begin(lambda: batch)
    executor.build(batch)
    with contextlib.nullcontext() if is_sharded else topology.as_if_whole():
        try:
            room = Planner(model, "train", executor, runtime, is_quiet=True).measure(batch)
        except DoesNotFitError as error:
            return Fitting(False, str(error))
    if not room.limit:
        return Fitting(False, "The step runs eagerly, so its memory cannot be told ahead.")
    return Fitting(
        True,
        f"A batch of {row_count(batch)} rows is computed {room.way}. Each device needs "
        f"{size_text(room.need)} of its {size_text(room.limit)}.",
    )
