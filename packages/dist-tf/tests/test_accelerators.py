"""The GPU and TPU paths, with TensorFlow's calls to absent hardware faked.

Each fake checks its arguments against the real function's signature.
"""

import dataclasses
import inspect
import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace
from unittest import mock

import pytest
import tensorflow as tf
from dist_common.detection import Address, Cluster, Gpu, Hardware, Tpu
from dist_common.planning import Placement, Request
from dist_common.ranks import ProcessGroup
from dist_common.runtime import helpers
from dist_common.runtime.manager import RuntimeManager
from dist_tf._backend import TfBackend
from dist_tf._devices import TfTopology
from dist_tf.cluster import _nccl
from dist_tf.tracing import graphs

TPU_VM = Hardware(8, 1 << 35, tpu=Tpu("v5e", 4))
T4 = Gpu("Tesla T4", "GPU-0", 16 << 30, (7, 5))


@pytest.fixture
def calls(monkeypatch):
    """The TPU calls in order, each with its bound arguments and its result."""
    made = []
    monkeypatch.setattr("dist_common.runtime.manager.install", lambda _: None)
    for name in ("TPU_NAME", "COLAB_TPU_ADDR"):
        monkeypatch.delenv(name, raising=False)

    def fake(owner, name):
        signature = inspect.signature(getattr(owner, name))

        def record(*args, **kwargs):
            result = mock.Mock(name=name, num_replicas_in_sync=4)
            made.append((name, dict(signature.bind(*args, **kwargs).arguments), result))
            return result

        monkeypatch.setattr(owner, name, record)

    fake(tf.distribute.cluster_resolver, "TPUClusterResolver")
    fake(tf.config, "experimental_connect_to_cluster")
    fake(tf.tpu.experimental, "initialize_tpu_system")
    fake(tf.distribute, "TPUStrategy")
    real = tf.config.list_logical_devices
    cores = [tf.config.LogicalDevice(f"/device:TPU:{i}", "TPU") for i in range(4)]
    monkeypatch.setattr(
        tf.config, "list_logical_devices", lambda kind: cores if kind == "TPU" else real(kind)
    )
    return made


def test_tpu_call_order(calls):
    manager = RuntimeManager(TfBackend(), TPU_VM)
    strategy, kind, handle = helpers.detect_accelerator(manager, False)
    resolver = calls[0][2]
    assert [call[:2] for call in calls] == [
        ("TPUClusterResolver", {"tpu": "local"}),
        ("experimental_connect_to_cluster", {"cluster_spec_or_resolver": resolver}),
        ("initialize_tpu_system", {"cluster_resolver": resolver}),
        ("TPUStrategy", {"tpu_cluster_resolver": resolver}),
    ]
    assert (strategy, kind, handle) == (calls[3][2], "TPU", resolver)
    # Initialising again would wipe the TPU's memory.
    assert helpers.get_strategy(manager, helpers.TPU_STRATEGY, tpu="") is strategy
    assert len(calls) == 4


@pytest.mark.parametrize(
    ("argument", "environment", "name"),
    [
        ("pod-1", {"TPU_NAME": "other"}, "pod-1"),
        ("", {"TPU_NAME": "pod-2"}, "pod-2"),
        ("", {"COLAB_TPU_ADDR": "127.0.0.1:8470"}, "grpc://127.0.0.1:8470"),
    ],
)
def test_a_named_tpu(argument, environment, name, calls):
    with mock.patch.dict(os.environ, environment):
        RuntimeManager(TfBackend(), Hardware(8, 1 << 35)).runtime_for(Request("tpu", tpu=argument))
    assert calls[0][1] == {"tpu": name}


def test_no_tpu_is_contacted_unless_present_or_named(calls):
    RuntimeManager(TfBackend(), Hardware(8, 1 << 35)).plan(Request())
    RuntimeManager(TfBackend(), TPU_VM).plan(Request("cpu"))
    assert not calls


def test_a_tpu_that_tensorflow_cannot_start_is_reported(calls, monkeypatch, caplog):
    failure = tf.errors.NotFoundError(None, None, "no TPU kernels")
    monkeypatch.setattr(
        tf.tpu.experimental, "initialize_tpu_system", mock.Mock(side_effect=failure)
    )
    manager = RuntimeManager(TfBackend(), TPU_VM)
    assert manager.plan(Request()).placement.device_type != "tpu"
    assert "4 TPU v5e chips, but TensorFlow could not start it (no TPU kernels)" in caplog.text
    with pytest.raises(RuntimeError, match="none is usable"):
        manager.plan(Request("tpu"))


@pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="the GPU here works")
def test_a_gpu_that_tensorflow_cannot_use_is_reported(calls, caplog):
    RuntimeManager(TfBackend(), Hardware(8, 1 << 35, gpus=(T4,))).plan(Request())
    assert "Not using the GPU: this machine has 1 x Tesla T4" in caplog.text
    assert "tensorflow[and-cuda]" in caplog.text


