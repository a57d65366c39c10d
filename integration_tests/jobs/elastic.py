"""A seeded training for engines to stop, resize and run again. Its argument is a folder."""

import json
import os
import sys
import time
from pathlib import Path

import dist_facade as dist
import keras
import numpy as np

EPOCHS = 150


def data():
    x = np.random.default_rng(0).normal(size=(39, 6)).astype("float32")
    return x, x[:, :1] * x[:, 1:2]


def build():
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(8, "tanh"), keras.layers.BatchNormalization()]
    model = keras.Sequential([keras.Input((6,)), *hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.002, momentum=0.5), "mse")
    return model


class Journal(keras.callbacks.Callback):
    """Notes each epoch, and takes its time until there is a file `hurry`."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def on_epoch_end(self, epoch, logs=None):
        if dist.runtime().is_chief:
            with (self.folder / "journal").open("a") as file:
                print(json.dumps([epoch, dist.runtime().world_size, os.getpid()]), file=file)
        time.sleep(0 if (self.folder / "hurry").exists() else 1)


def train(folder, **options):
    with dist.scope("cpu", **options):
        model = build()
        model.fit(*data(), 16, EPOCHS, verbose=0, callbacks=[Journal(folder)])
    model.save_weights(Path(folder, "last.weights.h5"))


if __name__ == "__main__":
    train(sys.argv[1], checkpoint_dir=Path(sys.argv[1], "checkpoints"))
