"""What keras-dist does the same way on every backend. Programs import `dist_facade` instead.

Importing this package loads neither Keras nor a framework; `dist_common.training` does.
"""

from . import _helpers as helpers
from ._contract import Backend, Block, Executor, Mode, Model, Recipe, Rows, Topology, Tree
from ._facts import Facts, detect
from ._hardware import Gpu, Hardware, Tpu
from ._log import logger
from ._plan import Inventory, Layout, Plan, decide
from ._process import Process
from ._request import DEVICE_TYPES, Request, one_of
from ._runtime import Runtime

__all__ = [
    "DEVICE_TYPES",
    "Backend",
    "Block",
    "Executor",
    "Facts",
    "Gpu",
    "Hardware",
    "Inventory",
    "Layout",
    "Mode",
    "Model",
    "Plan",
    "Process",
    "Recipe",
    "Request",
    "Rows",
    "Runtime",
    "Topology",
    "Tpu",
    "Tree",
    "decide",
    "detect",
    "helpers",
    "logger",
    "one_of",
]