def test_a_step_on_a_tpu_has_no_side_effects():
    def on_core(x):
        return tf.raw_ops.CrossReplicaSum(input=x, group_assignment=[[0, 1]])

    @tf.function(autograph=False)
    def step(x):
        return tf.compat.v1.tpu.replicate(on_core, [[x], [x]])

    kinds = graphs.operation_types(step.get_concrete_function(tf.ones(3)))
    assert {"CrossReplicaSum", "TPUReplicateMetadata"} <= set(kinds)
    assert not graphs.has_side_effects(kinds)


@pytest.mark.parametrize(
    ("device", "own", "logical", "others", "host", "expected"),
    [
        ("gpu", "GPU-0", 1, ["GPU-1"], "127.0.0.1", "NCCL"),
        ("gpu", "GPU-0", 1, ["GPU-1"], "node-1", "NCCL"),
        ("gpu", "GPU-0", 1, ["GPU-0"], "127.0.0.1", "AUTO"),
        ("gpu", "GPU-0", 2, ["GPU-1", "GPU-2"], "127.0.0.1", "AUTO"),
        ("gpu", "MIG-0", 1, ["MIG-1"], "127.0.0.1", "AUTO"),
        ("gpu", None, 1, ["GPU-1"], "127.0.0.1", "AUTO"),
        ("cpu", "GPU-0", 1, [], "127.0.0.1", "AUTO"),
    ],
)
def test_nccl_is_used_where_each_replica_has_a_gpu(
    device, own, logical, others, host, expected, monkeypatch, caplog
):
    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: [gpu])
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: [gpu])
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda _: [1] * logical)
    hardware = Hardware(8, 1 << 35, gpus=(Gpu("T4", own, 16 << 30, (7, 5)),) if own else ())
    monkeypatch.setattr(_nccl, "detect", lambda: SimpleNamespace(hardware=hardware))
    monkeypatch.setattr(os, "environ", {})
    group = SimpleNamespace(rank=0, gather=lambda ids, _: [ids, others])
    tasks = Address(host, 1), Address(host, 2)
    cluster = Cluster("test", 0, 2, tasks[0], (("worker", tasks),), ("worker", 0))
    options = _nccl.communication(Placement(device, logical), group, cluster)
    assert options.implementation.name == expected
    assert ("NCCL needs" in caplog.text) == (device == "gpu" and expected == "AUTO")
    is_local = expected == "NCCL" and host == "127.0.0.1"
    assert os.environ.get("NCCL_SOCKET_IFNAME") == ("lo" if is_local else None)


def test_a_devices_limit_is_the_one_that_tensorflow_has_set(monkeypatch):
    monkeypatch.setattr(
        tf.config.experimental, "get_memory_info", {"CPU:0": {"peak": 5, "current": 2}}.get
    )
    devices = [tf.config.list_logical_devices("CPU")[0].name]
    (stats,) = TfTopology(Placement("gpu", 1), devices, None, ProcessGroup()).device_stats()
    assert dataclasses.astuple(stats)[1:] == (5, 256 << 20, 2)  # TensorFlow gives any CPU that.


def test_gpu_helpers_with_virtual_cpus_standing_in():
    code = """
        from unittest import mock
        import dist_facade as dist, keras, numpy as np, tensorflow as tf

        tf.config.set_visible_devices([], "GPU")
        (cpu,) = tf.config.list_physical_devices("CPU")
        three = [tf.config.LogicalDeviceConfiguration()] * 3
        tf.config.set_logical_device_configuration(cpu, three)
        for name in ("get_visible_devices", "list_logical_devices"):
            real = getattr(tf.config, name)
            setattr(tf.config, name, lambda kind=None, real=real: real("CPU"))
        growth = mock.create_autospec(tf.config.experimental.set_memory_growth)
        tf.config.experimental.set_memory_growth = growth
        # Only some CPUs' allocators keep these statistics.
        tf.config.experimental.get_memory_info = lambda device: {"current": 0, "peak": 0}

        strategy, kind, gpus = dist.detect_accelerator(gpu_memory_groth=True)
        assert isinstance(strategy, tf.distribute.MirroredStrategy)
        assert (kind, len(gpus)) == ("GPU", 3)
        growth.assert_called_once_with(cpu, True)
        for count in (3, 2):
            @dist.choose_strategy(num_gpus=count)
            def build():
                return keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])

            model = build()
            model.compile("sgd", "mse")
            model.fit(np.ones((7, 2)), np.ones(7), verbose=0)
            assert len(model.weights[0].value.values) == count
        dist.enable_mixed_precision()
        assert keras.config.dtype_policy().name == "mixed_float16"
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=True)
