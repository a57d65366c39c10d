"""The part of dist-common that needs Keras: the one seam and the one loop."""

from ._binding import bind, install, runs_in_our_loop
from ._keras import hook, hook_once, layers_of
from ._policy import policy_scope, set_policy
from ._state import optimizers_of, variables_of, with_inner
from ._trees import arrays_in, map_arrays, row_count, signature

__all__ = [
    "arrays_in",
    "bind",
    "hook",
    "hook_once",
    "install",
    "layers_of",
    "map_arrays",
    "optimizers_of",
    "policy_scope",
    "row_count",
    "runs_in_our_loop",
    "set_policy",
    "signature",
    "variables_of",
    "with_inner",
]
