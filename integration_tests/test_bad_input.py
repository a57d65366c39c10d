"""Bad input gets an error that names the cause and the fix, and the model stays usable."""

import dist_facade as dist
import keras
import numpy as np
import pytest

from .harness import assert_close, compiled, fit, run_code, seeded, table

X, Y = table()
NOTHING = X[:0], Y[:0]
CALLS = {
    "empty fit": (lambda m: fit(m, *NOTHING), "input is empty"),
    "empty validation": (lambda m: fit(m, validation_data=NOTHING), "input is empty"),
    "empty evaluate": (lambda m: m.evaluate(*NOTHING), "input is empty"),
    "empty predict": (lambda m: m.predict(X[:0]), "input is empty"),
    "empty batch": (lambda m: m.train_on_batch(*NOTHING), "input is empty"),
    "empty generator": (lambda m: fit(m, (batch for batch in ())), "generator"),
    "unequal fit": (lambda m: fit(m, X, Y[:50]), "same number of samples"),
    "unequal validation": (lambda m: fit(m, validation_data=(X, Y[:9])), "same number of samples"),
    "unequal batch": (lambda m: m.train_on_batch(X, Y[:50]), "x has 103 rows, but y has 50"),
    "negative batch size": (lambda m: fit(m, batch_size=-1), "batch_size=-1"),
    "wrong width": (lambda m: fit(m, X[:, :3], Y), "incompatible"),
}


def test_bad_data_is_refused_and_changes_nothing(scope):
    expected = seeded(lambda: fit(compiled()))
    with scope():
        model = seeded(compiled)
        for call, message in CALLS.values():
            with pytest.raises(ValueError, match=message):
                call(model)
        assert_close(fit(model), expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_devices": 0}, ValueError, "num_devices=0 is not a whole number from 1 to 256"),
        ({"num_devices": 10**6}, ValueError, "from 1 to 256"),
        ({"num_devices": 200}, RuntimeError, "200 .* were requested"),
        ({"precision": "half"}, ValueError, "precision='half' is unknown. Use one of: auto"),
    ],
)
def test_bad_options(options, error, message, scope):
    with pytest.raises(error, match=message):
        scope(**options)


@pytest.mark.backend("tensorflow")
def test_sharding_on_tensorflow_names_the_alternatives():
    with pytest.raises(ValueError, match=r"KERAS_BACKEND=jax.*ParameterServerStrategy"):
        dist.scope(shard=True)


@pytest.mark.backend("tensorflow")
def test_an_id_outside_an_embedding_is_still_an_error(scope, force, request):
    if request.config.getoption("device") != "cpu":
        pytest.skip("only TensorFlow's CPU kernels check ids")
    import tensorflow as tf

    force("fused-xla")
    ids = np.arange(103) % 5
    ids[50] = 5
    with scope():
        model = compiled(keras.Sequential([keras.layers.Embedding(5, 1)]), loss="mse")
        with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
            fit(model, ids, Y)
        fit(model, ids % 5, Y)


@pytest.mark.fresh_process
def test_virtual_devices_after_the_framework_has_started():
    output = run_code(
        """
        import dist_facade as dist, keras, numpy
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        try:
            dist.scope("cpu", num_devices=4)
        except RuntimeError as error:
            print(error)
        with dist.scope():
            print(model.predict(numpy.ones((3, 2)), verbose=0).shape)
        """
    ).stdout
    assert "already started with 1" in output
    assert "before any other scope, tensor or model" in output
    assert "(3, 1)" in output
