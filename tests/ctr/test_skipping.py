import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_pd as jpd
from tests.helpers import apply, assert_close, assert_identical, first_step, in_jit

IDS = np.random.default_rng(0).integers(0, 40, (4, 16, 3))


def loss(params, ids, scale):
    table = params["table"]
    vectors = (table.embedding[ids] + 1).prod(1) @ params["tower"]
    return scale * jnp.sin(table.weight[ids].sum(1) + vectors).sum()


def test_a_whole_chain_around_the_table_skips_a_batch_without_trace():
    ctr = jpd.ctr_optimizer(jax.random.key(0), threshold=1.0, initial_range=0.5)
    plain = optax.chain(
        jpd.freeze_rows({"table": np.arange(99) == 98}),
        jpd.sparse(optax.clip_by_global_norm(1.0)),
        jpd.partition({0: ctr, 1: optax.adam(0.1)}, {"table": 0, "tower": 1}),
        jpd.renorm_rows(0.6),
        jpd.average_weights(0.5),
    )

    def run(tx, batches):
        @jax.jit
        def step(params, state, ids, scale):
            grads, seen = jpd.grad(loss)(params, ids, scale), jnp.ones(len(ids))
            return apply(
                tx, grads, state, params, impressions=jpd.Impressions(ids, seen)
            )

        params = {"table": jpd.FeatureTable.zeros(99, 4), "tower": jnp.ones(4)}
        carry = params, tx.init(params)
        for i, scale in batches:
            carry = step(*carry, IDS[i], scale)
        return carry

    params, state = run(
        optax.apply_if_finite(plain, 2), [(0, 1.0), (1, np.nan), (2, 1.0)]
    )
    expected = run(plain, [(0, 1.0), (2, 1.0)])
    assert_close((params, state.inner_state), expected)
    assert_identical(jpd.feature_stats(state), jpd.feature_stats(expected[1]))
    assert state.total_notfinite == 1


def test_an_update_that_is_longer_than_its_gradient_cannot_be_skipped():
    tx = optax.apply_if_finite(jpd.ctr_optimizer(jax.random.key(0)), 1)
    table = jpd.FeatureTable.zeros(99, 4)
    grad = jpd.grad(lambda t: sum(x[IDS[0, 0]].sum() for x in t))
    step = lambda t: first_step(tx, grad(t), t, impressions=jpd.Impressions(IDS[0], 1))
    with pytest.raises(TypeError, match="cond branches"):
        jax.eval_shape(step, table)


def test_new_vectors_that_find_no_place_in_the_leaves_show_as_nan():
    tx = jpd.ctr_optimizer(jax.random.key(0), threshold=0.0)
    table = jpd.FeatureTable(jnp.zeros(9), jnp.zeros((9, 2)).at[0].set(1))

    def step(table):
        grads = jpd.grad(lambda t: sum(x[jnp.array([0])].sum() for x in t))(table)
        seen = jpd.Impressions([5], 1)
        updates, _ = tx.update(grads, tx.init(table), table, impressions=seen)
        return updates.embedding.values, optax.apply_updates(table, updates).embedding

    values, new = in_jit(step, table)
    assert np.isnan(values).all()
    assert_close(new[0], np.full(2, 0.95))
    assert 0 < abs(new[5]).min() < 1e-4
