"""A bag's gradient is one row, and still gives the numbers of a row for each id."""

import functools
import re

import equinox as eqx
import flax.linen as nn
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
    assert_identical,
    dense,
    in_jit,
    jit_first_step,
    temp_bytes,
)

KEY = jax.random.key(0)
ROWS, WIDTH, BAGS, LENGTH = 3000, 32, 40, 15
RNG = np.random.default_rng(0)
TABLE = jnp.asarray(np.float32(RNG.normal(size=(ROWS, WIDTH))) / 4)
IDS = np.int32(RNG.zipf(1.3, (BAGS, LENGTH)) * 7 % (ROWS + 200) - 20)
WEIGHTS = np.float32(RNG.normal(size=IDS.shape))


def embed(table, ids):
    return nn.Embed(*table.shape).apply({"params": {"embedding": table}}, ids % ROWS)


def in_equinox(table, ids):
    return jax.vmap(jax.vmap(eqx.nn.Embedding(weight=table)))(ids)


def in_a_scan(pool):
    return lambda t, i: lax.map(lambda i: pool(t, i), i.reshape(2, -1, i.shape[1]))


def weighted(table, ids, combiner="sum"):
    weights = abs(jnp.cos(ids))
    return jpd.lookup(table, ids, combiner=combiner, weights=weights)


# Each reads bags, and beside it is the same read of one row for each id.
ROWS_OF = lambda t, i: jpd.lookup(t, i)
POOLS = {
    "lookup": (
        functools.partial(jpd.lookup, combiner="sum"),
        ROWS_OF,
        lambda x, i: x.sum(1),
    ),
    "weights": (
        weighted,
        ROWS_OF,
        lambda x, i: (x * abs(jnp.cos(i))[..., None]).sum(1),
    ),
    "vmap": (
        jax.vmap(functools.partial(jpd.lookup, combiner="sum"), (None, 0)),
        ROWS_OF,
        lambda x, i: x.sum(1),
    ),
}


def by_offsets(table, ids, **options):
    offsets = np.arange(0, ids.size, ids.shape[1])
    return jpd.lookup(table, ids.ravel(), combiner="sum", offsets=offsets, **options)


POOLS["offsets"] = by_offsets, ROWS_OF, lambda x, i: x.sum(1)
OWN = {
    "sum": (lambda t, i: t[i], lambda x, i: x.sum(1)),
    "mean": (lambda t, i: t[i], lambda x, i: x.mean(-2)),
    "first axis": (lambda t, i: t[i.T], lambda x, i: x.sum(0)),
    "two axes": (lambda t, i: t[i.reshape(-1, 5, 3)], lambda x, i: x.sum((1, 2))),
    "masked": (lambda t, i: t[i], lambda x, i: (2 * x * (i > 0)[..., None]).sum(1)),
    "cast": (lambda t, i: t.astype("bfloat16")[i], lambda x, i: x.sum(1, dtype="f4")),
    "fill": (lambda t, i: jnp.take(t, i, 0, fill_value=0.5), lambda x, i: x.sum(1)),
    "flax": (embed, lambda x, i: x.mean(1)),
    "equinox": (in_equinox, lambda x, i: x.sum(1)),
}
POOLS |= {
    name: (lambda t, i, read=read, pool=pool: pool(read(t, i), i), read, pool)
    for name, (read, pool) in OWN.items()
}


def loss_of(pool):
    return lambda table, ids: jnp.sin(pool(table, ids)).sum()


@pytest.mark.parametrize("name", POOLS)
def test_ids_and_values_are_those_of_a_row_for_each_id(name):
    pool, read, then = POOLS[name]
    apart = lambda t, i: then(lax.optimization_barrier(read(t, i)), i)
    ours, theirs = (
        jax.jit(jpd.value_and_grad(loss_of(f)))(TABLE, IDS) for f in (pool, apart)
    )
    assert_identical(ours[1].ids, theirs[1].ids)
    tol = 3e-2 if name == "cast" else 1e-4  # XLA may skip a rounding to bfloat16.
    assert_close((ours[0], ours[1].values), (theirs[0], theirs[1].values), tol)
    if name != "cast":
        assert_close(ours[1].merge().values, theirs[1].merge().values, tol)
        assert_close(
            ours[1].to_dense(), jax.jit(jax.grad(loss_of(apart)))(TABLE, IDS), tol
        )


