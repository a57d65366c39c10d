"""JAX's steps with Keras told that the devices are GPUs or TPU chips.

`nox -s "accelerators(jax)"` runs the exhaustive cases too, on 8 devices.
"""

import contextlib
import functools
import itertools

import dist_facade as dist
import keras
import numpy as np
import pytest
from keras import layers

from . import sweep_layers
from .benchmarks.models import SUITES
from .harness import ON_TENSORFLOW, assert_close, compiled, fit, seeded

if not ON_TENSORFLOW:
    import jax

    from .lowering import ROWS_PER_DEVICE, assert_lowers, lowered_for, programs
    from .platforms import pretending

pytestmark = [pytest.mark.backend("jax"), pytest.mark.several_devices]
exhaustive = pytest.mark.exhaustive
KINDS = "gpu", "tpu"
WORKLOADS = {name: workload for suite in SUITES.values() for name, workload in suite.items()}
# Eight whole copies of these, with their optimizers' slots, take gigabytes.
LARGE = "large_transformer", "resnet50"
# Each row takes from another, wherever that lies.
MIXING = ["CutMix", "MixUp", *["Mosaic"] * hasattr(layers, "Mosaic")]
# Keras compiles no step that holds one of these.
EAGER = ["Crop", "ElasticTransform", "Perspective", "Rotation", "Shear", "Translation", "Zoom"]
EAGER = ["AugMix", "RandAugment", *(f"Random{name}" for name in EAGER)]
BY_ROW = [name for name in sweep_layers.CLASSES if name not in MIXING + EAGER]
LAYER_GROUPS = [*(BY_ROW[start : start + 9] for start in range(0, len(BY_ROW), 9)), MIXING]
HAS_CUDNN_LSTM = not keras.__version__.startswith("3.13.")


@pytest.fixture
def on(request, replicas):
    if request.config.getoption("device") != "cpu" or request.config.processes > 1:
        pytest.skip("needs virtual CPUs in one process")

    @contextlib.contextmanager
    def open_scope(kind, device=None, **options):
        options.setdefault("num_devices", replicas)
        with pretending(kind), dist.scope(device or kind, **options) as runtime:
            yield runtime

    return open_scope


def batch_for(model, replicas):
    rows, (inputs,) = ROWS_PER_DEVICE * replicas, model.inputs
    return np.zeros((rows, *inputs.shape[1:]), inputs.dtype), np.zeros(rows, "int32")


def around(body, *shape):
    inputs = keras.Input(shape)
    outputs = layers.Flatten()(body(layers.Dense(16)(inputs)))
    return compiled(keras.Model(inputs, layers.Dense(1)(outputs)), loss="mse")


def noise(rows, *shape):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, *shape)).astype("float32"), rng.normal(size=rows).astype("f")


class Attending(keras.Layer):
    """Of 2 heads. The query is learned, so nothing ties it to the batch's rows."""

    def __init__(self, masks=False, **options):
        super().__init__()
        self.masks, self.options = masks, options

    def build(self, shape):
        self.query = self.add_weight((shape[1], 2, 8), "random_normal")
        self.bias = self.add_weight((1, 2, shape[1], shape[1]), "random_normal")

    def call(self, x):
        ops, (rows, length, _) = keras.ops, x.shape
        key = ops.reshape(x, (rows, length, 2, 8))
        mask = ops.logical_or(x[:, None, None, :, 0] > 0, np.eye(length, dtype=bool))
        extra = {"mask": mask} if self.masks else {"bias": self.bias}
        query = ops.broadcast_to(self.query, key.shape)
        return ops.dot_product_attention(query, key, key, **extra, **self.options)

    def compute_output_shape(self, shape):
        return *shape[:2], 2, 8


ATTENTION = {
    "plain": lambda x: layers.MultiHeadAttention(2, 8)(x, x),
    "causal": lambda x: layers.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True),
    "grouped": lambda x: layers.GroupQueryAttention(8, 2, 1)(x, x),
    "bias": lambda x: Attending(scale=0.7)(x),
    "mask": lambda x: Attending(masks=True)(x),
}
RECURRENT = {
    "last": lambda x: layers.LSTM(3)(x),
    "backwards": lambda x: layers.LSTM(3, return_sequences=True, go_backwards=True)(x),
    "two_way": lambda x: layers.Bidirectional(layers.LSTM(3, return_sequences=True))(x),
}


