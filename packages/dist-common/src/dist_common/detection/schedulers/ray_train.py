"""A worker of Ray Train, which states its rank through an API and in no variable."""

import os
import sys
from typing import Any

from .._cluster import Cluster, Environ, is_set

NAME = "Ray Train"


def in_ray(environ: Environ) -> bool:
    """Not a mere child of a Ray worker, which is how SkyPilot starts a task."""
    return is_set(environ, "RAY_RAYLET_PID") and "ray" in sys.modules


def context(environ: Environ = os.environ) -> Any | None:
    """None in Ray's other processes, such as a task or a trial of Ray Tune."""
    if not in_ray(environ) or "ray.train.v2" not in sys.modules:
        return None
    try:
        return sys.modules["ray.train"].get_context()
    except (RuntimeError, DeprecationWarning):
        return None


def read(environ: Environ) -> Cluster | None:
    """Without an address, since asking for it takes every worker."""
    found = context(environ)
    return found and Cluster(NAME, found.get_world_rank(), found.get_world_size())
