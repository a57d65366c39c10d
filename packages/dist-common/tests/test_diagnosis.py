"""Each mismatch is named with its fix, from recorded facts."""

import dataclasses
from pathlib import Path

import pytest
from dist_common.detection import Gpu, Hardware, Tpu, _builds
from dist_common.planning import Request
from dist_common.tools.doctor import examine, without_secrets

T4 = Gpu("Tesla T4", "GPU-0", 16 << 30, (7, 5))
V100 = Gpu("Tesla V100", "GPU-1", 16 << 30, (7, 0))
CPU = Hardware(8, 1 << 35)
GPUS = dataclasses.replace(CPU, gpus=(T4, T4), gpu_driver="550.54", cuda_version=(12, 4))
OLD = dataclasses.replace(GPUS, gpu_driver="470.82", cuda_version=(11, 4))
VOLTA = dataclasses.replace(GPUS, gpus=(V100,), cuda_version=(13, 0))
TPU = dataclasses.replace(CPU, tpu=Tpu("v5e", 4))
HIDDEN = dataclasses.replace(CPU, gpu_problem="CUDA_VISIBLE_DEVICES='' hides all. Unset it")
JAX = {"keras": "3.16.0", "jax": "0.10.2", "jaxlib": "0.10.2"}
CUDA_12, CUDA_13 = (JAX | {f"jax-cuda{major}-plugin": "0.10.2"} for major in (12, 13))
TF = {"keras": "3.16.0", "tensorflow": "2.22.1"}
TF_CUDA = TF | {"nvidia-cudnn-cu12": "9.10"}
NEW_CUDNN = {"nvidia-cudnn-cu12": "9.11.0.98"}
COLAB = {"keras": "3.13.2", "keras-hub": "0.26.0", "tensorflow": "2.20.0"}
SAGEMAKER = {"keras": "3.15.1", "tensorflow-cpu": "2.21.0"}
HUB = JAX | {"keras": "3.15.1", "keras-hub": "0.32.0", "tokenizers": "0.23.3"}
SERVERS = """{"cluster": {"chief": ["a:1"], "worker": ["b:1"], "ps": ["c:1"]},
"task": {"type": "chief"}}"""


@pytest.fixture(autouse=True)
def _linux_without_cudnn(monkeypatch):
    monkeypatch.setattr(_builds.sys, "platform", "linux")
    monkeypatch.setattr(_builds.ctypes.util, "find_library", lambda name: None)


def diagnose(hardware, versions, environ=None, **options):
    backend = "jax" if "jaxlib" in versions else "tensorflow"
    return examine(Request(**options), hardware, versions, environ or {}, lambda: backend)


@pytest.mark.parametrize(
    ("hardware", "versions", "environ", "plan"),
    [
        (CPU, JAX, {}, ("cpu", 1)),
        (CPU, COLAB, {"JAX_NUM_CPU_DEVICES": "3"}, ("cpu", 1)),
        (CPU, COLAB | {"jax": "0.7.2", "jaxlib": "0.7.2"}, {}, ("cpu", 1)),
        (CPU, SAGEMAKER, {}, ("cpu", 1)),
        (CPU, HUB, {}, ("cpu", 1)),
        (CPU, JAX | {"keras-hub": "0.25.1", "tokenizers": "1.0.1"}, {}, ("cpu", 1)),
        (CPU, JAX | {"jax": "0.13.0.dev20270101", "tensorflow": "2.19.0"}, {}, ("cpu", 1)),
        (TPU, {"keras": "3.13.2", "tensorflow-tpu": "2.20.0"}, {}, ("tpu", 4)),
        (CPU, JAX, {"XLA_FLAGS": "--a=1 --xla_force_host_platform_device_count=6"}, ("cpu", 6)),
        (CPU, JAX, {"JAX_NUM_CPU_DEVICES": "3"}, ("cpu", 3)),
        (GPUS, CUDA_12, {"JAX_PLATFORMS": "cuda,cpu"}, ("gpu", 2)),
        (GPUS, TF_CUDA, {"JAX_PLATFORMS": "cpu"}, ("gpu", 2)),
        (GPUS, TF | NEW_CUDNN, {}, ("gpu", 2)),
        (VOLTA, TF | {"nvidia-cudnn-cu12": "9.10.2.21"}, {}, ("gpu", 1)),
        (TPU, JAX | {"libtpu": "0.0.42"}, {"TPU_WORKER_HOSTNAMES": "a,b"}, ("tpu", 4)),
    ],
)
def test_a_sound_machine(hardware, versions, environ, plan):
    found = diagnose(hardware, versions, environ)
    assert not found.problems
    assert (found.plan.placement.device_type, found.plan.placement.num_devices) == plan


