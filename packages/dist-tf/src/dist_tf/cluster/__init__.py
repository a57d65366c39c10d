"""Connects this process's TensorFlow to the others'."""

from ._loopback import kept_on_loopback
from ._transport import all_to_all
from ._workers import Workers, choose_devices, resolver_for
from .initial_values import made_by_each_rank
