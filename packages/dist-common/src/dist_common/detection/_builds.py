"""Whether the installed packages suit each other and the machine, told without importing them."""

import contextlib
import ctypes.util
import importlib.metadata
import re
import sys
from collections.abc import Iterator, Mapping, Sequence

from packaging.requirements import Requirement

from ._gpus import Gpu
from ._hardware import Hardware

#: By CUDA major version, the oldest GPUs that its libraries run on.
_OLDEST_CAPABILITY = {12: (5, 0), 13: (7, 5)}
_CUDNN_FOR_OLD_GPUS = "nvidia-cudnn-cu12<9.11"
_KERAS = "keras>=3.13,<3.17"
#: By backend, the supported releases of each build. The builds of one framework share their files.
_BUILDS = {
    "jax": ["jax>=0.7.2"],
    "tensorflow": [f"tensorflow{build}>=2.20,<2.23" for build in ("", "-cpu", "-tpu")],
}
#: Releases that fail without a bound which their own metadata lacks.
_UNDECLARED_NEEDS = {
    **dict.fromkeys(_BUILDS["tensorflow"], "numpy<2.6"),
    "keras-hub>=0.26,<0.30": "keras>=3.13,<3.16",
    "keras-hub>=0.30,<0.33": "keras>=3.15,<3.16",
    "keras-hub>=0.29,<0.35": "tokenizers<1",
}
_PACKAGES = (
    *("dist-facade", "dist-common", "dist-jax", "dist-tf", "keras", "keras-hub", "tokenizers"),
    *("numpy", "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu"),
    *("tensorflow", "tensorflow-cpu", "tensorflow-tpu", "nvidia-cudnn-cu12"),
)


def installed_versions() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def mismatches(
    backend: str, versions: Mapping[str, str], with_servers: bool, gpus: Sequence[Gpu]
) -> Iterator[str]:
    """Releases that do not suit each other or these GPUs, and servers that the backend lacks."""

    def installed(requirement: str) -> str | None:
        name = Requirement(requirement).name
        return f"{name} {versions[name]}" if name in versions else None

    def is_met(requirement: str) -> bool:
        wanted = Requirement(requirement)
        return wanted.name in versions and wanted.specifier.contains(versions[wanted.name], True)

    needs = [("keras-dist", need) for need in (_KERAS, *_BUILDS[backend])]
    needs += [(installed(by) or by, need) for by, need in _UNDECLARED_NEEDS.items() if is_met(by)]
    # The frameworks still start on such a GPU, and fail at the first convolution.
    old = {gpu.name for gpu in gpus if gpu.compute_capability < (7, 5)}
    needs += [(f"The {name}", _CUDNN_FOR_OLD_GPUS) for name in sorted(old)]
    for user, need in needs:
        if (found := installed(need)) and not is_met(need):
            yield f'{user} does not work with {found}. Run `pip install "{need}"`.'
    if len(builds := list(filter(None, map(installed, _BUILDS[backend])))) > 1:
        yield (
            f"{' and '.join(builds)} have overwritten each other's files. "
            "Uninstall all of them, then install the one that you want."
        )
    ours = {name: version for name, version in versions.items() if name.startswith("dist-")}
    if len(set(ours.values())) > 1:
        listed = ", ".join(map(" ".join, ours.items()))
        yield f"The packages are of different releases ({listed}). Install all from one checkout."
    if backend == "jax" and with_servers:
        yield "TF_CONFIG lists ps tasks, but JAX has none. Use TensorFlow for them."


