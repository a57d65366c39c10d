"""Promise 5: a batch that does not fit is computed in another way, with the same numbers."""

import re

import dist_facade as dist
import keras
import pytest
from dist_common.contract import DeviceStats, Way
from keras import layers

from .cases import CASES
from .harness import (
    assert_close,
    assert_same_as_stock,
    compiled,
    fit,
    network,
    seeded,
    table,
)
from .own_code import OWN_CODE
from .programs import PROGRAMS, in_batch_loss
from .reruns import assert_preempted, terminate

pytestmark = pytest.mark.parity
ROWS = 510
X, Y = table(ROWS)


def broad(*middle, outputs=1):
    """Each row has 32 kB of activations in every layer, and the weights are few."""
    body = [layers.RepeatVector(256), layers.Dense(32, "tanh"), *middle, layers.Dense(32, "tanh")]
    pooled = layers.GlobalAveragePooling1D(), layers.Dense(outputs, "sigmoid")
    return keras.Sequential([keras.Input((6,)), *body, *pooled])


def all_calls(model, x=X, y=Y):
    return {
        **fit(model, x, y, batch_size=ROWS - 3, epochs=1),
        "evaluate": model.evaluate(x, y, batch_size=ROWS, verbose=0),
        "predict": model.predict_on_batch(x),
    }


def with_statistics():
    units = [(layers.Dense(32, "tanh"), layers.BatchNormalization()) for _ in range(12)]
    model = compiled(broad(*(layer for unit in units for layer in unit)))
    return fit(model, X[:64], Y[:64], batch_size=64, epochs=1)


PROGRAMS_AND_LIMITS = {
    "loss per row": (lambda: all_calls(compiled(broad(), metrics=["accuracy"])), 6e6),
    "loss on all rows": (
        lambda: all_calls(compiled(broad(outputs=6), loss=in_batch_loss), y=X),
        16e6,
    ),
    "batch statistics": (with_statistics, 42e6),
}


@pytest.mark.parametrize(
    ("name", "way", "least_work", "most_work"),
    [
        ("loss per row", "in pieces", 0, 10),
        ("loss on all rows", "in pieces", 15, 60),
        ("batch statistics", "with its layers recomputed", 10, 60),
    ],
)
def test_a_limit_is_met_in_the_cheapest_way(
    name, way, least_work, most_work, scope, replicas, caplog
):
    program, limit = PROGRAMS_AND_LIMITS[name]
    limit = limit if name == "loss on all rows" else limit / replicas + 2e5
    assert_same_as_stock(program, lambda: scope(memory_limit=limit), tolerance=1e-4)
    said = [line for line in caplog.messages if "train_step would need" in line]
    assert len(said) == dist.runtime().is_chief
    for line in said:
        assert f"It is computed {way}" in line
        assert least_work <= int(re.search(r"about (\d+)% more|$", line)[1] or 0) <= most_work


@pytest.mark.one_topology
def test_a_step_that_fits_is_neither_measured_nor_changed(scope, dispatches, monkeypatch):
    with scope(tune=False) as runtime:
        monkeypatch.delattr(type(runtime.topology.executor(keras.Sequential(), "train")), "need")
        fit(compiled(broad()), X, Y, epochs=1)
    assert {recipe.way for recipe, _ in dispatches} == {Way()}


@pytest.mark.one_topology
def test_weights_that_cannot_fit_are_refused_before_a_step(scope):
    with scope(memory_limit=" 1.5 mb"):
        model = compiled(broad(layers.Dense(2048), layers.Dense(64)), "adam")
        with pytest.raises(MemoryError, match=r"(?s)1.5 MB. The weights take 8\d\d.\d kB.*LoRA"):
            fit(model, X, Y, batch_size=4)
    assert not model.optimizer.iterations.numpy()


@pytest.mark.one_topology
@pytest.mark.backend("jax")
def test_a_row_that_no_host_holds_is_refused_by_default(scope):
    def hoard(x):
        grid = keras.ops.sin(x[:, :1] * keras.ops.arange(2**20))
        return (
            x + keras.ops.sum(keras.ops.sort(grid[:, :, None] * grid[:, None, :]), (1, 2))[:, None]
        )

    with scope(), pytest.raises(MemoryError, match=r"(?s)TB .* pieces of 1 row.*each row smaller"):
        compiled(network(layers.Lambda(hoard, output_shape=(8,)))).evaluate(X, Y, verbose=0)


