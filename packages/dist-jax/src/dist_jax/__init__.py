"""The JAX backend of keras-dist. Programs import `dist_facade` instead."""

from . import _sendable  # noqa: F401
from ._backend import JaxBackend

backend = JaxBackend()

__all__ = ["backend"]
