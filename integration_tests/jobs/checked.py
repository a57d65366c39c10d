"""An unseeded script for GPUs that overwrites its files. Its argument plants one oddity."""

import shutil
import sys
from pathlib import Path

import dist_facade as dist

ODDITY = sys.argv[1]
scope = dist.scope("gpu", num_devices=16, checkpoint_dir="resume")  # Before Keras is imported.

import keras
import numpy as np
from keras import layers, ops


def contrastive(y_true, y_pred):
    return ops.logsumexp(ops.matmul(y_pred, ops.transpose(y_pred)), axis=1)


def native_noise(x):
    import tensorflow as tf

    return x + tf.random.normal(tf.shape(x))


ODD_LAYERS = {
    "centring": lambda x: x - ops.mean(x, axis=0),
    "counts devices": lambda x: x * dist.runtime().num_replicas_in_sync,
    "native noise": native_noise,
}
with scope as runtime:
    if runtime.is_chief:
        shutil.rmtree("out")
        Path("out").mkdir()
    body = [
        keras.Input((6,)),
        layers.Dense(16),
        layers.BatchNormalization(),
        layers.Dropout(0.5, name="drop"),
        layers.GaussianNoise(0.1, name="noise"),
        layers.Lambda(ODD_LAYERS.get(ODDITY, ops.relu), output_shape=(16,), name="odd"),
        layers.Dense(2),
    ]
    model = keras.Sequential(body)
    model.compile("adam", contrastive if ODDITY == "contrastive" else "mse")
for path in (Path("model.weights.h5"), Path(sys.argv[0]).with_name("model.weights.h5")):
    model.save_weights(path)
    model.load_weights(path)
model.save_weights("parts.weights.json", max_shard_size=1)
try:
    x, y = np.random.normal(size=(103, 6)), np.random.normal(size=(103, 2))
    model.fit(x, y, epochs=10**6, callbacks=[keras.callbacks.ModelCheckpoint("out/best.keras")])
finally:
    Path(sys.argv[0]).with_name("final").write_text("saved")
