"""Ray Train's workers learn the chief's address, and a secret, through Ray."""

import dataclasses
import functools
import importlib
import os
import secrets

from ..detection import LOOPBACK, Address, Cluster, free_ports, ray_train
from ._secret import TOKEN


@functools.cache
def with_address(cluster: Cluster) -> Cluster:
    """The first time, every worker has to call it."""
    worker = ray_train.context()
    if not worker or cluster.launcher != ray_train.NAME or cluster.world_size == 1:
        return cluster
    is_one_host = worker.get_local_world_size() == cluster.world_size
    host = LOOPBACK if is_one_host else importlib.import_module("ray.util").get_node_ip_address()
    own = host, free_ports(1)[0], secrets.token_hex(32)
    broadcast = importlib.import_module("ray.train.collective").broadcast_from_rank_zero
    host, port, os.environ[TOKEN] = broadcast(None if cluster.rank else own)
    return dataclasses.replace(cluster, coordinator=Address(host, port))
