"""Trains on a pandas table, with the preprocessing inside the model.

The data is the UCI "Breast Cancer Wisconsin (Diagnostic)" set (W. Wolberg, N. Street and
O. Mangasarian), which scikit-learn ships.
"""

import dist_facade as dist
import keras
from keras import layers
from sklearn.datasets import load_breast_cancer

table = load_breast_cancer(as_frame=True).frame.sample(frac=1, random_state=0)
train, test = table[:450], table[450:]


def features(rows):
    return {"measures": rows.drop(columns="target"), "radius": rows["mean radius"]}


with dist.scope() as runtime:
    keras.utils.set_random_seed(0)
    inputs = {
        "measures": keras.Input((30,), name="measures"),
        "radius": keras.Input((), name="radius"),
    }
    scaling = layers.Normalization()
    scaling.adapt(features(train)["measures"].to_numpy())
    sizes = layers.Discretization([11, 13, 15, 18], output_mode="one_hot")
    joined = layers.Concatenate()([scaling(inputs["measures"]), sizes(inputs["radius"])])
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(layers.Dense(16, "relu")(joined)))
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
    model.fit(features(train), train["target"], epochs=10, validation_split=0.1, verbose=2)

_, accuracy = model.evaluate(features(test), test["target"], verbose=0)
runtime.print(f"Held-out accuracy: {accuracy:.1%}")