@pytest.mark.backend("jax")
def test_random_layers_draw_the_numbers_of_the_whole_batch(scope, force_way):
    taken = force_way("both")
    noise = layers.Dropout(0.3, seed=1), layers.GaussianNoise(0.1, seed=2)
    assert_same_as_stock(lambda: fit(compiled(broad(*map(clone, noise))), epochs=1), scope)
    assert all(way.rows for way in taken)


def clone(layer):
    return type(layer).from_config(layer.get_config())


@pytest.mark.one_topology
def test_a_recomputation_draws_the_same_and_updates_once(scope, force_way):
    def train():
        middle = [(layers.Dropout(0.3), layers.BatchNormalization()) for _ in range(2)]
        model = compiled(broad(*middle[0], layers.Dense(32), *middle[1]))
        return fit(model, X[:64], Y[:64]) | {"seeds": [v.numpy() for v in model.variables]}

    expected = seeded(train)
    taken = force_way("recomputed")
    with scope(num_devices=1):
        assert_close(seeded(train), expected, 1e-4)
    assert taken[0].recomputes


@pytest.mark.one_topology
@pytest.mark.parametrize(
    "name", ["several_inputs_and_outputs", "overflow_in_one_row", "language_model"]
)
def test_ordinary_programs_in_pieces(name, scope, force_way):
    taken = force_way("both")
    assert_same_as_stock((CASES | OWN_CODE | PROGRAMS)[name], scope)
    assert taken[0].rows


@pytest.mark.one_topology
def test_a_recurrent_layer_is_cut_with_its_gradient(scope, caplog):
    def train():
        return fit(compiled(broad(layers.LSTM(16, return_sequences=True))), X, Y, batch_size=ROWS)

    assert_same_as_stock(train, lambda: scope(memory_limit="20MB"), tolerance=1e-4)
    assert "in pieces" in caplog.text


@pytest.mark.backend("jax")
@pytest.mark.several_devices
@pytest.mark.parametrize(("weights_that_fit", "whole_weights"), [(3.6, True), (1.9, False)])
def test_the_optimizer_is_sharded_and_then_the_weights(
    weights_that_fit, whole_weights, scope, replicas
):
    if replicas < 4:
        pytest.skip("the limits are for four devices or more")

    def train():
        body = [layers.Dense(256, "tanh") for _ in range(13)]
        models.append(keras.Sequential([keras.Input((6,)), *body, layers.Dense(1, "sigmoid")]))
        optimizer = keras.optimizers.Adam(1e-4, epsilon=1e-3)
        found = fit(compiled(models[-1], optimizer), X[:16], Y[:16], validation_data=(X[:8], Y[:8]))
        return found | {"predict": models[-1].predict(X[:8], verbose=0)}

    models = []
    assert_same_as_stock(train, lambda: scope(memory_limit=weights_that_fit * 12 * 4 * 256**2))
    share_of = dist.runtime().topology.share_of
    assert share_of(models[-1].optimizer.variables[8]) == 1 / replicas
    assert (share_of(models[-1].weights[2]) == 1) == whole_weights


@pytest.mark.one_topology
def test_a_resume_keeps_the_way_where_more_is_free(run, tmp_path, dispatches):
    def script(*callbacks):
        return fit(compiled(broad()), X, Y, batch_size=ROWS // 2, callbacks=callbacks)

    expected = run(script, tmp_path / "unbroken", memory_limit="6MB")
    assert_preempted(run, lambda: script(terminate("on_train_batch_end", 1)), memory_limit="6MB")
    dispatches.clear()
    assert_close(run(script, memory_limit="1GB"), expected, tolerance=0)
    assert all(recipe.way.rows for recipe, _ in dispatches)


@pytest.mark.one_topology
def test_a_device_that_runs_out_in_mid_step_loses_nothing(scope, monkeypatch):
    """The stand-in has less room than it reports, and fails after the step has written."""

    def run_batch(executor, batch, recipe):
        result = run(executor, batch, recipe)
        if not recipe.way.rows:
            failures.append(recipe)
            raise RuntimeError("RESOURCE_EXHAUSTED")
        return result

    def train():
        return fit(compiled(broad()), X, Y, batch_size=ROWS)

    expected, failures = seeded(train), []
    with scope(tune=False) as runtime:
        executor = type(runtime.topology.executor(keras.Sequential(), "train"))
        run = executor.run_batch
        monkeypatch.setattr(executor, "run_batch", run_batch)
        stats = [DeviceStats("stand-in", 0, 160_000_000)]
        monkeypatch.setattr(runtime.topology, "device_stats", lambda: stats)
        assert_close(seeded(train), expected, 1e-4)
    assert failures
