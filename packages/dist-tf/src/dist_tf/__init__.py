"""The TensorFlow backend of keras-dist. Programs import `dist_facade` instead."""

from . import _sendable  # noqa: F401
from ._backend import TfBackend

backend = TfBackend()

__all__ = ["backend"]