SUM = POOLS["lookup"][0]
NESTED = {
    "scan": in_a_scan(POOLS["sum"][0]),
    "offsets in a scan": in_a_scan(by_offsets),
    "offsets in a cond": lambda t, i: lax.cond(i[0, 0] > 0, by_offsets, SUM, t, i),
    "remat": jax.checkpoint(weighted),
    "cond": lambda t, i: lax.cond(i[0, 0] > 0, SUM, POOLS["mean"][0], t, i),
    "beside single ids": lambda t, i: SUM(t, i) * t[i[:, 0]] + t[i[:, :9]].sum(1),
    "rows used twice": lambda t, i: (lambda x: x.sum(1) * x[:, 0])(t[i]),
    "sum over columns": lambda t, i: t[i].sum((1, 2)),
    "scaled by column": lambda t, i: (t[i] * TABLE[0][None, None]).sum(1),
}


@pytest.mark.parametrize("name", NESTED)
def test_bags_among_other_reads(name):
    loss = loss_of(NESTED[name])
    both = lambda t, ids: [t + grad(loss)(t, ids) for grad in (jpd.grad, jax.grad)]
    assert_close(*in_jit(both, TABLE, IDS), 2e-4)


LEARNED = [
    lambda t, w: jpd.lookup(t, IDS, combiner="sum", weights=w),
    lambda t, w: by_offsets(t, IDS, weights=w.ravel()),
]


@pytest.mark.parametrize("ours", LEARNED)
def test_learned_weights_see_the_rows_from_before_the_update(ours):
    def step(params, grad=jpd.grad):
        tx, grads = jpd.sparse_sgd(0.5), grad(lambda p: jnp.sin(ours(*p)).sum())(params)
        return apply(tx, grads, tx.init(params), params)[0]

    params = jnp.copy(TABLE), jnp.array(WEIGHTS)
    expected = in_jit(lambda params: step(params, jax.grad), params)
    assert_close(jax.jit(step, donate_argnums=0)(params), expected, 1e-4)
    assert temp_bytes(step, (LARGE, WEIGHTS), donate=0) < 3 * 10**6


@pytest.mark.parametrize("pool", LEARNED)
def test_weights_may_be_learned(pool):
    by_hand = lambda t, w: jnp.einsum("bld,bl->bd", jpd.lookup(t, IDS), w)

    def gradients(params):
        ways = (jpd.grad, pool), (jax.grad, pool), (jax.grad, by_hand)
        loss = lambda params, pool: jnp.sin(pool(*params)).sum()
        return [dense(grad(loss)(params, pool)) for grad, pool in ways]

    *ours, expected = in_jit(gradients, (TABLE, WEIGHTS))
    assert_close(ours, [expected] * 2, 1e-4)


def test_a_stack_of_tables():
    stack, is_row = (
        np.stack([TABLE, np.flip(np.asarray(TABLE))]),
        (IDS >= 0) & (IDS < ROWS),
    )
    expected = (stack[:, IDS % ROWS] * is_row[..., None]).sum(2)
    assert_close(in_jit(jax.vmap(SUM, (0, None)), stack, IDS), expected)


RULES = {
    "sgd": jpd.sparse_sgd(),
    "rowwise": jpd.rowwise_adagrad(),
    "elementwise": jpd.elementwise_adagrad(),
    "bounded": jpd.rowwise_adagrad_v2(bounds=(-0.3, 0.3)),
    "adam": jpd.sparse_adam(0.1, eps=1e-2),
    "ftrl": jpd.ftrl(0.1, l1=0.1, beta=1.0),
    "chain": optax.chain(
        jpd.sparse(optax.clip_by_global_norm(9.0)),
        jpd.sparse_sgd(1.0),
        jpd.renorm_rows(1.0),
    ),
    "scaled, then limited": optax.chain(jpd.sparse_sgd(), jpd.renorm_rows(1.0)),
    "if finite": optax.apply_if_finite(jpd.rowwise_adagrad(bounds=(-0.3, 0.3)), 1),
}


