import functools
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_pd as jpd
from tests.helpers import apply, assert_close, temp_bytes

KEY = jax.random.key(0)
IDS = np.array([[1, 1, 5], [2, 5, 49], [7, 7, 7], [0, 3, 1], [4, 4, 9]], np.int32)
Y = np.float32([0.0, 3.0, -2.0, 0.5, 30.0])


def clipped(grads, params, clip):
    tx = jpd.privatize(clip, 0.0, KEY, expected_batch_size=1)
    return tx.update(grads, tx.init(params), params)[0]


def clipped_by_numpy(grads, clip):
    leaves = [np.float64(x) for x in jax.tree.leaves(grads)]
    norms = np.sqrt(sum((x.reshape(len(x), -1) ** 2).sum(1) for x in leaves))
    return [np.tensordot(clip / np.maximum(norms, clip), x, 1) for x in leaves], norms


class Linen(nn.Module):
    @nn.compact
    def __call__(self, ids):
        tokens, twice = nn.Embed(50, 16), nn.Dense(16)
        x = tokens(ids) + nn.Embed(8, 16)(jnp.arange(3))
        x = nn.LayerNorm()(nn.Conv(16, 2)(x))
        x = twice(jnp.tanh(twice(x)))
        return nn.Dense(1)(tokens.attend(x[0]))[0] + nn.Embed(50, 1)(ids).sum()


class Equinox(eqx.Module):
    layers: tuple

    def __call__(self, ids):
        tokens, positions, conv, norm, twice = self.layers
        x = jax.vmap(tokens)(ids) + jax.vmap(positions)(jnp.arange(3))
        x = norm(conv(x.T).sum(1))
        return twice(jnp.tanh(twice(x))).sum()


def drawn(shapes):
    rng = np.random.default_rng(0)
    draw = lambda x: jnp.asarray(np.float32(rng.normal(size=x.shape) / 4))
    return jax.tree.map(draw, shapes)


def linen():
    return drawn(jax.eval_shape(Linen().init, KEY, IDS[0])), Linen().apply


def equinox():
    layers = lambda: (
        eqx.nn.Embedding(50, 16, key=KEY),
        eqx.nn.Embedding(8, 16, key=KEY),
        eqx.nn.Conv1d(16, 16, 2, key=KEY),
        eqx.nn.LayerNorm(16),
        eqx.nn.Linear(16, 16, key=KEY),
    )
    return Equinox(drawn(jax.eval_shape(layers))), lambda model, ids: model(ids)


def recurrent():
    def call(params, ids):
        cell = jax.checkpoint(lambda h, i: (jnp.tanh(h @ params[1] + params[0][i]), i))
        return jax.lax.scan(cell, jnp.ones(16), ids)[0].sum()

    return drawn([np.empty((n, 16)) for n in (50, 16)]), call


@pytest.mark.parametrize("build", [linen, equinox, recurrent])
def test_the_clipped_sum_equals_that_of_vmap_grad(build):
    params, call = build()
    loss = lambda params, ids, y: (call(params, ids) - y) ** 2
    whole = jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))(params, IDS, Y)
    whole = jax.device_get(whole)
    clip = float(np.median(clipped_by_numpy(whole, 1)[1]))
    mask = np.array([True, True, True, False, True])
    expected, _ = clipped_by_numpy(jax.tree.map(lambda x: x[mask], whole), clip)
    grads = jax.jit(jpd.per_example_grad(loss))(params, IDS, Y, mask=mask)
    assert optax.tree.size(grads) < optax.tree.size(whole)
    run = jax.jit(clipped, static_argnums=2)
    assert_close(run(grads, params, clip), expected, 2e-5, atol=2e-6 * clip)
    assert_close(run(whole, params, clip), clipped_by_numpy(whole, clip)[0], 1e-4)


