"""Trains on parameter servers, and is sent SIGTERM in its first run."""

import json
import os
import signal
from pathlib import Path

import dist_facade as dist
import keras
import numpy as np

strategy = dist.get_strategy(dist.PS_STRATEGY)
x = np.arange(256, dtype="int32")[:, None] * 70
is_first_run = not any(Path("run").glob("*.ckpt"))


def preempt(epoch, logs):
    if epoch == 3 and is_first_run:
        os.kill(os.getpid(), signal.SIGTERM)


with strategy.scope():
    # Large enough for the default partitioner to split.
    layers = [keras.layers.Embedding(20001, 8), keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((1,), dtype="int32"), *layers])
    model.compile(keras.optimizers.Adam(0.02), "mse")
hook = keras.callbacks.LambdaCallback(on_epoch_begin=preempt)
history = model.fit(x, np.sin(x), epochs=6, verbose=0, callbacks=[hook]).history
print(json.dumps({"steps": int(model.optimizer.iterations.numpy()), "loss": history["loss"]}))
