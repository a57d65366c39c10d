"""A program put together from settings that a test draws at random."""

import random

import keras
from keras import layers, optimizers

from .cases import Penalised, every_method
from .harness import compiled, network, row_weights, table
from .own_code import MIXING_LAYERS, MIXING_LOSSES, Largest

MIDDLE_LAYERS = {
    "batch_norm": lambda: layers.BatchNormalization(epsilon=0.1),
    "layer_norm": layers.LayerNormalization,
    "add_loss": Penalised,
    "activity": lambda: layers.ActivityRegularization(l2=0.01),
    "regularized": lambda: layers.Dense(4, "tanh", kernel_regularizer="l2"),
}
CHOICES = {
    "rows": range(1, 71),
    "batch_size": range(1, 41),
    "mixing": [*MIXING_LAYERS, None],
    "loss": ["sum_over_batch_size", "sum", "mean_with_sample_weight", *MIXING_LOSSES],
    "optimizer": [
        {},
        {"momentum": 0.9},
        {"global_clipnorm": 0.05},
        {"gradient_accumulation_steps": 2},
        {"use_ema": True, "ema_momentum": 0.5},
        {"weight_decay": 0.1},
    ],
    "scaled": [False, True],
    "weighted": [False, True],
    "shuffle": [False, True, "batch"],
    "steps_per_execution": [1, 1, 3],
}


def settings_for(seed):
    rng = random.Random(seed)
    middle = rng.sample(sorted(MIDDLE_LAYERS), rng.randint(0, 3))
    return {"middle": middle} | {name: rng.choice(values) for name, values in CHOICES.items()}


def program(
    rows,
    batch_size,
    middle,
    mixing,
    loss,
    optimizer,
    scaled,
    weighted,
    shuffle,
    steps_per_execution,
):
    parts = [MIDDLE_LAYERS[name]() for name in middle]
    if mixing:
        parts.insert(len(parts) // 2, MIXING_LAYERS[mixing]())
    descent = optimizers.SGD(0.01, **optimizer)
    model = compiled(
        network(*parts),
        optimizers.LossScaleOptimizer(descent) if scaled else descent,
        MIXING_LOSSES.get(loss) or keras.losses.BinaryCrossentropy(reduction=loss),
        metrics=["mae", Largest()],
        weighted_metrics=["mse"],
        steps_per_execution=steps_per_execution,
    )
    weights = row_weights(rows) if weighted else None
    return every_method(model, *table(rows), batch_size, sample_weight=weights, shuffle=shuffle)