@functools.partial(jax.jit, static_argnums=(0, 1))
def step_on_bags(tx, grad, table, state, ids, **extra):
    return apply(tx, grad(loss_of(weighted))(table, ids), state, table, **extra)


def train(tx, grad, table, ids=IDS, **extra):
    step = functools.partial(step_on_bags, tx, grad, **extra)
    return step(*step(table, tx.init(table), ids), ids[::-1] + 1)


@pytest.mark.parametrize("name", RULES)
def test_a_step_on_bags_equals_that_on_the_dense_gradient(name):
    tx, divisor = RULES[name], jpd.SparseRows(IDS, jnp.ones(IDS.shape), ROWS)
    ours, theirs = (
        train(tx, g, TABLE, grad_divisor=divisor) for g in (jpd.grad, jax.grad)
    )
    assert_close(ours, theirs, 2e-4)


@pytest.mark.parametrize(
    "ids",
    [np.arange(600), np.arange(600) // 2, np.zeros(600), np.full(600, -9)],
    ids=["distinct", "pairs", "equal", "padding"],
)
@pytest.mark.parametrize("rows", [100, ROWS])
def test_any_number_of_repeats(ids, rows):
    ids, tx = np.int32(ids).reshape(IDS.shape), RULES["rowwise"]
    assert_close(*(train(tx, g, TABLE[:rows], ids) for g in (jpd.grad, jax.grad)), 2e-4)


def test_steps_that_round_away_alone_are_summed_first():
    tx, table = jpd.sparse_sgd(1e-8), jnp.full((ROWS, WIDTH), 1.5)
    grads = lambda: jpd.grad(lambda t: SUM(t, np.zeros_like(IDS)).sum())(table)
    moved = jax.jit(lambda: apply(tx, grads(), tx.init(table), table)[0])()
    assert_close(1.5 - moved[0], np.full(WIDTH, IDS.size * 1e-8), 0, atol=1e-7)


def test_a_step_can_be_differentiated_and_mapped():
    def after_a_step(rate, grad):
        tx = jpd.rowwise_adagrad(rate)
        grads = grad(loss_of(SUM))(TABLE, IDS)
        return (apply(tx, grads, tx.init(TABLE), TABLE)[0] ** 2).sum()

    slopes = jax.jit(jax.vmap(jax.grad(after_a_step), (0, None)), static_argnums=1)
    rates = jnp.array([0.1, 0.2])
    assert_close(slopes(rates, jpd.grad), slopes(rates, jax.grad), 1e-4)


def test_gradients_and_updates_pass_through_jit_and_cond():
    tx = RULES["bounded"]
    grads = jax.jit(jpd.grad(loss_of(SUM)))(TABLE, IDS)
    expected = jit_first_step(tx, grads.to_dense(), TABLE)[0]
    updates = jax.jit(tx.update)(grads, tx.init(TABLE), TABLE)[0]
    assert updates.values.shape == grads.values.shape == (IDS.size, WIDTH)
    assert_close(TABLE + updates, expected, 1e-4)
    either = lambda flag: lax.cond(
        flag, lambda: updates, lambda: optax.tree.zeros_like(grads)
    )
    assert_close([TABLE + either(True), TABLE + either(False)], [expected, TABLE], 1e-4)
    shapes = jax.eval_shape(jpd.grad(loss_of(SUM)), TABLE, IDS)
    assert shapes.values.shape == grads.values.shape


MESH = jax.sharding.Mesh(jax.devices("cpu"), ("d",))


@pytest.mark.parametrize("pool", [weighted, by_offsets, NESTED["beside single ids"]])
def test_devices_exchange_bags(pool):
    grad, tx = jpd.grad(loss_of(pool)), RULES["rowwise"]

    def step(table, ids):
        grads = jpd.pmean(grad(table, ids), "d")
        return apply(tx, grads * 4, tx.init(table), table)[0], grads.ids

    step = jax.shard_map(step, mesh=MESH, in_specs=(P(), P("d")), out_specs=P())
    table, ids = jax.jit(step)(TABLE, IDS)
    whole = in_jit(jax.grad(loss_of(pool)), TABLE, IDS)
    assert_close(table, jit_first_step(tx, whole, TABLE)[0], 2e-4)
    listed = jax.jit(lambda table, ids: grad(table, ids).ids)
    assert_identical(ids, np.concatenate([listed(TABLE, i) for i in np.split(IDS, 4)]))


def test_bags_may_be_joined_leaf_by_leaf():
    grad = jpd.grad(loss_of(weighted))
    halves = [jax.jit(grad)(TABLE, ids) for ids in np.split(IDS, 2)]
    (first, tree), second = jax.tree.flatten(halves[0]), jax.tree.leaves(halves[1])
    joined = tree.unflatten(map(jnp.append, first, second, [0] * len(first)))
    assert_close(
        joined.to_dense(), in_jit(jax.grad(loss_of(weighted)), TABLE, IDS), 1e-4
    )


@pytest.mark.parametrize(
    ("name", "axis_type"), [("rowwise", "Auto"), ("ftrl", "Explicit")]
)
def test_a_table_split_by_rows(name, axis_type):
    expected = train(RULES[name], jax.grad, TABLE)
    types = (jax.sharding.AxisType[axis_type],)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), types, devices=jax.devices("cpu"))):
        table, ids = jax.device_put((TABLE, IDS), P("d"))
        tx = RULES[name]
        step = jax.jit(
            lambda t, s, i: apply(tx, jpd.grad(loss_of(weighted))(t, i), s, t)
        )
        later = jax.device_put(IDS[::-1] + 1, P("d"))
        ours = step(*step(table, tx.init(table), ids), later)
    assert ours[0].sharding.shard_shape(TABLE.shape) == (ROWS // 4, WIDTH)
    assert_close(ours, expected, 2e-4)


def private_step(factory, pool, noise=0.0):
    tx = factory(0.5, 1.0, noise, KEY, expected_batch_size=4)

    def step(table, state, ids):
        grads = jpd.per_example_grad(loss_of(pool))(table, ids, mask=None)
        return apply(tx, grads, state, table)

    return tx, step


def prepared(factory, table):
    return jpd.privacy.defer(table, factory is jpd.lazy_dpsgd, KEY)


@pytest.mark.parametrize(
    ("factory", "bags", "pool"),
    [
        (jpd.dpsgd, 1, weighted),
        (jpd.lazy_dpsgd, 4, NESTED["beside single ids"]),
        (jpd.lazy_dpsgd, 4, by_offsets),
    ],
)
def test_examples_are_clipped_as_bags(factory, bags, pool):
    ids = IDS.reshape(-1, bags, LENGTH)
    each = np.float64(in_jit(jax.vmap(jax.grad(loss_of(pool)), (None, 0)), TABLE, ids))
    norms = np.linalg.norm(each.reshape(len(ids), -1), axis=1)
    expected = TABLE - np.tensordot(1 / np.maximum(norms, 1), each, 1) / 8
    (tx, step), table = private_step(factory, pool), prepared(factory, TABLE)
    table = jax.jit(step)(table, tx.init(table), ids)[0]
    assert_close(jpd.privacy.release(table)[0], expected, 1e-4)


def test_a_deferred_bag_is_stored_as_it_was_read():
    pool = lambda table, ids: 0 * SUM(table, ids)
    (tx, step), table = (
        private_step(jpd.lazy_dpsgd, pool, 8.0),
        prepared(jpd.lazy_dpsgd, TABLE),
    )
    table, state = jax.jit(step)(table, tx.init(table), IDS)
    read = jpd.per_example_grad(lambda t, i: (0.0, SUM(t, i)), has_aux=True)
    seen = jax.jit(read)(table, IDS, mask=None)[1]
    stored = jax.jit(step)(table, state, IDS)[0].unpaid
    assert_close(seen, SUM(stored, IDS))
    assert (
        0.9 < np.std((stored - TABLE)[np.unique(IDS[(IDS >= 0) & (IDS < ROWS)])]) < 1.1
    )


@pytest.mark.optimized
def test_bags_that_cancel_stay_within_the_clip():
    tx, ids = jpd.privatize(1.0, 0.0, KEY, expected_batch_size=1), np.full((1, 16), 5)

    @jax.jit
    def clipped(table, rest):
        def loss(table, ids):
            weights = 1e6 * jnp.tile(jnp.array([1, -rest]), 8)
            first, second = (
                jpd.lookup(table, ids, combiner="sum", weights=w)
                for w in (weights, abs(weights))
            )
            return (first + second - rest * SUM(table, ids) * 1e6).sum()

        grads = jpd.per_example_grad(loss)(table, ids, mask=None)
        return tx.update(grads, tx.init(table), table)[0]

    for gap in (0.0, 1e-7, 1e-5, 1e-3):
        assert np.linalg.norm(clipped(TABLE, 1 - gap)) <= 1 + 1e-4


LARGE, MANY = (
    jax.ShapeDtypeStruct((10**6, 128), jnp.float32),
    np.zeros((2048, 40), np.int32),
)
EVERY_ROW = MANY.size * 128 * 4


FUSED = {
    "adam": jpd.sparse_adam(weight_decay=0.1, bounds=(-1.0, 1.0)),
    "ftrl": jpd.ftrl(0.1),
    "row_rule": jpd.row_rule(0.1, lambda g, w, lr, mu: (mu - lr * g, mu + g), jnp.sin),
}
FORMED = [(x, "adam") for x in ("lookup", "offsets", "masked")]


@pytest.mark.optimized
@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(
    ("pool", "rule"), [*FORMED, ("weights", "ftrl"), ("mean", "row_rule")]
)
def test_a_row_for_each_id_is_never_formed(pool, rule, kernels, monkeypatch):
    monkeypatch.setenv("JAXOPT_PD_KERNELS", str(int(kernels)))
    tx, loss = FUSED[rule], loss_of(POOLS[pool][0])
    step = lambda t, s, i: apply(tx, jpd.grad(loss)(t, i), s, t)
    needed = temp_bytes(step, LARGE, jax.eval_shape(tx.init, LARGE), MANY)
    assert needed < EVERY_ROW / (8 if kernels else 4)


def test_nor_by_the_show_click_table():
    tx = jpd.ctr_optimizer(KEY, scale_by_show=True)
    table = jax.eval_shape(lambda: jpd.FeatureTable.zeros(*LARGE.shape))

    def step(table, state, ids):
        grads = jpd.grad(lambda t: sum(loss_of(SUM)(x, ids) for x in t))(table)
        return apply(tx, grads, state, table, impressions=jpd.Impressions(ids, 0))

    assert temp_bytes(step, table, jax.eval_shape(tx.init, table), MANY) < EVERY_ROW / 2


@pytest.mark.optimized
@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_table_is_not_copied_in_a_while_loop(is_frozen):
    tx = optax.chain(
        RULES["adam"], optax.set_to_zero() if is_frozen else optax.identity()
    )

    def turn(carry):
        return apply(tx, jpd.grad(loss_of(SUM))(carry[0], IDS), carry[1], carry[0])

    run = lambda *carry: lax.while_loop(lambda x: x[1][0].count < 9, turn, carry)
    assert temp_bytes(run, LARGE, jax.eval_shape(tx.init, LARGE)) < 3 * 10**6


def test_nor_by_a_lookup_alone_by_pmean_or_by_the_clip():
    def averaged(table, ids):
        return table + jpd.pmean(jpd.grad(loss_of(SUM))(table, ids), "d")

    averaged = jax.shard_map(averaged, mesh=MESH, in_specs=(P(), P("d")), out_specs=P())

    def clipped(table, ids):
        grads = jpd.per_example_grad(loss_of(SUM))(table, ids, mask=None)
        return jpd.global_norm(jpd.privacy.clipped_sum(grads, 1.0).sums)

    deferred = jax.eval_shape(functools.partial(prepared, jpd.lazy_dpsgd), LARGE)
    assert temp_bytes(averaged, LARGE, MANY, donate=0) < 0.8 * EVERY_ROW
    assert temp_bytes(SUM, LARGE, MANY, donate=()) < EVERY_ROW / 2
    for table in (LARGE, deferred):
        assert temp_bytes(clipped, table, MANY, donate=()) < 0.8 * EVERY_ROW


@pytest.mark.parametrize("name", POOLS)
def test_the_gradient_of_a_bag_is_one_row(name):
    loss = loss_of(POOLS[name][0])
    step = lambda table, ids: table + jpd.grad(loss)(table, ids)
    ids = np.tile(IDS, (40, 1))
    assert temp_bytes(step, TABLE, ids, donate=0) < ids.size * WIDTH * 4 / 2


@pytest.mark.optimized
@pytest.mark.parametrize("name", [*RULES, "lazy"])
def test_the_table_is_not_copied(name):
    tx, table = RULES.get(name), LARGE
    step = lambda t, s, i: apply(tx, jpd.grad(loss_of(SUM))(t, i), s, t)
    if name == "lazy":
        tx, step = private_step(jpd.lazy_dpsgd, SUM, 1.0)
        table = jax.eval_shape(functools.partial(prepared, jpd.lazy_dpsgd), LARGE)
    assert temp_bytes(step, table, jax.eval_shape(tx.init, table), IDS) < 3 * 10**6


def test_accelerators_get_no_loop():
    tx = RULES["adam"]
    step = jax.jit(lambda t, s: apply(tx, jpd.grad(loss_of(SUM))(t, IDS), s, t)[0])
    text = (
        step.trace(TABLE, tx.init(TABLE)).lower(lowering_platforms=("tpu",)).as_text()
    )
    assert len(re.findall("stablehlo.sort", text)) == 1
    assert "stablehlo.while" not in text


def test_nothing_flows_back_through_an_empty_bag():
    def loss(table, ids):
        count = (ids >= 0).sum(-1, keepdims=True)
        return jnp.where(count > 0, SUM(table, ids) / count, 0).sum()

    ids = np.where(np.arange(BAGS)[:, None] % 2, -1, IDS % ROWS)
    tx = jpd.privatize(1e3, 0.0, KEY, expected_batch_size=1)

    def gradients(table, ids):
        grads = jpd.grad(loss)(table, ids)
        leaves = grads.values, *filter(eqx.is_inexact_array, jax.tree.leaves(grads))
        each = jpd.per_example_grad(loss)(table, ids.reshape(-1, 2, LENGTH), mask=None)
        total = tx.update(each, tx.init(table), table)[0]
        return leaves, total, jax.grad(loss)(table, ids)

    leaves, total, expected = in_jit(gradients, TABLE, ids)
    assert all(np.isfinite(x).all() for x in leaves)
    assert_close(total, expected)


def test_a_map_over_floats_sees_a_row_for_each_id():
    clip, tx = lambda x: jnp.clip(-x, -0.01, 0.01), RULES["ftrl"]
    on_floats = lambda x: clip(x) if eqx.is_inexact_array(x) else x

    def both_ways(table, ids):
        grads = jpd.grad(loss_of(weighted))(table, ids)
        forms = grads, tx.update(grads, tx.init(table), table)[0]
        mapped = [jax.tree.map(on_floats, rows).values for rows in forms]
        return mapped, [clip(rows.values) for rows in forms]

    assert_close(*in_jit(both_ways, TABLE, IDS))


def test_one_carry_holds_every_form():
    tx, blank = (
        RULES["ftrl"],
        jpd.SparseRows(0 * IDS - 1, jnp.zeros((*IDS.shape, WIDTH)), ROWS),
    )
    grad = lambda: jpd.grad(loss_of(SUM))(TABLE, IDS)
    for make in (grad, lambda: tx.update(grad(), tx.init(TABLE), TABLE)[0]):
        last = lax.fori_loop(0, 2, lambda *_, make=make: make(), blank)
        assert_close(last.to_dense(), jax.jit(make)().to_dense(), 1e-4)


def test_a_branch_that_only_applies_the_update_copies_no_table():
    tx = RULES["adam"]

    def step(table, state):
        updates, state = tx.update(jpd.grad(loss_of(SUM))(table, IDS), state, table)
        is_good = jnp.isfinite(jpd.global_norm(updates))
        return lax.cond(is_good, lambda: table + updates, lambda: table), state

    assert temp_bytes(step, LARGE, jax.eval_shape(tx.init, LARGE)) < 3 * 10**6
