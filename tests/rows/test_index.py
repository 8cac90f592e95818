"""Repeats are found once a step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax

import jaxopt_pd as jpd
from tests.helpers import apply, assert_close, compile_as_on_accelerators, dense

KEY = jax.random.key(0)
IDS = np.random.default_rng(0).integers(-3, 90, (50, 6), np.int32)
PARAMS = [jnp.ones((5000, 8)), jnp.ones(5000)]
CHAIN = optax.chain(
    jpd.sparse(optax.clip_by_global_norm(1.0)), jpd.sparse_adam(), jpd.renorm_rows(1.0)
)


def sorts(function, *arguments):
    """An accelerator sorts once for each search."""
    return compile_as_on_accelerators(function, *arguments).as_text().count(" sort(")


def step(tx, loss, params, ids=IDS):
    return apply(tx, jpd.grad(loss)(params, ids), tx.init(params), params)[0]


LOSSES = {
    "index": (1, lambda p, i: p[0][i].std() + p[1][i].std()),
    "a column": (1, lambda p, i: p[0][i[:, 1:]].std() + p[1][i[:, 1:]].std()),
    "bags": (1, lambda p, i: sum(jpd.lookup(t, i, combiner="sum").std() for t in p)),
    "own bags": (1, lambda p, i: p[0][i].sum(1).std() + p[1][i].sum(1).std()),
    "other ids": (2, lambda p, i: p[0][i].std() + p[1][i + 1].std()),
    "other order": (2, lambda p, i: p[0][i].std() + p[1][i.T].std()),
    "other padding": (2, lambda p, i: p[0][i].std() + jpd.lookup(p[1], i).std()),
    "other branches": (
        2,
        lambda p, i: lax.cond(
            i[0, 0] > 0, *(lambda t=t: t[jnp.arange(99)].sum() for t in p)
        ),
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_chain_searches_each_list_of_ids_once(name):
    expected, loss = LOSSES[name]
    params = [jax.random.normal(KEY, x.shape) for x in PARAMS]
    assert sorts(lambda p, ids: step(CHAIN, loss, p, ids), params, IDS) == expected
    ours = jax.jit(lambda ids: step(jpd.sparse_sgd(1.0), loss, params, ids))(IDS)
    assert_close(ours, jax.tree.map(jnp.subtract, params, jax.grad(loss)(params, IDS)))


def test_tables_of_other_lengths_do_not_share_an_index():
    params, loss = (
        [jnp.ones(400), jnp.ones(900)],
        lambda p, i: sum(jpd.lookup(t, 9 * i).sum() for t in p),
    )
    expected = jax.tree.map(jnp.subtract, params, jax.grad(loss)(params, IDS))
    assert_close(step(jpd.sparse_sgd(1.0), loss, params), expected)


def test_the_index_is_shared_after_pmean():
    def on_device(ids):
        grads = jpd.pmean(jpd.grad(LOSSES["own bags"][1])(PARAMS, ids), "d")
        return apply(CHAIN, grads, CHAIN.init(PARAMS), PARAMS)[0]

    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("d",))
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=P("d"), out_specs=P())
    assert sorts(mapped, IDS[:48]) == 1


def test_many_tables_share_one_search():
    params = [jnp.ones((rows, 2)) for rows in (9, 40, 70, 500, 900, 5000)]
    loss = lambda p, ids: sum((t[ids[:, i]] ** 2).sum() for i, t in enumerate(p))
    run = lambda p, i: step(jpd.rowwise_adagrad(), loss, p, i)
    ours = jax.jit(run)(params, IDS)
    assert sorts(run, params, np.tile(IDS, (2, 1))) == 1
    tx = jpd.rowwise_adagrad()
    assert_close(
        ours, apply(tx, jax.grad(loss)(params, IDS), tx.init(params), params)[0]
    )


def test_an_index_found_in_a_branch_stays_there():
    @jax.jit
    def merged_twice(flag):
        rows = jpd.SparseRows(IDS, jnp.ones(IDS.shape), 5000)
        inside = lax.cond(flag, lambda: rows.merge().values.max(), lambda: 0.0)
        return inside, rows.merge().values.max()

    assert_close(merged_twice(True), [np.bincount(IDS[IDS >= 0]).max()] * 2)


@pytest.mark.parametrize(
    "shown", [IDS, IDS[::-1], IDS[:9]], ids=["same", "other", "fewer"]
)
@pytest.mark.parametrize("width", [2, 64])
def test_impressions_need_not_have_the_ids_of_the_gradient(shown, width):
    tx = jpd.ctr_optimizer(KEY, threshold=0.25, scale_by_show=True)
    table = jpd.FeatureTable.zeros(5000, width)

    def twice(form):
        @jax.jit
        def step(table, state, ids, shown):
            grads = jpd.grad(lambda t: sum(jpd.lookup(x, ids).sum() for x in t))(table)
            return apply(
                tx, form(grads), state, table, impressions=jpd.Impressions(shown, 0)
            )

        return step(*step(table, tx.init(table), IDS, shown), IDS, shown)

    ours = twice(lambda grads: grads)
    assert_close(ours, twice(dense), atol=1e-7)
    counts = np.bincount(shown[shown >= 0], minlength=5000)
    assert_close(jpd.feature_stats(ours[1]).show, 2 * counts)
