"""The digits as tokens, one per pixel and shade, through a partitioned Embedding."""

import json
import os
import signal
from pathlib import Path

import dist_facade as dist
import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

task = json.loads(os.environ["TF_CONFIG"])["task"]
Path(f"{task['type']}-{task['index']}.pid").write_text(str(os.getpid()))
strategy = dist.get_strategy(dist.PS_STRATEGY)

digits = load_digits()
tokens = (digits.data // 4 + 5 * np.arange(64)).astype("int32")
x, x_test, y, y_test = train_test_split(tokens, digits.target, test_size=0.2, random_state=0)


def build():
    model = keras.Sequential(
        [
            keras.Input((64,), dtype="int32"),
            # Large enough for the default partitioner to split.
            keras.layers.Embedding(20001, 8),
            keras.layers.Flatten(),
            keras.layers.Dense(64, "relu"),
            keras.layers.Dense(10, "softmax"),
        ]
    )
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(5e-3, 16 * 23)),
        "sparse_categorical_crossentropy",
        metrics=["accuracy", Rows()],
    )
    return model


@keras.saving.register_keras_serializable()
class Rows(keras.metrics.Sum):
    def __init__(self, name="rows", dtype=None):
        super().__init__(name, dtype)

    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(keras.ops.ones_like(y_true))


def shard_count(variable):
    return len(getattr(variable.value, "variables", [None]))


def kill_a_worker(epoch, logs):
    if epoch == 1:
        os.kill(int(Path("worker-1.pid").read_text()), signal.SIGKILL)


keras.utils.set_random_seed(0)
with strategy.scope():
    model = build()
rows = model.fit(x, y, batch_size=64, epochs=8, verbose=0).history["rows"]
steps = int(model.optimizer.iterations.numpy())
killer = keras.callbacks.LambdaCallback(on_epoch_begin=kill_a_worker)
rows += model.fit(x, y, batch_size=64, epochs=8, verbose=0, callbacks=[killer]).history["rows"]
model.save("model.keras")
with strategy.scope():
    loaded = keras.saving.load_model("model.keras")
pairs = zip(loaded.optimizer.variables, model.optimizer.variables, strict=True)
report = {
    "is_real": isinstance(strategy, tf.distribute.ParameterServerStrategy),
    "rows": rows,
    "steps": [steps, int(model.optimizer.iterations.numpy())],
    "accuracy": model.evaluate(x_test, y_test, verbose=0, return_dict=True)["accuracy"],
    "predicted": float(np.mean(loaded.predict(x_test, verbose=0).argmax(-1) == y_test)),
    "optimizer_reloaded": all(np.array_equal(a.numpy(), b.numpy()) for a, b in pairs),
    "shards": [shard_count(model.weights[0])],
}
for partitioner in (None, tf.distribute.experimental.partitioners.FixedShardsPartitioner(3)):
    with dist.get_strategy(dist.PS_STRATEGY, variable_partitioner=partitioner).scope():
        model = build()
    model.fit(x[:128], y[:128], batch_size=64, verbose=0)
    report["shards"].append(shard_count(model.weights[0]))
print(json.dumps(report))
