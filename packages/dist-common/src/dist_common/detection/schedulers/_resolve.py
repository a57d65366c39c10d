"""Asks each launcher in turn: explicit settings first, then from the innermost outwards."""

import dataclasses
import os

from .._cluster import DEFAULT_PORT, RUN_ALONE, Address, Cluster, Environ, is_set
from . import (
    _by_rank,
    _kubernetes,
    _open_mpi,
    _pmi,
    _sagemaker,
    _slurm,
    _tf_config,
    _torchrun,
    _vertex,
    ray_train,
)
from ._siblings import sign_of_siblings

_LAUNCHERS = (
    _by_rank.keras_dist,
    _by_rank.keras,
    _torchrun.agent,
    _open_mpi.read,
    _pmi.read,
    _tf_config.read,
    _kubernetes.jax_runtime,
    _kubernetes.torch_runtime,
    _kubernetes.jax_job,
    _torchrun.read,
    _slurm.read,
    _vertex.read,
    _sagemaker.read,
    _by_rank.skypilot,
    _by_rank.aws_batch,
    _kubernetes.leader_worker_set,
)
# A Ray worker inherits the variables that started its node. Only these can be about the worker.
_INSIDE_RAY = (
    _by_rank.keras_dist,
    _by_rank.keras,
    ray_train.read,
    _tf_config.read,
    _kubernetes.jax_runtime,
    _torchrun.read,
)
_COORDINATOR_VARIABLES = ("KERAS_DIST_COORDINATOR", "JAX_COORDINATOR_ADDRESS")


def detect_cluster(environ: Environ = os.environ) -> Cluster:
    in_ray = ray_train.in_ray(environ)
    found = (read(environ) for read in (_INSIDE_RAY if in_ray else _LAUNCHERS))
    cluster = next(filter(None, found), None)
    if cluster is None:
        sign = None if in_ray else sign_of_siblings(environ)
        return Cluster(obstacle=sign and f"{sign} {RUN_ALONE}")
    if cluster.world_size == 1 or cluster.launcher == ray_train.NAME:
        return cluster
    for name in _COORDINATOR_VARIABLES:
        if is_set(environ, name) and not cluster.jobs:
            address = Address.parse(name, environ[name], DEFAULT_PORT)
            return dataclasses.replace(cluster, coordinator=address)
    if cluster.coordinator is None:
        return Cluster(
            obstacle=f"{cluster.launcher} started {cluster.world_size} processes, but nothing says "
            f"where rank 0 runs. Set KERAS_DIST_COORDINATOR=host:port for every rank. {RUN_ALONE}"
        )
    return cluster
