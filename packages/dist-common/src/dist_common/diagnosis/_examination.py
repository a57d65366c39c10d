"""Facts, the plan that follows from them, and every mismatch, without starting a framework."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from .._builds import left_out_by, missing_support
from .._hardware import Hardware
from .._plan import Inventory, Plan, decide
from .._request import Request
from ..cluster import Cluster, detect_cluster

_KERAS = "3.16."
_UNIMPORTABLE_HUBS = tuple(f"0.{minor}." for minor in range(26, 33))


@dataclass(frozen=True)
class RankCheck:
    rank: int
    host: str
    devices: tuple[str, ...]
    step_seconds: float
    all_reduce_is_right: bool


@dataclass(frozen=True)
class Diagnosis:
    """What could not be found out is None, and `problems` says why."""

    hardware: Hardware
    cluster: Cluster | None
    backend: str | None
    versions: Mapping[str, str]
    plan: Plan | None
    #: Each ends with its fix.
    problems: tuple[str, ...]
    #: After a deep check.
    ranks: tuple[RankCheck, ...] = ()


def examine(
    request: Request,
    hardware: Hardware,
    versions: Mapping[str, str],
    environ: Mapping[str, str],
    choose_backend: Callable[[], str],
) -> Diagnosis:
    problems, backend, cluster, plan = [], None, None, None
    try:
        backend = choose_backend()
    except (ValueError, ImportError) as error:
        problems.append(str(error))
    try:
        cluster = detect_cluster(environ)
    except ValueError as error:
        problems.append(str(error))
    if backend:
        problems += _version_problems(backend, versions)
        if backend == "jax" and cluster and cluster.has_parameter_servers:
            problems.append("TF_CONFIG lists ps tasks, but JAX has none. Use TensorFlow for them.")
        inventory = _inventory(request, hardware, backend, versions, environ, cluster or Cluster())
        try:
            plan = decide(request, hardware, inventory)
            problems += plan.notices
        except RuntimeError as error:
            problems.append(str(error))
    if hardware.gpu_problem and not any(hardware.gpu_problem in known for known in problems):
        problems.append(f"Not using every GPU: {hardware.gpu_problem}.")
    return Diagnosis(hardware, cluster, backend, versions, plan, tuple(problems))


def _version_problems(backend: str, versions: Mapping[str, str]) -> Iterator[str]:
    if not any(name.startswith(backend) and name != "jaxlib" for name in versions):
        yield f"The backend is {backend}, which is not installed. Run `pip install {backend}`."
    if not (keras := versions.get("keras", "not installed")).startswith(_KERAS):
        yield f'Keras is {keras}, and must be {_KERAS}x. Run `pip install "keras=={_KERAS}*"`.'
    if (hub := versions.get("keras-hub", "")).startswith(_UNIMPORTABLE_HUBS):
        yield (
            f"KerasHub {hub} cannot be imported with Keras {_KERAS}x. "
            "Install a release after 0.32, or run `pip install keras-hub==0.25.1`."
        )
    ours = {name: version for name, version in versions.items() if name.startswith("dist-")}
    if len(set(ours.values())) > 1:
        listed = ", ".join(map(" ".join, ours.items()))
        yield f"The packages are of different releases ({listed}). Install all from one checkout."


def _inventory(
    request: Request,
    hardware: Hardware,
    backend: str,
    versions: Mapping[str, str],
    environ: Mapping[str, str],
    cluster: Cluster,
) -> Inventory:
    """What the framework would count once it has started."""
    present = {"gpu": len(hardware.gpus), "tpu": hardware.tpu.chips if hardware.tpu else 0}
    counts, obstacles = {"cpu": request.num_devices or _virtual_cpus(backend, environ)}, {}
    platforms = environ.get("JAX_PLATFORMS") if backend == "jax" else None
    for kind in filter(present.get, present):
        obstacle = left_out_by(platforms, kind) or missing_support(
            backend, kind, hardware, versions
        )
        if obstacle:
            obstacles[kind] = obstacle
        else:
            counts[kind] = present[kind]
    return Inventory(counts, obstacles, cluster.world_size)


def _virtual_cpus(backend: str, environ: Mapping[str, str]) -> int:
    settings = f"count={environ.get('JAX_NUM_CPU_DEVICES', '')} {environ.get('XLA_FLAGS', '')}"
    found = re.search(r"(?:^|host_platform_device_)count=(\d+)", settings)
    return int(found[1]) if found and backend == "jax" else 1
