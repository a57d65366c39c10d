"""The part of dist-common that needs Keras: the one seam and the one loop."""

from ._binding import bind, install, runs_in_our_loop, runtime_for
from ._keras import (
    BACKEND_RANDOM,
    FILE_FUNCTIONS,
    Trainer,
    hook,
    hook_once,
    layers_of,
    pythonify_logs,
)
from ._memory import is_out_of_memory
from ._policy import policy_scope, restore_policy, set_policy
from ._sampling import first_batches
from ._state import agree_on_values, optimizers_of, state_bytes, variables_of, with_inner
from ._tf_data import QuickToClose
from ._trees import arrays_in, first_array, map_arrays, row_count, signature

__all__ = [
    "BACKEND_RANDOM",
    "FILE_FUNCTIONS",
    "QuickToClose",
    "Trainer",
    "agree_on_values",
    "arrays_in",
    "bind",
    "first_array",
    "first_batches",
    "hook",
    "hook_once",
    "install",
    "is_out_of_memory",
    "layers_of",
    "map_arrays",
    "optimizers_of",
    "policy_scope",
    "pythonify_logs",
    "restore_policy",
    "row_count",
    "runs_in_our_loop",
    "runtime_for",
    "set_policy",
    "signature",
    "state_bytes",
    "variables_of",
    "with_inner",
]
