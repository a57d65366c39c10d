"""Trains a convnet on scikit-learn's handwritten digits, on the best hardware here.

    python digits.py               # a TPU, else all GPUs, else the CPU
    python digits.py --devices 4   # on a CPU: four virtual devices

The data is the UCI "Optical Recognition of Handwritten Digits" set (E. Alpaydin and C. Kaynak),
which scikit-learn ships.
"""

import argparse
import time

import dist_facade as dist
import keras
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

parser = argparse.ArgumentParser(description="Train a convnet on handwritten digits.")
parser.add_argument("--device", default="auto", help="auto, cpu, gpu or tpu")
parser.add_argument("--devices", type=int, help="how many devices to use (default: all)")
parser.add_argument("--precision", help="auto, or a Keras dtype policy")
options = parser.parse_args()

digits = load_digits()
x_train, x_test, y_train, y_test = train_test_split(
    digits.images[..., None] / 16, digits.target, test_size=0.2, random_state=0
)

started = time.perf_counter()
with dist.scope(
    options.device, num_devices=options.devices, precision=options.precision
) as runtime:
    runtime.print(f"Hardware: {runtime}")
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(16, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.Flatten(),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(
        keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    model.fit(x_train, y_train, batch_size=64, epochs=15, verbose=2)
    _, accuracy = model.evaluate(x_test, y_test, verbose=0)

runtime.print(f"Held-out accuracy: {accuracy:.1%}")
runtime.print(f"Time taken: {time.perf_counter() - started:.1f} seconds")
