"""Calls of a private optimizer keep its guarantee, or say that they do not."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import jaxopt_pd as jpd
from tests.helpers import apply, assert_close, assert_identical, without_warnings

pytestmark = without_warnings

KEY = jax.random.key(0)
W, X = {"w": jnp.zeros(3)}, np.float32([[3, 4, 0], [0, 0, 0.5], [3, 4, 0], [3, 4, 0]])
MASK, SUM = np.array([True, True, False, False]), np.array([0.6, 0.8, 0.5])


MESH = jax.sharding.Mesh(jax.devices("cpu"), ("d",))
REPLICATED = jax.NamedSharding(MESH, P())


def loss(params, x):
    return (params["w"] * x).sum()


def private(noise=0.0, **options):
    return jpd.privatize(1.0, noise, KEY, expected_batch_size=1, **options)


def once(tx, grads, params=W, **extra):
    return tx.update(grads, tx.init(params), params, **extra)[0]


def ours(mask=None):
    return jpd.per_example_grad(loss)(W, X, mask=mask)


def vmapped():
    return jax.vmap(jax.grad(loss), (None, 0))(W, X)


@pytest.mark.parametrize("grads", [ours, vmapped])
@pytest.mark.parametrize("factory", [jpd.dpsgd, jpd.lazy_dpsgd])
def test_update_honours_the_mask(factory, grads):
    tx = factory(1.0, 1.0, 0.0, KEY, expected_batch_size=1)
    assert_close(once(tx, grads(), mask=MASK), -SUM)
    with pytest.raises(ValueError, match="mask must be"):
        once(tx, grads(), mask=MASK[:3])


def test_pieces_are_masked_before_they_are_summed():
    clipped_sum = jpd.privacy.clipped_sum
    for total in (clipped_sum(vmapped(), 1.0, mask=MASK), clipped_sum(ours(MASK), 1.0)):
        assert_close(once(private(), total, mask=MASK), SUM)
        with pytest.raises(ValueError, match="mask came too late"):
            once(private(), total + clipped_sum(ours(), 1.0), mask=MASK)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    "before", [optax.clip_by_global_norm(100.0), optax.normalize_by_update_norm()]
)
def test_nothing_may_come_before_the_clip(before, wrap):
    tx = optax.chain(before, private())
    with pytest.raises(TypeError, match="before the clip"):
        wrap(lambda: once(tx, ours()))()
    with pytest.raises(TypeError, match="before the clip"):
        once(private(), wrap(lambda grads: once(before, grads))(ours()))


@pytest.mark.parametrize(
    "carry",
    [
        lambda f: once(optax.identity(), f()),
        lambda f: jax.jit(f)(),
        lambda f: jax.jit(lambda grads: grads)(f()),
        lambda f: eqx.filter_jit(f)(),
        lambda f: jax.block_until_ready(f()),
        lambda f: jax.device_get(f()),
        lambda f: jax.lax.optimization_barrier(f()),
        lambda f: jax.lax.cond(True, f, f),
    ],
)
def test_gradients_may_be_passed_around(carry):
    assert_close(once(private(), carry(lambda: ours(MASK))), SUM)


@pytest.mark.parametrize(
    "carry",
    [
        lambda f: jax.device_put(f(), jax.devices("cpu")[1]),
        lambda f: jax.jit(lambda: jax.lax.with_sharding_constraint(f(), REPLICATED))(),
        lambda f: jax.tree.map(lambda a, b: jnp.concatenate([a[:1], b[1:3]]), f(), f()),
    ],
)
def test_gradients_may_be_moved_and_joined(carry):
    update = jax.jit(lambda grads: once(private(), grads))
    assert_close(update(carry(lambda: ours(MASK))), SUM)


def test_a_dense_leaf_reads_as_an_array():
    leaf = ours()["w"]
    assert (leaf.shape, leaf.dtype, len(leaf)) == (X.shape, X.dtype, len(X))
    for read in (
        np.asarray,
        jnp.asarray,
        np.isfinite,
        jax.jit(jnp.tanh),
        lambda g: jnp.linalg.norm(g, axis=1),
        lambda g: (2 * g - g**2 + X)[1:].sum(0),
        lambda g: g.T @ g,
    ):
        assert_close(read(leaf), read(jnp.asarray(X)))


def test_apply_if_finite_is_refused_with_the_reason():
    tx = optax.chain(private(), optax.sgd(1.0))
    with pytest.raises(ValueError, match="depends on one example"):
        optax.apply_if_finite(tx, 3).init(W)
    state = optax.apply_if_finite(optax.identity(), 3).init(W)
    with pytest.raises(ValueError, match="depends on one example"):
        state = state._replace(inner_state=tx.init(W))
        optax.apply_if_finite(tx, 3).update(vmapped(), state, W)
    after = optax.chain(private(), optax.apply_if_finite(optax.identity(), 3))
    assert_close(once(after, ours(MASK)), SUM)


@pytest.mark.parametrize(
    ("later", "extra"),
    [
        (jpd.ctr_optimizer(KEY), {"impressions": jpd.Impressions([3] * 10, 1)}),
        (jpd.rowwise_adagrad(), {"grad_divisor": jnp.arange(1.0, 6.0)}),
        (optax.contrib.reduce_on_plateau(), {"value": jnp.ones(())}),
    ],
)
def test_data_around_the_noise_is_refused_unless_it_is_public(later, extra):
    table, (name,) = jpd.FeatureTable.zeros(5, 2), extra
    grad = jpd.per_example_grad(lambda t, i: t.weight[i] + t.embedding[i].sum())
    grads = jax.jit(grad)(table, np.full(10, 3), mask=None)
    with pytest.raises(ValueError, match=rf'public=\("{name}",\)'):
        once(optax.chain(private(), later), grads, table, **extra)
    declared = optax.chain(private(public=(name,)), later)

    @jax.jit
    def both(grads, table):
        expected = once(later, once(private(), grads, table), table, **extra)
        return once(declared, grads, table, **extra), expected

    assert_identical(*both(grads, table))


def test_extra_arguments_that_may_be_harmless_only_warn():
    assert_close(once(private(), ours(MASK), verbose=True, impressions=None), SUM)
    with pytest.warns(UserWarning, match="labels="):
        assert_close(once(private(), ours(MASK), labels=X), SUM)
    with pytest.warns(UserWarning, match="value="):
        tx = jpd.dpsgd(1.0, 1.0, 0.0, KEY, expected_batch_size=1)
        assert_close(once(tx, ours(MASK), value=jnp.ones(())), -SUM)
    with pytest.raises(TypeError, match="public must be"):
        private(public="value")


ROWS, IDS = 4000, np.array([[0, 1000, 2000, 3001], [5, 6, 7, 1000]])


START = [np.full((ROWS, 2), 0.01, np.float32), np.ones(2, np.float32)]


def train(factory, params, noise, first_row=0, join=jnp.asarray):
    tx = factory(1.0, 1.0, noise, KEY, expected_batch_size=1)

    def loss(params, ids):
        pooled = join(jpd.lookup(params[0], ids - first_row).sum(0))
        return jnp.sin(pooled @ params[1])

    def step(_, carry):
        grads = jpd.per_example_grad(loss)(carry[0], IDS, mask=None)
        return apply(tx, grads, carry[1], carry[0])

    params = jpd.privacy.defer(params, [factory is jpd.lazy_dpsgd, False], KEY)
    params, _ = jax.lax.fori_loop(0, 3, step, (params, tx.init(params)))
    return jpd.privacy.release(params)[0]


def split_by_hand(factory, **options):
    """Three steps on a table in four shards."""

    def on_device(params, noise):
        first_row = jax.lax.axis_index("d") * (ROWS // 4)
        return train(factory, params, noise, first_row, lambda x: jax.lax.psum(x, "d"))

    specs = [P("d"), P()]
    options |= {"in_specs": (specs, P()), "out_specs": specs}
    return jax.jit(jax.shard_map(on_device, mesh=MESH, **options))


@pytest.mark.parametrize("factory", [jpd.dpsgd, jpd.lazy_dpsgd])
def test_shards_split_by_hand_share_one_clip_and_no_noise(factory):
    split, whole = split_by_hand(factory), jax.jit(lambda w: train(factory, w, 0.0))
    assert_close(split(START, 0.0), whole(START))
    shards = np.asarray(split(START, 1.0)[0]).reshape(4, -1)
    assert_close(np.cov(shards) / 3, np.eye(4), 0, atol=0.1)


def test_shards_that_jax_does_not_track_warn():
    with pytest.warns(UserWarning, match="check_vma=True"):
        split_by_hand(jpd.dpsgd, check_vma=False).trace(START, 1.0)
    with pytest.warns(UserWarning, match="axis_name="):
        jax.eval_shape(jax.pmap(lambda x: once(private(), {"w": x}), "d"), X[:, None])


def test_an_axis_splits_the_batch_or_the_params():
    def run(specs, **options):
        def step(params, x):
            grad = jpd.per_example_grad(lambda p, x: p[0].sum() * p[1] * x.sum())
            return once(private(**options), grad(params, x, mask=None), params)[0]

        step = jax.shard_map(
            step, mesh=MESH, in_specs=(specs, P("d")), out_specs=P("d")
        )
        return jax.eval_shape(step, (jnp.ones(4), jnp.ones(())), X)

    with pytest.warns(UserWarning, match="give the private optimizer axis_name="):
        run(P())
    with pytest.raises(ValueError, match="along another mesh axis"):
        run((P("d"), P()), axis_name="d")


def test_a_leaf_that_was_replaced_warns():
    params = {"w": W["w"], "b": jnp.zeros(3)}
    grads = jpd.per_example_grad(loss)(params, X, mask=None)
    grads["w"] = grads["w"] - grads["w"].mean(0, keepdims=True)
    with pytest.warns(UserWarning, match="was replaced"):
        jax.eval_shape(lambda: once(private(), grads, params))


def test_sam_around_a_private_optimizer_is_refused():
    with pytest.raises(ValueError, match="have no noise"):
        optax.contrib.sam(private(), optax.sgd(1.0)).init(W)
