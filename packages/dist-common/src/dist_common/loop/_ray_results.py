"""What a fit leaves with Ray Train: a folder for its retries, and the result's checkpoints."""

import functools
import importlib
import importlib.util
import inspect
import tempfile
import time
import traceback
from types import CodeType
from typing import Any, final

from .. import keras_api
from ..contract import Model
from ..detection import detect_cluster, ray_train
from ..execution import ExecutionContext
from ..log import logger

#: By PyArrow's name for a file system, its prefix here and the package that reaches it.
_STORES = {"local": ("", "os"), "s3": ("s3://", "s3fs"), "gcs": ("gs://", "gcsfs")}
_RAYS_NAMES = {"get_checkpoint", "Checkpoint"}


def _joined_worker() -> Any | None:
    """Not one that was told to run alone."""
    worker = ray_train.context()
    return worker if worker and detect_cluster().launcher == ray_train.NAME else None


def default_checkpoint_dir() -> str | None:
    """In the run's storage, which Ray keeps from one attempt to the next."""
    if not (worker := _joined_worker()):
        return None
    storage = worker.get_storage()
    prefix, package = _STORES.get(storage.storage_filesystem.type_name, ("", None))
    if package and not storage.custom_fs_provided and importlib.util.find_spec(package):
        return f"{prefix}{storage.experiment_fs_path}/keras-dist"
    if not worker.get_world_rank():
        _warn_once(storage.experiment_fs_path)
    return None


@functools.cache
def _warn_once(storage: str) -> None:
    logger.warning(
        "keras-dist cannot write to Ray's storage at %s, so a retry would start over. Pass "
        "checkpoint_dir, or for a bucket install the facade's extra s3 or gcs.",
        storage,
    )


@final
class RayResults:
    """Ray keeps metrics only with a checkpoint, and makes each report wait for its controller."""

    def __init__(self, model: Model, context: ExecutionContext, callbacks: Any) -> None:
        self._model, self._context, self._group = model, context, context.topology.group
        self._is_wanted = bool(_joined_worker()) and not self._group.reduce(
            _script_reports(callbacks), any, "the start of fit"
        )
        self._reported_at = time.monotonic()

    def report_if_due(self, logs: keras_api.Logs) -> None:
        is_due = time.monotonic() >= self._reported_at + self._context.plan.checkpoint_every
        if self._is_wanted and self._group.broadcast(is_due, "Ray's report"):
            self.report(logs)

    def report(self, logs: keras_api.Logs) -> None:
        if not self._is_wanted or not logs:
            return
        train = importlib.import_module("ray.train")
        metrics = keras_api.pythonify_logs(logs)
        with tempfile.TemporaryDirectory() as own:
            folder = self._group.broadcast(own, "Ray's report")
            self._model.save_weights(f"{folder}/model.weights.h5")
            train.report(metrics, None if self._group.rank else train.Checkpoint(folder))
        self._reported_at = time.monotonic()


def _script_reports(callbacks: Any) -> bool:
    """A script that handles Ray's checkpoints expects to find only its own."""
    kinds = [kind for callback in callbacks.callbacks for kind in type(callback).__mro__]
    codes, named = [], [member for kind in kinds for member in vars(kind).values()]
    for frame, _ in traceback.walk_stack(None):
        if not frame.f_globals.get("__name__", "").startswith(("ray.", "dist_common.")):
            codes.append(frame.f_code)
            named += frame.f_globals.values()
    codes += [value.__code__ for value in named if inspect.isfunction(value)]
    return any(_RAYS_NAMES & _names_in(code) for code in codes)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(part) for part in code.co_consts if isinstance(part, CodeType))
    return set(code.co_names).union(*inner)
