"""Who this process is among its peers, and its line to them."""

from ._cluster import DEFAULT_PORT, LOOPBACK, MAX_PROCESSES, Address, Cluster, free_ports
from ._failure import CAUSE_FILE, PEER_FAILED, PREEMPTED
from ._group import Group
from ._rendezvous import FRAMEWORK_GRACE_SECONDS, check_not_started, meet, meet_through
from ._resolve import detect_cluster
from ._tf_config import from_tasks

__all__ = [
    "CAUSE_FILE",
    "DEFAULT_PORT",
    "FRAMEWORK_GRACE_SECONDS",
    "LOOPBACK",
    "MAX_PROCESSES",
    "PEER_FAILED",
    "PREEMPTED",
    "Address",
    "Cluster",
    "Group",
    "check_not_started",
    "detect_cluster",
    "free_ports",
    "from_tasks",
    "meet",
    "meet_through",
]