def cases(names, *by_default):
    return [pytest.param(name, marks=() if name in by_default else exhaustive) for name in names]


def trained(body, shape, rows):
    """The last batch does not divide."""
    model, (x, y) = around(body, *shape), noise(rows, *shape)
    model.compile(keras.optimizers.SGD(1e-3), "mse")
    return fit(model, x, y, batch_size=rows, epochs=1), np.asarray(model(x[:2]), "float32")


def first_program(runtime, body, *shape):
    model = around(body, *shape)
    batch = batch_for(model, runtime.num_replicas_in_sync)
    return next(programs(runtime, model, "train", batch))


@exhaustive
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_on_a_tpu_is_the_same_function(name, on):
    expected = seeded(lambda: trained(ATTENTION[name], (128, 2), 5))
    with on("tpu"):
        assert_close(seeded(lambda: trained(ATTENTION[name], (128, 2), 5)), expected)


def test_attention_on_a_tpu_gets_no_splash_kernel(on):
    with on("tpu") as runtime:
        text = lowered_for("tpu", first_program(runtime, ATTENTION["plain"], 128, 2))
    assert "tpu_custom_call" not in text


def test_a_soft_cap_holds_without_splash(on):
    query, key = (3 * noise(2, 4, heads, 8)[0] for heads in (4, 2))
    mask = noise(2, 1, 4, 4)[0] > np.where(np.eye(4), -9, 0)
    logits = np.einsum("btnh,bsnh->bnts", query, key.repeat(2, 2)) / 8**0.5
    weights = np.exp(2 * np.tanh(logits / 2)) * mask * np.tri(4)
    expected = np.einsum("bnts,bsnh->btnh", weights / weights.sum(-1)[..., None], key.repeat(2, 2))
    options = {"is_causal": True, "attn_logits_soft_cap": 2.0}
    with on("tpu"):
        run = jax.jit(lambda m: keras.ops.dot_product_attention(query, key, key, mask=m, **options))
        np.testing.assert_allclose(run(mask), expected, atol=1e-5)


@exhaustive
@pytest.mark.parametrize("name", ATTENTION)
def test_cudnn_attends_to_each_devices_rows(name, on, scope):
    """Against XLA's attention, to bfloat16's precision. The updates are small beside it."""

    def updates():
        before = seeded(lambda: around(ATTENTION[name], 6, 2)).get_weights()
        after, outputs = seeded(lambda: trained(ATTENTION[name], (6, 2), 5))
        return np.concatenate([(a - b).ravel() for a, b in zip(after["weights"], before)]), outputs  # noqa: B905

    with scope(precision="mixed_bfloat16"):
        expected = updates()
    with on("gpu", precision="mixed_bfloat16", shard=True) as runtime:
        actual = updates()
        text = lowered_for("gpu", first_program(runtime, ATTENTION[name], 6, 2))
    for ours, theirs in zip(actual, expected, strict=True):
        assert np.linalg.norm(ours - theirs) < 2**-5 * np.linalg.norm(theirs)
    calls = [line for line in text.splitlines() if "__cudnn$fmha" in line]
    assert len(calls) == 2
    assert all(f"tensor<{ROWS_PER_DEVICE}x6x2x8xbf16>" in call for call in calls)


@exhaustive
def test_an_odd_length_with_a_mask_trains_without_cudnn(on):
    with on("gpu", precision="mixed_bfloat16") as runtime:
        assert "fmha" not in lowered_for("gpu", first_program(runtime, ATTENTION["mask"], 5, 2))


@exhaustive
@pytest.mark.parametrize("name", RECURRENT)
def test_cudnns_lstm_is_the_same_function(name, on):
    expected = seeded(lambda: trained(RECURRENT[name], (4, 2), 5))
    with on("gpu"):
        assert_close(seeded(lambda: trained(RECURRENT[name], (4, 2), 5)), expected)


@pytest.mark.parametrize("precision", cases(["float32", "mixed_float16"], "mixed_float16"))
@pytest.mark.parametrize("name", cases(RECURRENT, "two_way"))
def test_cudnns_lstm_gets_each_devices_rows_in_float32(name, precision, on):
    with on("gpu", precision=precision) as runtime:
        text = lowered_for("gpu", first_program(runtime, RECURRENT[name], 4, 2))
    calls = [line for line in text.splitlines() if "cudnn_rnn" in line]
    assert bool(calls) == HAS_CUDNN_LSTM
    assert all(f"tensor<{ROWS_PER_DEVICE}x4x16xf32>" in call for call in calls)


