"""The eight familiar helpers, on the devices at hand. Absent hardware is in packages/*/tests."""

import functools
import re

import dist_facade as dist
import keras
import pytest

from .harness import ON_TENSORFLOW, assert_close, compiled, devices_of, fit, network, seeded

if ON_TENSORFLOW:
    import tensorflow as tf


@pytest.fixture
def device(request):
    return request.config.getoption("device")


def hard_case():
    """Wrong or impossible under stock Keras on several devices."""
    model = network(keras.layers.BatchNormalization())
    return compiled(model, keras.optimizers.SGD(0.1, global_clipnorm=0.05))


def assert_binds(enter, replicas):
    expected = seeded(lambda: fit(hard_case()))
    with enter():
        model = seeded(hard_case)
    assert "_keras_dist_binding" in vars(model)
    assert_close(fit(model), expected)
    assert devices_of(model.weights[0]) == replicas


@pytest.mark.parametrize("called", [True, False])
def test_get_distribution_scope(called, device, replicas, capsys):
    result = dist.get_distribution_scope(f" {device.upper()} ")
    assert_binds(result if called else lambda: result, replicas)
    expected = (
        rf"Total {device.upper()}s available: {replicas}\nTotal time taken: \d+\.\d\d seconds\n"
    )
    assert re.fullmatch(expected, capsys.readouterr().out)


def test_get_distribution_scope_uses_the_frameworks_object_and_reports_after_an_error(
    device, capsys
):
    def fail():
        with dist.get_distribution_scope(device):
            if ON_TENSORFLOW:
                kind = (
                    tf.distribute.TPUStrategy if device == "tpu" else tf.distribute.MirroredStrategy
                )
                assert isinstance(tf.distribute.get_strategy(), kind)
            else:
                assert isinstance(
                    keras.distribution.distribution(), keras.distribution.DataParallel
                )
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert "Total time taken" in capsys.readouterr().out


def test_get_distribution_scope_refuses_at_the_call(device):
    with pytest.raises(ValueError, match=r"'npu' is unknown. Use one of: cpu, gpu, tpu"):
        dist.get_distribution_scope("npu")
    with pytest.raises(
        RuntimeError, match=r"requested, but this machine has none \(found: \d+ CPU"
    ):
        dist.get_distribution_scope("gpu" if device == "tpu" else "tpu")


def test_choose_strategy_without_distribution():
    def builder(units):
        """Builds."""
        return keras.Sequential([keras.Input((2,)), keras.layers.Dense(units)])

    for wrapped in (
        dist.choose_strategy(builder, 1),
        dist.choose_strategy(num_gpus=0)(builder),
        functools.partial(dist.choose_strategy, num_gpus=1)(builder),
    ):
        assert (wrapped.__name__, wrapped.__doc__) == ("builder", "Builds.")
        assert devices_of(wrapped(units=3).weights[0]) == 1
    with pytest.raises(RuntimeError, match=r"GPUs? w(as|ere) requested"):
        dist.choose_strategy(builder, 200)(3)


def test_detect_accelerator(device, replicas, caplog):
    strategy, kind, handle = dist.detect_accelerator()
    assert (kind, strategy.num_replicas_in_sync) == (device.upper(), replicas)
    assert bool(handle) == (device != "cpu")
    assert f"on {replicas} {kind}" in caplog.text
    if ON_TENSORFLOW:
        assert (
            isinstance(strategy, tf.distribute.Strategy) or strategy is tf.distribute.get_strategy()
        )
        assert (strategy is tf.distribute.get_strategy()) == (replicas == 1)
    assert_binds(strategy.scope, replicas)
    assert "_keras_dist_binding" not in vars(network())


def test_enable_mixed_precision(device, caplog):
    dist.enable_mixed_precision()
    policy = keras.config.dtype_policy().name
    keras.config.set_dtype_policy("float32")
    assert policy == {"cpu": "float32", "gpu": "mixed_float16", "tpu": "mixed_bfloat16"}[device]
    assert f"is {policy}: " in caplog.text


def test_enable_xla_acceleration(caplog):
    dist.enable_xla_acceleration()
    if ON_TENSORFLOW:
        setting = tf.config.optimizer.get_jit()
        tf.config.optimizer.set_jit(False)
        assert setting == "autoclustering"
    assert "XLA" in caplog.text


def test_get_strategy(device, replicas):
    name = dist.TPU_STRATEGY if device == "tpu" else dist.MIRRORED_STRATEGY
    strategy = dist.get_strategy(name.lower())
    assert not ON_TENSORFLOW or type(strategy).__name__.startswith(name)
    assert_binds(lambda: dist.strategy_scope(strategy), replicas)
    assert dist.get_output_filepath("out/model.keras", strategy) == "out/model.keras"


def test_no_strategy():
    assert dist.get_strategy(None) is None
    with dist.strategy_scope(None):
        assert devices_of(network().weights[0]) == 1
    assert dist.get_output_filepath("out", None) == "out"
    with pytest.raises(ValueError, match="MirroredStrategy, MultiWorkerMirroredStrategy, Param"):
        dist.get_strategy("Horovod")


@pytest.mark.backend("tensorflow")
@pytest.mark.several_devices
def test_strategy_scope_mends_a_strategy_of_the_users_own():
    strategy = tf.distribute.MirroredStrategy(
        dist.detect_accelerator()[0].extended.worker_devices[:2]
    )
    assert_binds(lambda: dist.strategy_scope(strategy), 2)
