"""Trains on input that stops for good where STALL says, as on a dead mount.

STALL is "what:how many calls pass:on which rank". Without it the job must end as one without
checkpoints does.
"""

import argparse
import collections
import concurrent.futures
import os
import sys
import threading
import time

import dist_facade as dist
import keras
import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--input", default="generator")
parser.add_argument("--steps-per-execution", type=int)
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--linger", type=int, help="before this step, while readers run ahead")
parser.add_argument("--watched", action="store_true")
parser.add_argument("--per-process", action="store_true")
parser.add_argument("--nested", action="store_true")
parser.add_argument("--shard", action="store_true")
options = parser.parse_args()
rank = int(os.environ.get("KERAS_DIST_RANK", 0))
rng = np.random.default_rng(rank if options.per_process else 0)
x = rng.normal(size=(options.steps, 8, 4)).astype("float32")
y = x.sum(2)
calls = collections.Counter()


def may_stall(what, count=None):
    count = calls[what] if count is None else count
    calls[what] += 1
    if os.environ.get("STALL") == f"{what}:{count}:{rank}":
        print("stalled", file=sys.stderr, flush=True)
        threading.Event().wait()


def read(what, index):
    may_stall(what)
    return x[index % len(x)], y[index % len(x)]


def generate(what):
    for index in range(10**9):
        yield read(what, index)


def generate_in_threads(what):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        ahead = [pool.submit(read, what, index) for index in range(4)]
        for index in range(4, 10**9):
            ahead.append(pool.submit(read, what, index))
            yield ahead.pop(0).result()


class Batches(keras.utils.PyDataset):
    def __init__(self, what, **workers):
        super().__init__(**workers)
        self.what, self.epoch = what, 0

    def __len__(self):
        return len(x)

    def __getitem__(self, index):
        may_stall(self.what, self.epoch * len(x) + index)
        return x[index], y[index]

    def on_epoch_end(self):
        may_stall(f"{self.what}-end", self.epoch)
        self.epoch += 1


def dataset(what):
    import tensorflow as tf

    specs = tf.TensorSpec(x.shape[1:]), tf.TensorSpec(y.shape[1:])
    return tf.data.Dataset.from_generator(lambda: generate(what), output_signature=specs)


INPUTS = {
    "generator": generate,
    "pool": generate_in_threads,
    "py_dataset": Batches,
    "threads": lambda what: Batches(what, workers=2),
    "processes": lambda what: Batches(what, workers=2, use_multiprocessing=True),
    "tf_data": lambda what: dataset(what).prefetch(2),
}


class Decay(keras.callbacks.Callback):
    """A hook that is called once too often, or too seldom, changes the weights."""

    def on_train_batch_begin(self, batch, logs=None):
        self.model.optimizer.learning_rate = float(self.model.optimizer.learning_rate) * 0.99


class Linger(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if "STALL" in os.environ and int(self.model.optimizer.iterations) == options.linger:
            time.sleep(2)


def network(name):
    hidden = [keras.layers.Dense(256 if options.shard else 8, "tanh") for _ in range(2)]
    layers = [keras.Input((4,)), *hidden, keras.layers.Dropout(0.2), keras.layers.Dense(1)]
    model = keras.Sequential(layers, name=name)
    grouping = {"steps_per_execution": options.steps_per_execution}
    model.compile("adam", "mse", **grouping if options.steps_per_execution else {})
    return model


def probe(epoch, logs):
    network("probe").fit(generate("inner"), steps_per_epoch=8, shuffle=False, verbose=0)


def train(folder):
    keras.utils.set_random_seed(0)
    mark = dist.per_process if options.per_process else lambda data: data
    steps = None if options.input in ("py_dataset", "threads", "processes") else len(x)
    callbacks = [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 1.5)]
    callbacks += [Decay()] * options.watched + [Linger()] * bool(options.linger)
    callbacks += [keras.callbacks.LambdaCallback(on_epoch_end=probe)] * options.nested
    with dist.scope(checkpoint_dir=folder, shard=options.shard):
        model = network("main")
        history = model.fit(
            mark(INPUTS[options.input]("train")),
            validation_data=mark(INPUTS[options.input]("test")),
            steps_per_epoch=steps,
            validation_steps=steps,
            epochs=5,
            shuffle=False,
            callbacks=callbacks,
            verbose=0,
        )
        return model.get_weights(), history.history["loss"]


weights, losses = train(options.folder)
expected_weights, expected_losses = train(None)
for found, expected in zip(weights, expected_weights, strict=True):
    np.testing.assert_array_equal(found, expected)
np.testing.assert_allclose(losses, expected_losses, rtol=1e-6)
