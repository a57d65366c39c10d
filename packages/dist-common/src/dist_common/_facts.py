"""Everything that can be known without starting a framework."""

from dataclasses import dataclass

from ._hardware import Hardware, detect_hardware
from .cluster import Cluster, detect_cluster


@dataclass(frozen=True)
class Facts:
    hardware: Hardware
    cluster: Cluster


def detect() -> Facts:
    return Facts(detect_hardware(), detect_cluster())