def every_form(params, ids, x, size):
    """Rows, factors with one term and with two that may cancel, and an array."""
    once = (x[0] @ params["once"]).sum()
    twice = (x[0] @ params["twice"]).sum() - (x[1] @ params["twice"]).sum()
    rest = params["table"][ids].sum() + (params["array"] * x[0]).sum()
    return size[0] * once + size[1] * twice + size[2] * rest


@functools.partial(jax.jit, static_argnums=0)
def sum_of(dtype, ids, x, size, mask):
    shapes = {"once": (12, 9), "twice": (12, 9), "table": (20, 3), "array": (12,)}
    params = {name: jnp.ones(shape, dtype) for name, shape in shapes.items()}
    data = ids, x.astype(dtype), size.astype(dtype)
    total = clipped(
        jpd.per_example_grad(every_form)(params, *data, mask=mask), params, 1
    )
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(total)])


SIZES = st.sampled_from([0, 1e-30, 1e-3, 1, 300, 6e4, 1e19, 3e38, np.inf, np.nan])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("gap", [1, 3e-4, 1e-6])
@given(st.integers(0, 10**6), st.tuples(SIZES, SIZES, SIZES), SIZES)
def test_one_example_moves_the_sum_by_at_most_the_clip(dtype, gap, seed, sizes, scale):
    rng = np.random.default_rng(seed)
    ids, x, size = (
        rng.integers(0, 3, (4, 5)),
        rng.normal(size=(4, 2, 12)),
        np.ones((4, 3)),
    )
    x[0, 1] = x[0, 0] + gap * x[0, 1]
    x[0], size[0] = np.clip(x[0], -1, 1) * scale, sizes
    with_it, without = (
        np.float64(sum_of(dtype, ids, x, size, np.array([present, True, True, True])))
        for present in (True, False)
    )
    assert np.linalg.norm(with_it - without) <= 1 + 1e-5
    if not np.isfinite([*sizes, scale]).all():
        assert_close(with_it, without, 1e-6)


@pytest.mark.parametrize("size", [10, 1e19, 1e37])
def test_a_huge_example_is_clipped_and_not_dropped(size):
    data = (
        np.zeros((4, 5), int),
        np.stack([np.eye(2, 12)] * 4),
        np.full((4, 3), size, float),
    )
    assert_close(np.linalg.norm(sum_of(jnp.float32, *data, np.arange(4) == 0)), 1)


def test_clipping_does_not_rest_on_the_default_precision():
    params, call = recurrent()
    grads = jax.eval_shape(jpd.per_example_grad(call), params, IDS, mask=None)
    lowered = jax.jit(clipped, static_argnums=2).lower(grads, params, 1.0)
    products = re.findall("dot_general.*", lowered.as_text())
    assert products
    assert all("[HIGHEST, HIGHEST]" in product for product in products)


@pytest.mark.parametrize("optimizer", [jpd.dpsgd, jpd.lazy_dpsgd])
def test_a_batch_in_pieces_is_one_step(optimizer):
    params, call = recurrent()
    if optimizer is jpd.lazy_dpsgd:
        params = jpd.privacy.defer(params, [True, False], KEY)
    tx = optimizer(0.1, 0.5, 1.0, KEY, expected_batch_size=4)
    grad = jax.jit(functools.partial(jpd.per_example_grad(call), mask=None))
    piece = jax.jit(lambda params, ids: jpd.privacy.clipped_sum(grad(params, ids), 0.5))
    in_pieces = jax.jit(lambda totals, *carry: apply(tx, sum(totals), *carry[::-1]))
    at_once = jax.jit(lambda ids, w, state: apply(tx, grad(w, ids), state, w))
    whole = pieces = params, tx.init(params)
    for _ in range(2):
        whole = at_once(IDS[:4], *whole)
        totals = [piece(pieces[0], ids) for ids in np.split(IDS[:4], 2)]
        pieces = in_pieces(totals, *pieces)
    assert_close(pieces, whole)
    other = jax.eval_shape(
        lambda w: jpd.privacy.clipped_sum(grad(w, IDS[:2]), 5.0), params
    )
    with pytest.raises(ValueError, match="one value throughout"):
        in_pieces.trace([other], *whole)


