"""A Keras script that knows nothing of keras-dist, or of seeding."""

import os
import sys

os.environ["KERAS_BACKEND"] = sys.argv[1]

import keras
import numpy as np

x = keras.ops.convert_to_tensor(np.linspace(0, 1, 206).reshape(103, 2))
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(4), keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(x, x[:, 0], epochs=2)
model.save("model.keras")
same = keras.saving.load_model("model.keras").predict(x, verbose=0) == model.predict(x, verbose=0)
value = model.weights[0].value
strategy = getattr(value, "distribute_strategy", None)
replicas = strategy.num_replicas_in_sync if strategy else len(value.sharding.device_set)
print("replicas", replicas, model.layers[0].compute_dtype, same.all())
