"""Promise 1: on any number of devices, the numbers are those of stock Keras on one."""

import keras
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, optimizers

from .cases import CASES, Penalised, every_method
from .harness import assert_same_as_stock, compiled, network, row_weights, table

pytestmark = pytest.mark.parity


@pytest.mark.parametrize("name", CASES)
def test_same_numbers_as_stock_keras(name, scope):
    assert_same_as_stock(CASES[name], scope)


MIDDLE_LAYERS = {
    "batch_norm": lambda: layers.BatchNormalization(epsilon=0.1),
    "layer_norm": layers.LayerNormalization,
    "add_loss": Penalised,
    "activity": lambda: layers.ActivityRegularization(l2=0.01),
    "regularized": lambda: layers.Dense(4, "tanh", kernel_regularizer="l2"),
}
OPTIMIZER_OPTIONS = [
    {},
    {"momentum": 0.9},
    {"global_clipnorm": 0.05},
    {"gradient_accumulation_steps": 2},
    {"use_ema": True, "ema_momentum": 0.5},
    {"weight_decay": 0.1},
]


@given(
    data=st.data(),
    rows=st.integers(1, 70),
    batch_size=st.integers(1, 40),
    middle=st.lists(st.sampled_from(sorted(MIDDLE_LAYERS)), max_size=3, unique=True),
    reduction=st.sampled_from(["sum_over_batch_size", "sum", "mean_with_sample_weight"]),
    optimizer=st.sampled_from(OPTIMIZER_OPTIONS),
    scaled=st.booleans(),
    weighted=st.booleans(),
    shuffle=st.sampled_from([False, True, "batch"]),
    steps_per_execution=st.sampled_from([1, 1, 3]),
)
@pytest.mark.timeout(0)
def test_any_model_rows_batch_size_and_device_count(
    scope,
    data,
    rows,
    batch_size,
    middle,
    reduction,
    optimizer,
    scaled,
    weighted,
    shuffle,
    steps_per_execution,
):
    def scenario():
        descent = optimizers.SGD(0.01, **optimizer)
        model = compiled(
            network(*(MIDDLE_LAYERS[name]() for name in middle)),
            optimizers.LossScaleOptimizer(descent) if scaled else descent,
            keras.losses.BinaryCrossentropy(reduction=reduction),
            metrics=["mae"],
            weighted_metrics=["mse"],
            steps_per_execution=steps_per_execution,
        )
        weights = row_weights(rows) if weighted else None
        return every_method(model, *table(rows), batch_size, sample_weight=weights, shuffle=shuffle)

    with scope() as runtime:
        most = runtime.num_replicas_in_sync // runtime.world_size
    # Counted down, so that the simplest example is the one with every device.
    devices = most - data.draw(st.integers(0, most - 1), label="devices left out")
    assert_same_as_stock(scenario, lambda: scope(num_devices=devices))
