"""Ordinary Keras programs. Each returns every number that it produced.

test_parity.py runs them under the product, and benchmarks/parity_table.py under the stock
distribution too.
"""

import tempfile
from pathlib import Path

import keras
import numpy as np
from keras import layers, losses, metrics, ops, optimizers, regularizers

from .harness import (
    ON_TENSORFLOW,
    Registry,
    Trace,
    compiled,
    fit,
    network,
    row_weights,
    state,
    table,
    tokens,
)

CASES = Registry()
case = CASES.add


def variations(prefix, function, **settings):
    for name, setting in settings.items():
        CASES[f"{prefix}_{name}"] = lambda setting=setting: function(setting)


def every_method(model, x, y, batch_size=32, **options):
    trace = Trace()
    shared = {"batch_size": batch_size, "verbose": 0, "callbacks": [trace]}
    return {
        "fit": fit(model, x, y, validation_data=(x, y), **shared, **options),
        "evaluate": model.evaluate(x, y, **shared),
        "predict": model.predict(x, **shared),
        "callbacks": trace.calls,
    }


# Row counts and batch sizes.

variations(
    "rows",
    lambda size: every_method(compiled(metrics=["accuracy"]), *table(size[0]), size[1]),
    even=(128, 32),
    short_last_batch=(103, 32),
    one_left_over=(33, 32),
    batch_of_30=(120, 30),
    fewer_than_devices=(3, 2),
)


@case
def on_batch_methods():
    model, (x, y), weights = compiled(metrics=["accuracy"]), table(), row_weights()
    return [
        [
            model.train_on_batch(x[:rows], y[:rows], weights[:rows]),
            model.test_on_batch(x[:rows], y[:rows], return_dict=True),
            model.predict_on_batch(x[:rows]),
        ]
        for rows in (8, 11, 1)
    ] + [model.train_on_batch(x, y, class_weight={0: 1.0, 1: 3.0}), state(model)]


# Losses.


def reduced(reduction):
    loss = losses.BinaryCrossentropy(reduction=reduction)
    model = compiled(optimizer=optimizers.SGD(0.01), loss=loss)
    return [fit(model, *table(rows), sample_weight=row_weights(rows)) for rows in (103, 33)]


variations("reduction", reduced, mean="mean", sum="sum", weighted="mean_with_sample_weight")
if ON_TENSORFLOW:  # JAX cannot differentiate an unreduced loss.
    variations("reduction", reduced, none=None)


def masked(reduction):
    model = keras.Sequential(
        [
            keras.Input((5,), dtype="int32"),
            layers.Embedding(12, 4, mask_zero=True),
            layers.Dense(3, "softmax"),
        ]
    )
    loss = losses.SparseCategoricalCrossentropy(reduction=reduction)
    compiled(model, optimizers.SGD(0.01), loss, metrics=["accuracy"], weighted_metrics=["accuracy"])
    return fit(model, *tokens(), sample_weight=np.repeat(row_weights()[:, None], 5, axis=1))


variations(
    "mask", masked, mean="sum_over_batch_size", sum="sum", weighted="mean_with_sample_weight"
)


@case
def class_weights():
    return fit(compiled(), class_weight={0: 0.5, 1: 2.0})


def root_mean_square(y_true, y_pred):
    return ops.sqrt(ops.mean(ops.square(y_true - y_pred)))


@case
def loss_and_metric_that_mix_rows():
    return [
        fit(compiled(loss=losses.Dice(), metrics=[root_mean_square])),
        fit(compiled(loss=root_mean_square), *table(33)),
    ]


@case
def regularizers_with_batch_norm():
    model = network(
        layers.BatchNormalization(),
        kernel_regularizer=regularizers.L2(0.01),
        activity_regularizer=regularizers.L1(0.01),
    )
    return fit(compiled(model), validation_data=table(33))


class Penalised(layers.Layer):
    def call(self, x):
        self.add_loss(0.1 * ops.mean(ops.square(x)))
        self.add_loss(0.001 * ops.sum(ops.square(x)))
        self.add_loss(0.001 * ops.sum(ops.abs(x), axis=-1))
        return x


@case
def add_loss():
    return fit(compiled(network(Penalised())), validation_data=table(33))


@case
def several_inputs_and_outputs():
    inputs = {"a": keras.Input((6,), name="a"), "b": keras.Input((2,), name="b")}
    hidden = layers.Dense(8, "tanh")(layers.Concatenate()(list(inputs.values())))
    outputs = [
        layers.Dense(1, "sigmoid", name="label")(hidden),
        layers.Dense(2, name="value")(hidden),
    ]
    model = compiled(
        keras.Model(inputs, outputs),
        loss=["binary_crossentropy", "mse"],
        loss_weights=[1.0, 0.3],
        metrics=[["accuracy"], ["mae"]],
    )
    x, y = table()
    return every_method(model, {"a": x, "b": x[:, :2]}, [y, x[:, 2:4]])


