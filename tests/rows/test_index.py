"""Repeats are found once a step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax

import jaxopt_pd as jpd
from tests.helpers import (
    apply,
    assert_close,
    compile_as_on_accelerators,
    dense,
    first_step,
    in_jit,
    normal,
)

KEY = jax.random.key(0)
IDS = np.random.default_rng(0).integers(-3, 90, (50, 6), np.int32)
PARAMS = [normal(0, 5000, 8), normal(1, 5000)]
SGD = jpd.sparse_sgd(1.0)
CHAIN = optax.chain(
    jpd.sparse(optax.clip_by_global_norm(1.0)), jpd.sparse_adam(), jpd.renorm_rows(1.0)
)


def sorts(function, *arguments):
    """An accelerator sorts once for each search."""
    return compile_as_on_accelerators(function, *arguments).as_text().count(" sort(")


def step(tx, loss, params, ids):
    return first_step(tx, jpd.grad(loss)(params, ids), params)[0]


def assert_sgd_subtracts_the_gradient(loss, params):
    both = lambda *xs: (step(SGD, loss, *xs), jax.grad(loss)(*xs))
    ours, grads = in_jit(both, params, IDS)
    assert_close(ours, jax.tree.map(np.subtract, params, grads))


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
    assert sorts(lambda p, ids: step(CHAIN, loss, p, ids), PARAMS, IDS) == expected
    assert_sgd_subtracts_the_gradient(loss, PARAMS)


def test_tables_of_other_lengths_do_not_share_an_index():
    loss = lambda p, i: sum(jpd.lookup(t, 9 * i).sum() for t in p)
    assert_sgd_subtracts_the_gradient(loss, [normal(0, 400), normal(1, 900)])


def test_the_index_is_shared_after_pmean():
    def on_device(params, ids):
        grads = jpd.pmean(jpd.grad(LOSSES["own bags"][1])(params, ids), "d")
        return first_step(CHAIN, grads, params)[0]

    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("d",))
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=(P(), P("d")), out_specs=P())
    assert sorts(mapped, PARAMS, IDS[:48]) == 1


def test_many_tables_share_one_search():
    params = [np.ones((rows, 2), np.float32) for rows in (9, 40, 70, 500, 900, 5000)]
    loss = lambda p, ids: sum((t[ids[:, i]] ** 2).sum() for i, t in enumerate(p))
    run = lambda p, i: step(jpd.rowwise_adagrad(), loss, p, i)
    ours = jax.jit(run)(params, IDS)
    assert sorts(run, params, np.tile(IDS, (2, 1))) == 1
    theirs = lambda p, i: first_step(jpd.rowwise_adagrad(), jax.grad(loss)(p, i), p)[0]
    assert_close(ours, in_jit(theirs, params, IDS))


def test_an_index_found_in_a_branch_stays_there():
    @jax.jit
    def merged_twice(flag):
        rows = jpd.SparseRows(IDS, jnp.ones(IDS.shape), 5000)
        inside = lax.cond(flag, lambda: rows.merge().values.max(), lambda: 0.0)
        return inside, rows.merge().values.max()

    assert_close(merged_twice(True), [np.bincount(IDS[IDS >= 0]).max()] * 2)


@pytest.mark.parametrize(
    ("shown", "width"),
    [([IDS, IDS[::-1]], 64), ([IDS[:9]], 2)],
    ids=["as many", "fewer"],
)
def test_impressions_need_not_have_the_ids_of_the_gradient(shown, width):
    tx = jpd.ctr_optimizer(KEY, threshold=0.25, scale_by_show=True)
    table = jpd.FeatureTable.zeros(5000, width)

    @functools.partial(jax.jit, static_argnums=0)
    def step(form, table, state, ids, shown):
        grads = jpd.grad(lambda t: sum(jpd.lookup(x, ids).sum() for x in t))(table)
        seen = jpd.Impressions(shown, 0)
        return apply(tx, form(grads), state, table, impressions=seen)

    def twice(form, shown):
        return step(form, *step(form, table, tx.init(table), IDS, shown), IDS, shown)

    as_it_is = lambda grads: grads
    for ids in shown:
        ours = twice(as_it_is, ids)
        assert_close(ours, twice(dense, ids), atol=1e-7)
        counts = np.bincount(ids[ids >= 0], minlength=5000)
        assert_close(jpd.feature_stats(ours[1]).show, 2 * counts)
