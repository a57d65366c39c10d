"""Whether the installed packages can drive an accelerator, told without importing them."""

import contextlib
import ctypes.util
import importlib.metadata
import sys
from collections.abc import Mapping

from ._hardware import Hardware

#: By CUDA major version, the oldest GPUs that its libraries run on.
_OLDEST_CAPABILITY = {12: (5, 0), 13: (7, 5)}
_PACKAGES = (
    *("dist-facade", "dist-common", "dist-jax", "dist-tf", "keras", "keras-hub", "numpy"),
    *("jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu"),
    *("tensorflow", "tensorflow-cpu", "tensorflow-tpu", "nvidia-cudnn-cu12"),
)


def installed_versions() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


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
        return (
            "this TensorFlow has no TPU support. Install tensorflow-tpu, or use KERAS_BACKEND=jax"
        )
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