@case
def stateful_metrics():
    tracked = [
        metrics.AUC(name="auc"),
        metrics.Precision(name="precision"),
        metrics.TruePositives(name="hits"),
        metrics.RootMeanSquaredError(),
        metrics.R2Score(),
    ]
    return every_method(compiled(metrics=tracked), *table(65))


# Layers.

variations(
    "batch_norm",
    lambda rows: fit(compiled(network(layers.BatchNormalization())), *table(rows)),
    short_last_batch=103,
    fewer_than_devices=35,
)


@case
def batch_norm_with_mask():
    model = keras.Sequential(
        [
            keras.Input((5,), dtype="int32"),
            layers.Embedding(12, 4, mask_zero=True, embeddings_initializer="glorot_uniform"),
            layers.BatchNormalization(),
            layers.Dense(3, "softmax"),
        ]
    )
    return fit(compiled(model, loss="sparse_categorical_crossentropy"), *tokens())


@case
def convolution_and_recurrence():
    model = keras.Sequential(
        [
            keras.Input((6,)),
            layers.Reshape((6, 1)),
            layers.Conv1D(4, 3, activation="tanh"),
            layers.BatchNormalization(),
            layers.LSTM(4),
            layers.Dense(1, "sigmoid"),
        ]
    )
    return fit(compiled(model), *table(42))


@case
def stateful_recurrence():
    model = keras.Sequential(
        [
            keras.Input((6,), batch_size=8),
            layers.Reshape((3, 2)),
            layers.SimpleRNN(4, stateful=True),
            layers.Dense(1, "sigmoid"),
        ]
    )
    return fit(compiled(model), *table(32), batch_size=8)


# Optimizers.

variations(
    "optimizer",
    lambda make: fit(compiled(optimizer=make())),
    global_clipnorm=lambda: optimizers.SGD(0.1, global_clipnorm=0.05),
    clipnorm=lambda: optimizers.SGD(0.1, clipnorm=0.05),
    clipvalue=lambda: optimizers.SGD(0.1, clipvalue=0.01),
    accumulation=lambda: optimizers.Adam(0.01, gradient_accumulation_steps=3),
    ema=lambda: optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=3),
    schedule=lambda: optimizers.Nadam(optimizers.schedules.CosineDecay(0.05, 6)),
    weight_decay=lambda: optimizers.AdamW(0.01, weight_decay=0.1),
    loss_scaling=lambda: optimizers.LossScaleOptimizer(
        optimizers.SGD(0.1, global_clipnorm=0.05), dynamic_growth_steps=3
    ),
)


@case
def weight_constraint():
    return fit(compiled(network(kernel_constraint=keras.constraints.MaxNorm(0.5))))


@case
def overflow_in_one_row():
    x, y = table(64)
    y[31] = 1e36
    model = compiled(optimizer=optimizers.LossScaleOptimizer(optimizers.SGD(0.1)), loss="mse")
    model.fit(x, y, batch_size=32, shuffle=False, verbose=0)
    return state(model)


@case
def sparse_gradients():
    model = keras.Sequential(
        [
            keras.Input((5,), dtype="int32"),
            layers.Embedding(12, 4),
            layers.Dense(3, "softmax"),
        ]
    )
    compiled(model, optimizers.Adam(0.01, clipnorm=0.5), "sparse_categorical_crossentropy")
    return [fit(model, *tokens(rows)) for rows in (103, 33)]


# Compile options.

variations(
    "compile",
    lambda options: every_method(compiled(metrics=["accuracy"], **options), *table(), 16),
    steps_per_execution={"steps_per_execution": 4},
    jit_compile={"jit_compile": True},
    no_jit_compile={"jit_compile": False},
)


@case
def compile_run_eagerly():
    model = compiled(network(layers.BatchNormalization()), run_eagerly=True)
    return fit(model, *table(42), epochs=1)


@case
def compile_xla_loop_with_batch_norm():
    model = network(layers.BatchNormalization())
    return fit(compiled(model, steps_per_execution=2, jit_compile=True))


# A model's life.


@case
def freeze_then_fine_tune():
    model = network(layers.BatchNormalization())
    model.layers[0].trainable = model.layers[1].trainable = False
    frozen = fit(compiled(model))
    model.trainable = True
    return frozen, fit(compiled(model, optimizers.Adam(0.01)))


@case
def save_load_and_continue():
    model = compiled(network(layers.BatchNormalization()), optimizers.SGD(0.1, momentum=0.9))
    fit(model)
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.keras"))
        return fit(keras.saving.load_model(Path(folder, "model.keras")))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = layers.Dense(8, "tanh"), layers.Dense(1, "sigmoid")

    def call(self, x):
        return self.head(self.hidden(x))


@case
def built_by_the_first_call():
    x, _ = table()
    return Subclassed().predict(x, verbose=0), fit(compiled(Subclassed(), metrics=["accuracy"]))