def expected_devices(
    backend: str, hardware: Hardware, versions: Mapping[str, str], environ: Mapping[str, str]
) -> tuple[dict[str, int], dict[str, str]]:
    """By type, what the framework would count once started, and what keeps it from the rest."""
    settings = environ if backend == "jax" else {}
    flags = f"count={settings.get('JAX_NUM_CPU_DEVICES', '')} {settings.get('XLA_FLAGS', '')}"
    virtual = re.search(r"(?:^|host_platform_device_)count=(\d+)", flags)
    counts, obstacles = {"cpu": int(virtual[1]) if virtual else 1}, {}
    present = {"gpu": len(hardware.gpus), "tpu": hardware.tpu.chips if hardware.tpu else 0}
    for kind in filter(present.get, present):
        left_out = left_out_by(settings.get("JAX_PLATFORMS"), kind)
        if obstacle := left_out or missing_support(backend, kind, hardware, versions):
            obstacles[kind] = obstacle
        else:
            counts[kind] = present[kind]
    return counts, obstacles


def left_out_by(jax_platforms: str | None, device_type: str) -> str | None:
    """The fix, if that setting keeps JAX from those devices."""
    platforms = (jax_platforms or "").strip()
    names = {"gpu", "cuda"} if device_type == "gpu" else {device_type}
    if platforms and not names & set(platforms.split(",")):
        return f"JAX_PLATFORMS={platforms!r} leaves it out. Unset that variable"
    return None


def missing_support(
    backend: str, device_type: str, hardware: Hardware, versions: Mapping[str, str]
) -> str | None:
    """What keeps the backend from an accelerator that is there, and the fix."""
    if device_type == "gpu":
        return (_jax_on_gpu if backend == "jax" else _tensorflow_on_gpu)(hardware, versions)
    if backend == "jax" and "libtpu" not in versions:
        return 'JAX has no TPU library. Run `pip install "jax[tpu]"`'
    if backend != "jax" and "tensorflow-tpu" not in versions:
        return "this TensorFlow has no TPU support. Replace it with tensorflow-tpu, or use JAX"
    return None


def _jax_on_gpu(hardware: Hardware, versions: Mapping[str, str]) -> str | None:
    plugins = {n: versions[name] for n in (12, 13) if (name := f"jax-cuda{n}-plugin") in versions}
    suitable = [cuda for cuda in _OLDEST_CAPABILITY if not _unfit_for(cuda, hardware)]
    if not suitable:
        return _unfit_for(min(_OLDEST_CAPABILITY), hardware)
    install = f'`pip install "jax[cuda{max(suitable)}]"`'
    if not plugins:
        return f"this JAX is built for the CPU only. Run {install}"
    if not (usable := [cuda for cuda in plugins if cuda in suitable]):
        unfit = _unfit_for(max(plugins), hardware)
        return f"{unfit}, or uninstall jax-cuda{max(plugins)}-plugin and run {install}"
    if (plugin := plugins[max(usable)]) != versions.get("jaxlib", plugin):
        return f"JAX's CUDA plugin is {plugin} and jaxlib {versions['jaxlib']}. Run {install}"
    return None


def _tensorflow_on_gpu(hardware: Hardware, versions: Mapping[str, str]) -> str | None:
    install = 'run `pip install "tensorflow[and-cuda]"`'
    if sys.platform != "linux":
        return "TensorFlow drives NVIDIA GPUs on Linux only. On Windows, use WSL 2"
    if "tensorflow-cpu" in versions:
        return f"this TensorFlow is built for the CPU only. Uninstall tensorflow-cpu and {install}"
    if unfit := _unfit_for(12, hardware):
        return unfit
    if "nvidia-cudnn-cu12" not in versions and not ctypes.util.find_library("cudnn"):
        return f"TensorFlow cannot load the CUDA libraries. To get them, {install}"
    return None


def _unfit_for(cuda: int, hardware: Hardware) -> str | None:
    if (hardware.cuda_version or (12, 0)) < (cuda, 0):
        return f"driver {hardware.gpu_driver} is too old for CUDA {cuda}. Update the NVIDIA driver"
    oldest = min(hardware.gpus, key=lambda gpu: gpu.compute_capability)
    if oldest.compute_capability < _OLDEST_CAPABILITY[cuda]:
        return f"CUDA {cuda} no longer supports the {oldest.name}. Use a newer GPU"
    return None
