import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from scipy import stats

import jaxopt_pd as jpd
from tests.helpers import apply, assert_close, jit_apply, load, recordings

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("mask", "dtype"),
    [(np.zeros(0, bool), jnp.float32), (np.zeros(4, bool), jnp.bfloat16)],
)
def test_an_empty_batch_gives_independent_noise_everywhere(mask, dtype):
    params = [jnp.zeros((5000, 2), dtype)] * 2
    loss = lambda params, i: (params[0][i] + params[1][i]).sum()
    grads = jax.jit(jpd.per_example_grad(loss))(params, np.arange(len(mask)), mask=mask)
    tx = jpd.privatize(3.0, 2.0, KEY, expected_batch_size=12)
    first, state = jax.jit(tx.update)(grads, tx.init(params), params)
    second, _ = jax.jit(tx.update)(grads, state, params)
    noise = np.hstack(first + second) / 0.5
    assert len(np.unique(noise)) > 0.99 * noise.size
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    assert_close(np.cov(np.hstack([noise[1:], noise[:-1]]).T), np.eye(16), 0, atol=0.06)


@pytest.mark.parametrize("size", [1, 7])
def test_the_divisor_is_the_expected_batch_size(size):
    tx = jpd.dpsgd(1.0, 2.0, 0.0, KEY, expected_batch_size=10)
    assert_close(jit_apply(tx, jnp.ones(size), tx.init(0.0), 0.0)[0], -size / 10)


def test_it_chains_into_adam():
    private, adam = jpd.privatize(1.0, 1.0, KEY, expected_batch_size=2), optax.adam(0.1)
    w, grads, tx = jnp.zeros(3), jnp.ones((2, 3)), optax.chain(private, adam)
    noisy, _ = jax.jit(private.update)(grads, private.init(w), w)
    assert_close(jit_apply(tx, grads, tx.init(w), w)[0], -0.1 * np.sign(noisy))


@pytest.mark.parametrize("name", recordings("dpsgd_*"))
def test_paddles_kernel(name):
    r = load(name)
    rate, size = r["hp_learning_rate"], r["hp_batch_size"]
    with jax.enable_x64(name.endswith("f64")):
        tx = jpd.paddle.dpsgd(rate, KEY, clip=r["hp_clip"], batch_size=size, sigma=0)
        w, state = r["in_w"], tx.init(r["in_w"])
        for t, grads in enumerate(r["in_grad"]):
            w, state = apply(tx, grads, state, w)
            w -= rate * r["hp_sigma"] * r["ref_unit_normal"] / size
            assert_close(w, r["out_w"][t], 2e-6)


def test_paddles_noise_is_one_fresh_number_per_tensor():
    tx, w = jpd.paddle.dpsgd(1.0, KEY, batch_size=4, sigma=2), [jnp.zeros(3)] * 2
    step = lambda state, _: tx.update(w, state)[::-1]
    noise = np.stack(jax.lax.scan(step, tx.init(w), length=4000)[1])
    assert (noise == noise[..., :1]).all()
    assert_close(np.cov(noise[..., 0]), np.eye(2) / 4, 0, atol=0.02)


def test_examples_summed_by_shard_map_are_refused():
    tx = jpd.dpsgd(1.0, 1.0, 1.0, KEY, expected_batch_size=8, axis_name="d")

    def step(w, x):
        grads = jax.vmap(jax.grad(jnp.vdot), (None, 0))(w, x)
        return tx.update(grads, tx.init(w), w)[0]

    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("d",))
    step = jax.shard_map(step, mesh=mesh, in_specs=(P(), P("d")), out_specs=P())
    with pytest.raises(ValueError, match="before the clip"):
        jax.jit(step)(jnp.ones(3), jnp.ones((8, 3)))


@pytest.mark.parametrize("has_table", [False, True])
def test_a_clipped_sum_is_not_summed_over_devices_by_hand(has_table):
    w, axis = jnp.ones(9), None if has_table else "d"
    tx = jpd.dpsgd(0.1, 1.0, 1.0, KEY, expected_batch_size=8, axis_name=axis)
    grad = jpd.per_example_grad(lambda w, i: w[i] if has_table else (w * i).sum())

    def step(ids):
        total = jpd.privacy.clipped_sum(grad(w, ids, mask=None), 1.0)
        return tx.update(jax.lax.psum(total, "d"), tx.init(w), w)[0]

    ids, mesh = np.arange(8), jax.sharding.Mesh(jax.devices(), "d")
    split = jax.shard_map(step, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P())
    message = "does not accept dtype key<SparseRows" if has_table else r"lax\.psum"
    with pytest.raises((TypeError, ValueError), match=message):
        jax.jit(split)(ids) if has_table else jax.pmap(step, "d")(ids.reshape(4, 2))


def test_dense_pieces_add_up_in_a_loop():
    piece = lambda grads: jpd.privacy.clipped_sum(grads, 1.0)
    pieces, tx = jnp.ones((3, 2)), jpd.privatize(1.0, 0.0, KEY, expected_batch_size=1)
    total, _ = jax.lax.scan(lambda a, x: (a + piece(x), None), piece(pieces[0]), pieces)
    assert tx.update(total, tx.init(0.0), 0.0)[0] == 8


def test_wrappers_that_would_void_the_guarantee_are_refused():
    tx, w = jpd.dpsgd(1.0, 1.0, 1.0, KEY, expected_batch_size=8), [jnp.ones(3)] * 2
    with pytest.raises(ValueError, match="all params"):
        optax.partition({0: tx, 1: tx}, [0, 1]).init(w)
    grads = jpd.per_example_grad(lambda w, i: w[0][i])(w, np.arange(2), mask=None)
    with pytest.raises((TypeError, ValueError), match="per-example"):
        apply(optax.MultiSteps(tx, 2), grads, optax.MultiSteps(tx, 2).init(w), w)
    injected = optax.inject_hyperparams(jpd.dpsgd, ("key",))
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        injected(1.0, 1.0, 1.1, KEY, expected_batch_size=8).init(
            jnp.ones(3, "bfloat16")
        )


@pytest.mark.parametrize(
    "bad",
    [
        {"l2_norm_clip": 0.0},
        {"noise_multiplier": -1.0},
        {"noise_multiplier": np.nan},
        {"key": 0},
        {"expected_batch_size": 0},
        {"momentum": 1.0},
    ],
)
def test_bad_settings(bad):
    good = {"l2_norm_clip": 1, "noise_multiplier": 1, "expected_batch_size": 1}
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(bad))} must be"):
        jpd.dpsgd(0.1, **good | {"key": KEY} | bad)
