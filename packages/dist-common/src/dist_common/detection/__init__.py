"""Facts about this machine and its cluster, found without a framework or the network."""

from ._builds import expected_devices, installed_versions, left_out_by, mismatches, missing_support
from ._cluster import (
    DEFAULT_PORT,
    LOOPBACK,
    MAX_PROCESSES,
    RUN_ALONE,
    Address,
    Cluster,
    allocation,
    free_ports,
)
from ._cpus import cpu_cores, physical_cores
from ._facts import Facts, detect
from ._gpus import Gpu
from ._hardware import Hardware, Tpu, detect_hardware, machine_key
from ._memory import host_memory
from .schedulers import detect_cluster, from_tasks, ray_train