@pytest.mark.optimized
def test_no_table_or_matrix_is_formed_per_example():
    def loss(params, ids):
        return jnp.tanh(params[0][ids].ravel() @ params[1]).sum()

    tx = jpd.dpsgd(0.1, 1.0, 1.0, KEY, expected_batch_size=1024)

    def step(params, state, ids):
        grads = jpd.per_example_grad(loss)(params, ids, mask=None)
        return apply(tx, grads, state, params)

    params = [jax.ShapeDtypeStruct(s, jnp.float32) for s in ((10**6, 16), (416, 256))]
    state, ids = jax.eval_shape(tx.init, params), np.zeros((1024, 26), np.int32)
    assert temp_bytes(step, params, state, ids) < 1024 * 416 * 256 * 4


def test_aux_is_per_example():
    grad = jpd.per_example_grad(lambda w, *, y: (w * y, 2 * y), has_aux=True)
    assert_close(list(map(np.asarray, grad(1.0, y=Y, mask=None))), (Y, 2 * Y))


def test_bad_calls():
    params, call = recurrent()
    grad = jpd.per_example_grad(call)
    with pytest.raises(TypeError, match="mask"):
        grad(params, IDS)
    with pytest.raises(ValueError, match="mask must be"):
        grad(params, IDS, mask=np.ones(5))
    with pytest.raises(ValueError, match="same number of examples"):
        grad(params, IDS, Y[:2], mask=None)
    with pytest.raises(TypeError, match="before the clip"):
        jax.eval_shape(
            lambda: optax.scale(2.0).update(grad(params, IDS, mask=None), ())
        )
    for batch_grad in (jax.grad, jpd.grad):
        with pytest.raises(ValueError, match="per-example"):
            jax.eval_shape(
                lambda f=batch_grad: clipped(f(call)(params, IDS[0]), params, 1.0)
            )
    with pytest.raises(ValueError, match="per-example"):
        clipped(jnp.ones((3, 3)), jnp.ones((3, 3)), 1.0)


@pytest.mark.optimized
@pytest.mark.parametrize("width", [64, 4096, 32_768])
@pytest.mark.parametrize("side", ["inputs", "outputs"])
def test_wide_terms_that_cancel_stay_within_the_clip(width, side):
    def loss(w, a, b):
        if side == "inputs":
            return 1e3 * (a @ w - b @ w).sum()
        return 1e3 * (jnp.ones(8) @ w.T @ a - jnp.ones(8) @ w.T @ b)

    @jax.jit
    def total(a, b):
        w = jnp.zeros((width, 8))
        return clipped(jpd.per_example_grad(loss)(w, a, b, mask=None), w, 1.0)

    rng = np.random.default_rng(0)
    for gap in np.repeat([1e-4, 3e-4, 1e-3, 3e-3, 1e-2], 8):
        a = np.float32(rng.uniform(0.5, 1) + 1e-5 * rng.normal(size=(1, width)))
        a[0, 0] = 1
        b = np.float32(a * (1 + gap * rng.uniform(0.5, 1)))
        b[0, 0] = 1
        assert np.linalg.norm(np.float64(total(a, b))) <= 1 + 1e-4
    assert np.linalg.norm(np.float64(total(a, -b))) > 0.998


@pytest.mark.optimized
@pytest.mark.parametrize("shape", [(2**22,), (2**11, 2**11)])
def test_a_long_constant_gradient_stays_within_the_clip(shape):
    grads = np.full((1, *shape), 0.7, np.float32)
    grads.flat[0] = 1
    total = jax.jit(clipped, static_argnums=2)(grads, jnp.zeros(shape), 1.0)
    assert_close(np.linalg.norm(np.float64(total).ravel()), 1.0)
