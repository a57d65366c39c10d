"""Each rule for cutting a primitive gives the whole function's value and gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dist_common.contract import Way
from dist_jax.memory import _draws, in_pieces
from jax import lax

ROWS, KEY = 14, 3
NHWC = "NHWC", "HWIO", "NHWC"


def ids(x, count):
    return (jnp.abs(x[..., 0]) * 7).astype(int) % count


def recurrence(w, x):
    def cell(carry, entry):
        state = jnp.tanh(carry[0] @ w + entry)
        return (state, carry[1] + 1), state * carry[1]

    return lax.scan(cell, (jnp.zeros((ROWS, 4)), 1), x.swapaxes(0, 1))[1].swapaxes(0, 1)


#: Of a 4 x 4 weight and ROWS x 6 x 4 inputs. These never need all rows at once.
BY_ROWS = {
    "products": lambda w, x: jnp.einsum("bti,bsi->bts", x @ w, x).reshape(-1, 6) @ jnp.ones((6, 9)),
    "convolutions": lambda w, x: lax.conv_general_dilated(
        (x @ w).reshape(ROWS, 3, 2, 4), w.reshape(2, 2, 1, 4), (1, 1), "SAME", None, None, NHWC, 4
    ),
    "windows": lambda w, x: lax.reduce_window(
        x @ w, -np.inf, lax.max, (1, 2, 1), (1, 2, 1), "VALID"
    ),
    "lookups": lambda w, x: w[ids(x, 4)] * jnp.take_along_axis(x @ w, ids(x, 6)[..., None], 1),
    "updates": lambda w, x: lax.dynamic_update_slice((x @ w).at[:, 1].set(2), x[:, :2], (0, 3, 0)),
    "orders": lambda w, x: jnp.cumsum(jnp.sort(x @ w, 1), 2)[:, ::-1] * lax.top_k(x @ w, 1)[0],
    "joins": lambda w, x: jnp.pad(jnp.stack(jnp.split(x @ w, 2, 1), 2), [(0, 0), *[(1, 0)] * 3]),
    "signals": lambda w, x: jnp.abs(jnp.fft.rfft(jnp.tile(x @ w, (1, 1, 2))) + 1),
    "draws": lambda w, x: (x @ w) * jax.random.normal(jax.random.key(KEY), x.shape),
    "recurrence": recurrence,
    "statistics": lambda w, x: ((h := x @ w) - h.mean(0)) / (1 + h.max((0, 1)) ** 2),
}
MIXING = {
    "pairs": lambda w, x: jax.nn.softmax((h := (x @ w).mean(1)) @ h.T),
    "shifted": lambda w, x: jnp.roll(x @ w, 1, 0) * x[::-1] + jnp.cumsum(x @ w, 0),
    "permuted": lambda w, x: (x @ w)[ids(x[:, 0], ROWS)] * jnp.arange(ROWS)[:, None, None],
    "interleaved": lambda w, x: (x @ w).swapaxes(0, 1).reshape(ROWS, 6, 4) * x,
    "over rows": lambda w, x: lax.scan(lambda c, row: (c @ w + row, c), x[0], x / 9)[1],
}


def shapes_in(jaxpr):
    made = (e for e in jaxpr.eqns if e.primitive.name not in ("scan", "optimization_barrier"))
    return [variable.aval.shape for equation in made for variable in equation.outvars]


@pytest.mark.parametrize("name", BY_ROWS | MIXING)
def test_value_and_gradient(name):
    def step(w, x):
        return jax.value_and_grad(lambda w: jnp.sin((BY_ROWS | MIXING)[name](w, x)).mean())(w)

    rng = np.random.default_rng(len(name))
    w, x = (rng.normal(size=shape).astype("float32") / 2 for shape in ((4, 4), (ROWS, 6, 4)))
    # Two devices' rows, in pieces that leave a rest.
    cut = jax.jit(lambda w, x: in_pieces(step, Way(rows=3, recomputes=1), 2, w, x))
    for found, expected in zip(cut(w, x), jax.jit(step)(w, x), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)
    whole = [s for s in shapes_in(cut.trace(w, x).jaxpr) if ROWS in s and np.prod(s) > 2 * ROWS]
    assert bool(whole) == (name in MIXING)


def test_positions_past_32_bits():
    rows, size = np.array([0, 3, 70_000, 2**31 + 5], np.uint32), 4_000_000_007
    high, low = _draws._wide_product(jnp.asarray(rows), size)
    assert [(int(h) << 32) + int(n) for h, n in zip(high, low, strict=True)] == [
        int(row) * size for row in rows
    ]
