"""Who this process is among its peers, and its line to them."""

from ._cluster import DEFAULT_PORT, LOOPBACK, MAX_PROCESSES, Address, Cluster, free_ports
from ._failure import CAUSE_FILE, PEER_FAILED, PREEMPTED
from ._group import Group
from ._rendezvous import meet, meet_through
from ._resolve import detect_cluster
from ._tf_config import from_tasks

__all__ = [
    "CAUSE_FILE",
    "DEFAULT_PORT",
    "LOOPBACK",
    "MAX_PROCESSES",
    "PEER_FAILED",
    "PREEMPTED",
    "Address",
    "Cluster",
    "Group",
    "detect_cluster",
    "free_ports",
    "from_tasks",
    "meet",
    "meet_through",
]