@pytest.mark.parametrize(
    ("hardware", "versions", "environ", "finding", "fix"),
    [
        (GPUS, JAX, {}, "built for the CPU only", '"jax[cuda12]"'),
        (VOLTA, JAX, {}, "built for the CPU only", '"jax[cuda12]"'),
        (VOLTA, CUDA_13, {}, "no longer supports the Tesla V100", '"jax[cuda12]"'),
        (VOLTA, CUDA_12 | NEW_CUDNN, {}, "V100 does not work with", '"nvidia-cudnn-cu12<9.11"'),
        (VOLTA, TF | NEW_CUDNN, {}, "V100 does not work with", '"nvidia-cudnn-cu12<9.11"'),
        (CPU, JAX, {"PMIX_RANK": "1"}, "one of several", "KERAS_DIST_WORLD_SIZE=1"),
        (GPUS, CUDA_13, {}, "550.54 is too old for CUDA 13", '"jax[cuda12]"'),
        (OLD, CUDA_12, {}, "470.82 is too old for CUDA 12", "Update the NVIDIA driver"),
        (OLD, TF_CUDA, {}, "470.82 is too old for CUDA 12", "Update the NVIDIA driver"),
        (GPUS, CUDA_12 | {"jaxlib": "0.11.0"}, {}, "plugin is 0.10.2", '"jax[cuda12]"'),
        (GPUS, CUDA_12, {"JAX_PLATFORMS": "cpu"}, "leaves it out", "Unset"),
        (GPUS, TF, {}, "cannot load the CUDA libraries", "tensorflow[and-cuda]"),
        (GPUS, SAGEMAKER, {}, "CPU only", "Uninstall tensorflow-cpu"),
        (HIDDEN, JAX, {}, "hides all", "Unset"),
        (dataclasses.replace(GPUS, gpu_problem="bad. Remove"), CUDA_12, {}, "every GPU", "Remove"),
        (TPU, JAX, {}, "no TPU library", '"jax[tpu]"'),
        (TPU, TF, {}, "no TPU support", "tensorflow-tpu"),
        (CPU, TF, {"TF_CONFIG": "{'cluster'"}, "TF_CONFIG is not valid JSON", "Mend it"),
        (CPU, TF, {"TF_CONFIG": '{"cluster": ["a"]}'}, "TF_CONFIG is malformed", "Write it as"),
        (CPU, JAX, {"TF_CONFIG": SERVERS}, "lists ps tasks", "Use TensorFlow"),
        (CPU, JAX | {"keras": "3.9.0"}, {}, "with keras 3.9.0", '"keras>=3.13,<3.17"'),
        (CPU, JAX | {"keras": "3.17.0.dev1"}, {}, "with keras 3.17", '"keras>=3.13,<3.17"'),
        (CPU, JAX | {"jax": "0.7.1"}, {}, "with jax 0.7.1", '"jax>=0.7.2"'),
        (CPU, TF | {"tensorflow": "2.23.0"}, {}, "2.23.0", '"tensorflow>=2.20,<2.23"'),
        (CPU, SAGEMAKER | {"tensorflow-cpu": "2.19.1"}, {}, "2.19.1", '"tensorflow-cpu>=2.20,'),
        (CPU, TF | {"numpy": "2.6.0"}, {}, "tensorflow 2.22.1", '"numpy<2.6"'),
        (CPU, TF | {"tensorflow-tpu": "2.20.0"}, {}, "overwritten", "Uninstall all"),
        (CPU, HUB | {"keras": "3.16.0"}, {}, "keras-hub 0.32.0", '"keras>=3.15,<3.16"'),
        (CPU, HUB | {"keras": "3.13.2"}, {}, "keras-hub 0.32.0", '"keras>=3.15,<3.16"'),
        (CPU, HUB | {"tokenizers": "1.0.1"}, {}, "tokenizers 1.0.1", '"tokenizers<1"'),
        (CPU, COLAB | {"keras": "3.16.0"}, {}, "keras-hub 0.26.0", '"keras>=3.13,<3.16"'),
        (CPU, JAX | {"dist-jax": "0.1.0", "dist-common": "0.2.0"}, {}, "releases", "one checkout"),
    ],
)
def test_a_mismatch(hardware, versions, environ, finding, fix):
    (problem,) = diagnose(hardware, versions, environ).problems
    assert finding in problem
    assert fix in problem


def test_the_supported_releases_are_those_that_the_packages_declare():
    files = Path(__file__).parents[2].glob("*/pyproject.toml")
    declared = "".join(file.read_text() for file in files)
    for need in (_builds._KERAS, *(builds[0] for builds in _builds._BUILDS.values())):
        assert f'"{need}"' in declared


def test_a_request_that_cannot_be_met():
    found = diagnose(GPUS, CUDA_12, device="gpu", num_devices=4)
    assert found.plan is None
    assert "only 2 can be used" in found.problems[0]


def test_secrets_are_hidden():
    environ = {"HF_TOKEN": "hf_abcdef ", "USE_KEYS": "true", "HOME": "/home/me"}
    text = "'hf_abcdef' is true at 'https://me:pa55@host/home/me'"
    assert without_secrets(text, environ) == "'***' is true at 'https://***@host/home/me'"
