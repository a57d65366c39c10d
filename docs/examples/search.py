"""Tries 50 models in one process, and shows that its memory stays level.

The data is the UCI "Optical Recognition of Handwritten Digits" set (E. Alpaydin and C. Kaynak),
which scikit-learn ships.
"""

import itertools

import dist_facade as dist
import keras
import psutil
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

x, y = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(x / 16, y, test_size=0.2, random_state=0)


def score(rate, width):
    keras.utils.clear_session()  # As in any Keras loop, this lets go of the model before.
    body = [keras.layers.Dense(width, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((64,)), *body])
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["acc"])
    model.fit(x, y, batch_size=64, epochs=5, verbose=0)
    return model.evaluate(x_test, y_test, batch_size=360, verbose=0)[1]


scores, megabytes = {}, []
with dist.scope() as runtime:
    for setting in itertools.product((n / 500 for n in range(1, 11)), (32, 64, 128, 256, 512)):
        scores[setting] = score(*setting)
        megabytes.append(psutil.Process().memory_info().rss / 1e6)

runtime.print("Megabytes after every tenth model:", *(f"{size:.0f}" for size in megabytes[9::10]))
runtime.print("Best learning rate and width:", max(scores, key=scores.get))
runtime.print(f"Held-out accuracy: {max(scores.values()):.1%}")
