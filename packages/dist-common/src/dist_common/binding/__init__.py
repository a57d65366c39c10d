"""The one seam: binds models to a runtime, and sends their calls to the one loop."""

from ._binding import bind, install, restore, runs_in_our_loop, runtime_for
from ._sampling import first_batches

__all__ = ["bind", "first_batches", "install", "restore", "runs_in_our_loop", "runtime_for"]
