"""Trains until rank 1 fails in the way that is named, unless an earlier run has failed."""

import os
import signal
import sys
import time
from pathlib import Path

import dist_facade as dist
import keras
import numpy as np


def fail(epoch, logs):
    if epoch == 3 and runtime.rank == 1 and not Path("failed").exists():
        Path("failed").write_text(str(time.time()))
        if sys.argv[1] == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise RuntimeError("a planted fault")


with dist.scope("cpu") as runtime:
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    pause = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: time.sleep(0.2))
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=fail), pause]
    model.fit(np.ones((64, 2)), np.ones(64), 8, epochs=5, verbose=0, callbacks=callbacks)
runtime.print("steps", int(model.optimizer.iterations.numpy()))
