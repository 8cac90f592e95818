import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_pd as jpd
from tests.helpers import apply, assert_close, assert_identical, draw_ids, jit_apply

KEY = jax.random.key(0)
PARAMS = {
    "table": jax.random.normal(KEY, (900, 32)),
    "small": jax.random.normal(KEY, (7,)),
    "bias": jnp.ones(()),
}


def loss(params, ids):
    x = jpd.lookup(params["table"], ids, combiner="sum").sum(1) + params["bias"]
    return jnp.sin(x + params["small"][ids[:, 0] % 3]).sum()


def run(tx, decay, params=PARAMS, grad=jpd.grad, steps=8):
    """Ours, and the average of every row after every step."""
    step = jax.jit(lambda p, s, ids: apply(tx, grad(loss)(p, ids), s, p))
    state, average = tx.init(params), optax.tree.cast(params, jnp.float32)
    for i in range(steps):
        params, state = step(params, state, draw_ids(i, 640, 900).reshape(64, 10))
        share = 1 - (decay(i) if callable(decay) else decay)
        new = optax.tree.cast(params, jnp.float32)
        average = optax.incremental_update(new, average, share)
    return jpd.averaged(params, state), average, params


def test_a_row_that_rests_is_still_averaged():
    tx, table = optax.chain(jpd.sparse_sgd(1.0), jpd.average_weights(0.9)), jnp.zeros(2)
    state = tx.init(table)
    for i in range(50):
        grads = jpd.SparseRows([1 if i else 0], [-1.0], 2)
        table, state = jit_apply(tx, grads, state, table)
    assert_close(jpd.averaged(table, state)[0], 1 - 0.9**50)


@pytest.mark.parametrize("decay", [0, 0.7, 1.0, lambda t: (1 + t) / (10 + t)])
def test_it_is_the_average_of_every_row(decay):
    tx = optax.chain(jpd.rowwise_adagrad(0.1), jpd.average_weights(decay))
    assert_close(*run(tx, decay)[:2])


@pytest.mark.parametrize("how", ["sets", "dense", "sparse", "bfloat16"])
def test_after_any_kind_of_update(how):
    rule, average = jpd.sparse_adam(0.3, bounds=(-1, 1)), jpd.average_weights(0.7)
    tx = optax.chain(rule, jpd.round_stochastically(KEY), average)
    params = optax.tree.cast(PARAMS, jnp.bfloat16 if how == "bfloat16" else None)
    grad = jax.grad if how == "dense" else jpd.grad
    ours, expected, _ = run(
        jpd.sparse(tx) if how == "sparse" else tx, 0.7, params, grad
    )
    assert ours["table"].dtype == params["table"].dtype
    assert_close(ours, expected, 2**-8 if how == "bfloat16" else 2e-5)


def test_groups_may_have_their_own_averages_or_none():
    groups = {
        d: optax.chain(jpd.sparse_sgd(), jpd.average_weights(d)) for d in (0.5, 0.9)
    }
    labels = {"table": 0.5, "small": 0.9, "bias": 0.0}
    tx = jpd.partition(groups | {0.0: optax.sgd(0.1)}, labels)
    for name, decay in labels.items():
        ours, expected, _ = run(tx, decay, steps=3)
        assert_close(ours[name], expected[name])


def test_new_and_evicted_vectors_of_a_show_click_table():
    ctr = jpd.ctr_optimizer(KEY, threshold=2.0, initial_range=1.0)
    tx, table = optax.chain(ctr, jpd.average_weights(0.5)), jpd.FeatureTable.zeros(9, 2)
    state, average = tx.init(table), table
    for ids in np.array([[1, 1, 2], [1, 2, 3], [2, 4, 4], [5, 5, 1]]):
        grads = jpd.grad(lambda t, i: t.weight[i].sum() + t.embedding[i].sum())
        seen = jpd.Impressions(ids, np.ones(3))
        table, state = jit_apply(tx, grads(table, ids), state, table, impressions=seen)
        average = optax.incremental_update(table, average, 0.5)
    assert_close(jpd.averaged(table, state), average)
    evicted = jpd.averaged(*jpd.shrink(tx, table, state, delete_threshold=2.5))
    assert_close(
        evicted.embedding, average.embedding * np.isin(range(9), [1, 2])[:, None]
    )
    with pytest.raises(ValueError, match="Chain it after ctr_optimizer"):
        jpd.ctr_optimizer(KEY, embedding=jpd.average_weights(0.5)).init(table)


def test_a_slow_decay_stays_exact_over_a_long_run():
    tx, start = jpd.average_weights(0.99999), jnp.zeros(2)

    def step(carry, i):
        updates = jpd.SparseRows(jnp.where(i == 10**6, 0, -1)[None], [1.0], 2)
        return apply(tx, updates, carry[1], carry[0]), None

    carry, _ = jax.lax.scan(step, (start, tx.init(start)), jnp.arange(10**6 + 10**5))
    assert_close(jpd.averaged(*carry)[0], 1 - 0.99999**10**5, 1e-6)


def test_updates_pass_as_they_are_and_bad_input_is_named():
    tx, table = jpd.average_weights(0.9), jnp.ones(3)
    updates, state = jpd.SparseRows([2, -1, 2], [1.0, 2.0, 3.0], 3), tx.init(table)
    passed, _ = tx.update(updates, state, table)
    assert_identical((passed.ids, passed.values), (updates.ids, updates.values))
    with pytest.raises(ValueError, match=r"decay must be .*<= 1, got 1\.5"):
        jpd.average_weights(1.5)
    with pytest.raises(ValueError, match="average_weights needs params"):
        tx.update(updates, state)
    with pytest.raises(ValueError, match="Put average_weights last"):
        jpd.averaged(table, jpd.sparse_sgd().init(table))
    for wrong in ((jnp.ones(4), state), (table, (state, state))):
        with pytest.raises(ValueError, match="one average for each leaf"):
            jpd.averaged(*wrong)
