"""The benchmark's models, on random data."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import keras
import numpy as np
from keras import layers


@dataclass(frozen=True)
class Workload:
    build: Callable[[], keras.Model]
    shape: tuple
    batch_size: int
    #: Batches per epoch, so that what a call costs by itself hardly counts.
    steps: int
    vocabulary: int = 0

    def data(self, scale=1):
        rng, rows = np.random.default_rng(0), int(self.steps * scale) * self.batch_size
        if self.vocabulary:
            x = rng.integers(0, self.vocabulary, (rows, *self.shape), dtype="int32")
        else:
            x = rng.standard_normal((rows, *self.shape), dtype="float32")
        return x, rng.integers(0, 10, rows, dtype="int32")

    def compiled(self, **options):
        model = self.build()
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
        return model


def classifier(shape, *body, dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *body, layers.Dense(10, "softmax")])


def dense(features, *widths):
    return classifier((features,), *(layers.Dense(width, "relu") for width in widths))


def lstm():
    return classifier((64,), layers.Embedding(1000, 32), layers.LSTM(64), dtype="int32")


def transformer(blocks=2, width=128, length=32):
    ids = keras.Input((length,), dtype="int32")
    x = layers.Embedding(1000, width)(ids)
    for _ in range(blocks):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, width // 4)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(width)(layers.Dense(4 * width, "relu")(x)))
    return keras.Model(ids, layers.Dense(10, "softmax")(layers.GlobalAveragePooling1D()(x)))


def convnet():
    return classifier(
        (28, 28, 1),
        layers.Conv2D(32, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(64, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
    )


def gru():
    return classifier((40, 16), layers.GRU(96))


def separable():
    blocks = [
        layer
        for width in (16, 32)
        for layer in (
            layers.SeparableConv2D(width, 3, padding="same"),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.AveragePooling2D(2),
        )
    ]
    return classifier((32, 32, 3), *blocks, layers.GlobalAveragePooling2D())


def residual():
    images = keras.Input((16, 16, 3))
    x = layers.Conv2D(32, 3, padding="same")(images)
    for _ in range(2):
        x += layers.Conv2D(32, 3, padding="same")(layers.ReLU()(layers.BatchNormalization()(x)))
    return keras.Model(images, layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(x)))


def two_way_lstm():
    return classifier((30, 8), layers.Bidirectional(layers.LSTM(48)), layers.Dropout(0.2))


def text_convnet():
    return classifier(
        (100,),
        layers.Embedding(5000, 32),
        layers.Conv1D(64, 5, activation="relu"),
        layers.MaxPooling1D(4),
        layers.Dropout(0.2),
        layers.Flatten(),
        dtype="int32",
    )


def resnet():
    return keras.applications.ResNet50(weights=None, classes=10)


CPU_MODELS = {
    "tabular": Workload(lambda: dense(32, 64, 64), (32,), 32, 2048),
    "mlp": Workload(lambda: dense(784, 512, 256), (784,), 128, 384),
    "lstm": Workload(lstm, (64,), 64, 128, vocabulary=1000),
    "transformer": Workload(transformer, (32,), 16, 128, vocabulary=1000),
    "convnet": Workload(convnet, (28, 28, 1), 128, 48),
}
#: Not to be tuned for. docs/performance.md names the one choice that they had a part in.
HELD_OUT_MODELS = {
    "gru": Workload(gru, (40, 16), 32, 128),
    "residual": Workload(residual, (16, 16, 3), 32, 64),
    "two_way_lstm": Workload(two_way_lstm, (30, 8), 32, 128),
    "text_convnet": Workload(text_convnet, (100,), 32, 256, vocabulary=5000),
}
GPU_MODELS = {
    **{
        name: replace(CPU_MODELS[name], steps=512) for name in ("tabular", "mlp", "convnet", "lstm")
    },
    "large_transformer": Workload(lambda: transformer(6, 768, 1024), (1024,), 16, 32, 1000),
    "resnet50": Workload(resnet, (224, 224, 3), 128, 32),
}
DEPTHWISE_MODELS = {"separable": Workload(separable, (32, 32, 3), 32, 32)}
SUITES = {
    "cpu": CPU_MODELS,
    "depthwise": DEPTHWISE_MODELS,
    "held-out": HELD_OUT_MODELS,
    "gpu": GPU_MODELS,
}
