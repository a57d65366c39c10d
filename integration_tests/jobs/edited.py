"""The script that test_identity.py edits. `extra` holds callbacks of the test's."""

import keras
import numpy as np
from keras import callbacks, layers, ops

extra = globals().get("extra", [])
CLIP = 50.0


class Scale(layers.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], initializer="glorot_uniform")

    def call(self, inputs):
        scaled = inputs * self.gain * self.factor
        return ops.clip(ops.tanh(scaled), -CLIP, CLIP)


def own_loss(truth, guess):
    return ops.mean(ops.square(truth - guess), axis=-1)


class Anneal(callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        penalty.assign(penalty + 0.25)


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return x[8 * index : 8 * index + 8], y[8 * index : 8 * index + 8]


keras.utils.set_random_seed(1)
x = np.random.default_rng(0).normal(size=(48, 4)).astype("float32")
y = (x[:, :1] > 0).astype("float32")
penalty = keras.Variable(0.5, trainable=False)

inputs = keras.Input((4,))
hidden = layers.Dense(4, "relu", kernel_regularizer=keras.regularizers.L2(0.01))(inputs)
other = layers.Dense(4, name=None)(hidden)
joined = layers.Dropout(0.1)(hidden + other * 3)
model = keras.Model(inputs, layers.Dense(1, "sigmoid")(Scale(1.5)(joined)))
schedule = keras.optimizers.schedules.CosineDecay(0.1, 100)
model.compile(keras.optimizers.SGD(schedule, momentum=0.5), own_loss, metrics=["mae"])
stopping = callbacks.EarlyStopping("loss", patience=9)
history = model.fit(
    *(x, y),
    batch_size=8,
    epochs=3,
    validation_data=(x[:8], y[:8]),
    callbacks=[stopping, Anneal(), *extra],
    verbose=0,
)
result = model.get_weights(), history.history, float(penalty), np.random.rand()
