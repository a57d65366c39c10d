"""One file for each way of starting a job's processes."""

from . import ray_train
from ._resolve import detect_cluster
from ._tf_config import from_tasks
