import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_pd as jpd
from tests.helpers import (
    apply,
    assert_close,
    assert_identical,
    draw_ids,
    jit_apply,
    normal,
)

KEY, SGD = jax.random.key(0), jpd.sparse_sgd(0.1)
PARAMS = {
    "table": normal(0, 900, 32),
    "small": normal(1, 7),
    "bias": np.ones((), np.float32),
}


def loss(params, ids):
    x = jpd.lookup(params["table"], ids, combiner="sum").sum(1) + params["bias"]
    return jnp.sin(x + params["small"][ids[:, 0] % 3]).sum()


def run(tx, params=PARAMS, grad=jpd.grad, steps=8):
    """Our average, and the params at the start and after every step."""
    step = jax.jit(lambda p, s, ids: apply(tx, grad(loss)(p, ids), s, p))
    state, history = jax.jit(tx.init)(params), [params]
    for i in range(steps):
        params, state = step(params, state, draw_ids(i, 640, 900).reshape(64, 10))
        history.append(params)
    return jpd.averaged(params, state), history


def average_of(history, decay):
    def of_a_leaf(first, *later):
        average = np.asarray(first, np.float64)
        for i, new in enumerate(later):
            kept = decay(i) if callable(decay) else decay
            average = kept * average + (1 - kept) * np.asarray(new, np.float64)
        return average

    return jax.tree.map(of_a_leaf, *history)


def test_a_row_that_rests_is_still_averaged():
    tx, table = optax.chain(jpd.sparse_sgd(1.0), jpd.average_weights(0.9)), jnp.zeros(2)
    state = tx.init(table)
    for i in range(50):
        grads = jpd.SparseRows([1 if i else 0], [-1.0], 2)
        table, state = jit_apply(tx, grads, state, table)
    assert_close(jpd.averaged(table, state)[0], 1 - 0.9**50)


@pytest.mark.parametrize("decay", [0, 1.0, lambda t: (1 + t) / (10 + t)])
def test_it_is_the_average_of_every_row(decay):
    ours, history = run(optax.chain(SGD, jpd.average_weights(decay)))
    assert_close(ours, average_of(history, decay))


@pytest.mark.parametrize("how", ["sets", "dense", "sparse", "bfloat16"])
def test_after_any_kind_of_update(how):
    rule, average = jpd.sparse_adam(0.3, bounds=(-1, 1)), jpd.average_weights(0.7)
    tx = optax.chain(rule, jpd.round_stochastically(KEY), average)
    dtype = jnp.bfloat16 if how == "bfloat16" else np.float32
    params = {name: x.astype(dtype) for name, x in PARAMS.items()}
    grad = jax.grad if how == "dense" else jpd.grad
    ours, history = run(jpd.sparse(tx) if how == "sparse" else tx, params, grad)
    assert ours["table"].dtype == params["table"].dtype
    assert_close(ours, average_of(history, 0.7), 2**-8 if how == "bfloat16" else 2e-5)


def test_groups_may_have_their_own_averages_or_none():
    groups = {d: optax.chain(SGD, jpd.average_weights(d)) for d in (0.5, 0.9)}
    labels = {"table": 0.5, "small": 0.9, "bias": 0.0}
    tx = jpd.partition(groups | {0.0: optax.sgd(0.1)}, labels)
    ours, history = run(tx, steps=3)
    for name, decay in labels.items():
        assert_close(ours[name], average_of(history, decay)[name])


def test_new_and_evicted_vectors_of_a_show_click_table():
    ctr = jpd.ctr_optimizer(KEY, threshold=2.0, initial_range=1.0)
    tx, table = optax.chain(ctr, jpd.average_weights(0.5)), jpd.FeatureTable.zeros(9, 2)
    state, history = jax.jit(tx.init)(table), [table]

    @jax.jit
    def step(table, state, ids):
        grads = jpd.grad(lambda t: t.weight[ids].sum() + t.embedding[ids].sum())(table)
        seen = jpd.Impressions(ids, np.ones(3))
        return apply(tx, grads, state, table, impressions=seen)

    for ids in np.array([[1, 1, 2], [1, 2, 3], [2, 4, 4], [5, 5, 1]]):
        table, state = step(table, state, ids)
        history.append(table)
    average = average_of(history, 0.5)
    assert_close(jpd.averaged(table, state), average)
    evicted = jpd.averaged(*jpd.shrink(tx, table, state, delete_threshold=2.5))
    assert_close(
        evicted.embedding, average.embedding * np.isin(range(9), [1, 2])[:, None]
    )
    with pytest.raises(ValueError, match="Chain it after ctr_optimizer"):
        jpd.ctr_optimizer(KEY, embedding=jpd.average_weights(0.5)).init(table)


@pytest.mark.optimized
def test_a_slow_decay_stays_exact_over_a_long_run():
    tx, start = jpd.average_weights(0.99999), jnp.zeros(2)

    def step(carry, i):
        updates = jpd.SparseRows(jnp.where(i == 10**6, 0, -1)[None], [1.0], 2)
        return apply(tx, updates, carry[1], carry[0]), None

    carry, _ = jax.lax.scan(step, (start, tx.init(start)), jnp.arange(10**6 + 10**5))
    assert_close(jpd.averaged(*carry)[0], 1 - 0.99999**10**5, 1e-6)


@pytest.mark.optimized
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
