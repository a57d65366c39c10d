"""A KerasTuner search, an Optuna search or a k-fold loop. It prints its outcome as JSON."""

import json
import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np

rng = np.random.default_rng(0)
x = rng.normal(size=(240, 4)).astype("float32")
y = np.abs(x).sum(1)
steps_left = [int(os.environ.get("STEPS_UNTIL_FAULT", -1))]


class Fault(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        steps_left[0] -= 1
        if steps_left[0] == 0:
            os.kill(os.getpid(), getattr(signal, os.environ["FAULT"]))


def build(activation, rate):
    keras.utils.set_random_seed(0)
    hidden = keras.layers.Dense(16, activation), keras.layers.Dropout(0.1)
    model = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(rate), "mse")
    return model


def with_keras_tuner():
    import keras_tuner

    def hypermodel(hp):
        return build(
            hp.Choice("activation", ["linear", "relu"]), hp.Choice("rate", [0.01, 0.1, 0.6])
        )

    tuner = keras_tuner.RandomSearch(
        hypermodel, "val_loss", max_trials=5, seed=1, directory="tuner"
    )
    tuner.search(x, y, validation_split=0.2, epochs=5, verbose=0, callbacks=[Fault()])
    trials = [(t.hyperparameters.values, t.score) for t in tuner.oracle.get_best_trials(5)]
    return trials, [model.evaluate(x, y, verbose=0) for model in tuner.get_best_models(5)]


def with_optuna():
    import optuna

    class Prune(keras.callbacks.Callback):
        def __init__(self, trial):
            super().__init__()
            self.trial = trial

        def on_epoch_end(self, epoch, logs=None):
            self.trial.report(logs["val_loss"], epoch)
            if self.trial.should_prune():
                raise optuna.TrialPruned

    def objective(trial):
        activation = trial.suggest_categorical("activation", ["linear", "relu"])
        model = build(activation, trial.suggest_float("rate", 1e-3, 0.3, log=True))
        watching = [Prune(trial), Fault()]
        history = model.fit(x, y, validation_split=0.2, epochs=5, verbose=0, callbacks=watching)
        return history.history["val_loss"][-1]

    sampler = optuna.samplers.TPESampler(seed=3, n_startup_trials=3)
    study = optuna.create_study(sampler=sampler, pruner=optuna.pruners.MedianPruner(2, 1))
    study.optimize(objective, n_trials=8)
    return [(trial.params, trial.state.name, trial.intermediate_values) for trial in study.trials]


def with_folds():
    for fold in range(5):
        if not (done := Path(f"fold{fold}.json")).exists():
            held, model = np.arange(len(x)) % 5 == fold, build("relu", 0.05)
            model.fit(x[~held], y[~held], epochs=5, verbose=0, callbacks=[Fault()])
            done.write_text(json.dumps(model.evaluate(x[held], y[held], verbose=0)))
    return [json.loads(Path(f"fold{fold}.json").read_text()) for fold in range(5)]


print("outcome", json.dumps(globals()[f"with_{sys.argv[1]}"]()))
