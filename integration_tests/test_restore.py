"""`dist.restore` loads a checkpoint without training."""

import shutil

import dist_facade as dist
import keras
import pytest
from dist_common.checkpoints.storage import FORMAT_VERSION
from keras import callbacks, layers, optimizers

from .harness import ON_TENSORFLOW, assert_close, compiled, fit, network, seeded, state, table
from .test_resume import SAMPLES, sample_model, sample_script

X, Y = table()


def test_a_model_comes_back_as_fit_returned_it(run, scope, tmp_path):
    def model():
        middle = layers.Dropout(0.1), layers.BatchNormalization(), layers.Dense(960)
        return compiled(network(*middle), optimizers.Adam(0.01, use_ema=True))

    trained = run(lambda: fit(model()), shard=not ON_TENSORFLOW)
    del trained["history"]
    with scope():
        bound = model()
    for restored in (bound, model()):
        assert dist.restore(restored, tmp_path / "run") is restored
        assert_close(state(restored), trained, tolerance=0)
    assert "_keras_dist_binding" not in vars(restored)
    assert_close(bound.predict(X, verbose=0), restored.predict(X, verbose=0))


@pytest.mark.one_topology
def test_the_latest_run_that_fits_or_a_named_one(run, tmp_path, caplog):
    def script():
        best = callbacks.EarlyStopping(patience=9, restore_best_weights=True)
        first = fit(compiled(), epochs=3, validation_data=(X, 1 - Y), callbacks=[best])
        return first["weights"], fit(compiled())["weights"], fit(compiled(network(layers.Dense(2))))

    first, second, _ = run(script)
    folder = tmp_path / "run"
    assert_close(dist.restore(network(), folder).get_weights(), second, tolerance=0)
    assert "2 runs fit" in caplog.text
    assert_close(dist.restore(network(), folder, run=" RUN-0001").get_weights(), first, tolerance=0)
    for model, place, options, problem in [
        (network(layers.Dense(3)), folder, {}, r"shape \(8, 1\) there, but \(8, 3\) here"),
        (network(), folder, {"run": "run-9"}, "no run 'run-9'"),
        (network(), tmp_path / "absent", {}, "holds no checkpoint"),
        (keras.Sequential([layers.Dense(1)]), folder, {}, "no weights yet"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=problem):
            dist.restore(model, place, **options)
    assert not (tmp_path / "absent").exists()


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_what_either_backend_stored_loads_here(version, scope, tmp_path):
    found = []
    for backend in ("jax", "tensorflow"):
        shutil.copytree(SAMPLES / f"format-{version}" / backend, tmp_path / backend)
        with scope():
            found.append(state(dist.restore(sample_model(), tmp_path / backend)))
    steps = [int(each["optimizer"][0]) for each in found]
    expected = {}

    class Record(callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            expected[len(expected) + 1] = state(self.model)

    seeded(lambda: sample_script(Record()))
    assert_close(found, [expected[step] for step in steps])
