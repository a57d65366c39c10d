"""A plain Keras script. It prints the milliseconds per step of each epoch but the first."""

import json
import sys
import time

import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(0)


def arrays(steps, rows, *shape):
    x = rng.standard_normal((steps * rows, *shape), dtype="float32")
    return {"x": x, "y": rng.integers(0, 10, len(x)), "batch_size": rows}


def classifier(shape, *body):
    return keras.Sequential([keras.Input(shape), *body, layers.Dense(10, "softmax")])


def mlp():
    return classifier((256,), *(layers.Dense(384, "relu") for _ in range(3))), arrays(48, 2048, 256)


def convnet():
    body = [
        layer
        for width in (32, 64, 64)
        for layer in (
            layers.Conv2D(width, 3, padding="same"),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.AveragePooling2D(2),
        )
    ]
    return classifier((32, 32, 3), *body, layers.Flatten()), arrays(8, 64, 32, 32, 3)


def transformer():
    x = inputs = keras.Input((64, 128))
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(512, "relu")(x)))
    outputs = layers.Dense(10, "softmax")(layers.GlobalAveragePooling1D()(x))
    return keras.Model(inputs, outputs), arrays(8, 64, 64, 128)


class Decoding(keras.utils.PyDataset):
    """A batch keeps a core busy for 30 ms."""

    def __len__(self):
        return 40

    def __getitem__(self, index):
        done = time.thread_time() + 0.03
        while time.thread_time() < done:
            pass
        return np.full((64, 256), index / 40, "float32"), np.arange(64) % 10


def input_bound():
    return classifier((256,), layers.Dense(32, "relu")), {"x": Decoding()}


model, data = globals()[sys.argv[1]]()
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
ends = []
clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
history = model.fit(**data, epochs=5, verbose=0, callbacks=[clock])
print(json.dumps((1000 * np.diff(ends) / history.params["steps"]).tolist()))