@exhaustive
def test_fourier_transforms_are_the_same_on_each_devices_rows(on, replicas):
    def transform(x):
        ops = keras.ops
        x = ops.istft(ops.stft(ops.irfft(ops.rfft(x)), 4, 2, 4), 4, 2, 4)
        return sum(ops.ifft2(ops.fft2(ops.fft((x, x / 2))))) / 16

    def body(x):
        return layers.Lambda(transform)(x)

    expected = seeded(lambda: trained(body, (4, 2), 5))
    with on("gpu") as runtime:
        assert_close(seeded(lambda: trained(body, (4, 2), 5)), expected)
        model = around(body, 4, 2)
        assert_lowers(runtime, model, batch_for(model, replicas))


def test_a_cpu_step_beside_a_gpu_gets_none_of_its_kernels(on):
    def body(x):
        return RECURRENT["two_way"](ATTENTION["plain"](RECURRENT["backwards"](x)))

    with on("gpu", "cpu", precision="mixed_bfloat16") as runtime:
        assert "cudnn" not in lowered_for("gpu", first_program(runtime, body, 4, 2))


@exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_kernels_in_16_bits_lower(kind, on, replicas):
    def body(x):
        parts = [part(x) for part in (ATTENTION | RECURRENT).values()]
        return layers.Concatenate()([layers.Flatten()(part) for part in parts])

    with on(kind, precision="mixed_bfloat16") as runtime:
        model = around(body, 128, 2)
        assert_lowers(runtime, model, batch_for(model, replicas))


@exhaustive
def test_every_recipe_lowers(on, replicas):
    for kind in KINDS:
        with on(kind, precision="mixed_bfloat16") as runtime:
            model = seeded(lambda: around(RECURRENT["last"], 4, 2))
            assert_lowers(runtime, model, batch_for(model, replicas), every_recipe=True)


@exhaustive
@pytest.mark.parametrize(
    ("name", "shard"),
    [(name, shard) for name in WORKLOADS for shard in (False, True) if shard or name not in LARGE],
)
def test_benchmark_models_lower(name, shard, on, replicas):
    build = functools.cache(WORKLOADS[name].compiled)
    for kind in KINDS:
        with on(kind, shard=shard) as runtime:
            model = build()
            assert_lowers(runtime, model, batch_for(model, replicas))


class Through(keras.Layer):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def call(self, x, training=False):
        return self.layer(x, training=training)


def branch(name, sources):
    """A number per row, from the first input and way of calling that the layer takes."""
    integers = name in sweep_layers.TAKE_INTEGERS
    shapes = [sweep_layers.VECTOR] if integers else sweep_layers.SHAPES
    for shape, arrange in itertools.product(shapes, sweep_layers.ARRANGEMENTS):
        with contextlib.suppress(Exception):
            layer, x = sweep_layers.make(name), sources(shape, integers)
            # Equalization gives its symbolic input back as its output, which makes a cycle.
            output = (Through(layer) if name == "Equalization" else layer)(*arrange(x))
            state = layer.trainable_variables, layer.non_trainable_variables
            call = functools.partial(layer.stateless_call, *state, training=True)
            jax.eval_shape(call, *arrange(np.ones((2, *shape), x.dtype)))
            return keras.ops.mean(layers.Flatten()(output) ** 2, 1, keepdims=True)
    return pytest.fail(f"stock Keras does not trace {name} on any of these inputs")


@exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("names", LAYER_GROUPS, ids="-".join)
def test_built_in_layers_lower(names, on, replicas):
    """Side by side in one model, since most of a small compile's time is overhead."""
    inputs = keras.Input((256,))
    # A trainable layer in front, so that gradients have to pass through the ones under test.
    front = layers.Dense(256, "sigmoid")(inputs)

    def sources(shape, integers):
        x = layers.Reshape(shape)(front[:, : int(np.prod(shape))])
        return keras.ops.cast(x, "int32") if integers else x

    outputs = layers.Add()([front[:, :1], *(branch(name, sources) for name in names)])
    model = compiled(keras.Model(inputs, outputs), loss="mse")
    for kind in KINDS:
        with on(kind) as runtime:
            assert_lowers(runtime, model, batch_for(model, replicas), mixes_rows=names == MIXING)
