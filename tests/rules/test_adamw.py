"""`adamw` and `adam`, against optax's on dense gradients."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_pd as jpd
from tests.helpers import apply, assert_close, jit_apply, normal

START = np.ones((4, 3), np.float32)


def train(tx, gradients, touched, *, is_sparse, params=START):
    def step(carry, given):
        g, is_touched = given
        ids = jnp.where(is_touched, jnp.arange(len(g)), -1)
        g = jpd.SparseRows(ids, g, len(g)) if is_sparse else g * is_touched[:, None]
        return apply(tx, g, carry[1], carry[0]), None

    return jax.lax.scan(step, (params, tx.init(params)), (gradients, touched))[0]


@pytest.mark.parametrize("name", ["adam", "adamw"])
def test_the_signature_is_that_of_optax(name):
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(f).parameters.values()]
        for f in (getattr(jpd, name), getattr(optax, name))
    )
    assert ours == theirs


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adam", {"b1": 0.0, "b2": 0.5, "eps_root": 0.1}),
        ("adam", {"nesterov": True, "mu_dtype": jnp.bfloat16}),
        ("adamw", {"weight_decay": 0.5, "mask": {"layer": True, "bias": False}}),
        ("adamw", {"weight_decay": lambda n: 30.0 / (1 + n), "mask": lambda p: True}),
    ],
)
def test_dense_leaves_take_the_steps_of_optax(name, options):
    def run(library):
        tx = getattr(library, name)(optax.linear_schedule(0.1, 0.0, 6), **options)
        params = {"layer": {"kernel": normal(0, 4, 3)}, "bias": np.float32(1)}
        state = tx.init(params)
        for i in range(6):
            kernel = normal(i, 4, 3) * (np.arange(4) != i % 4)[:, None]
            grads = {"layer": {"kernel": kernel}, "bias": np.float32(i % 2)}
            params, state = jit_apply(tx, grads, state, params)
        return params, optax.tree.get(state, "mu"), optax.tree.get(state, "nu")

    ours, theirs = run(jpd), run(optax)
    assert_close(ours, theirs, 1e-2 if "mu_dtype" in options else 2e-6)
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)


@pytest.mark.optimized
@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
@pytest.mark.parametrize("rate", [1e-3, optax.cosine_decay_schedule(1e-3, 20_000)])
def test_a_row_ends_where_dense_adamw_takes_it(rate, weight_decay):
    """The rows are touched every 1, 10, 100 and 1,000 steps, and in the last."""
    touched = np.arange(1, 20_001)[:, None] % np.array([[1, 10, 100, 1000]]) == 0
    gradients = 0.5 + normal(0, 20_000, 4, 3) / 2
    ours, theirs = (
        train(
            library.adamw(rate, weight_decay=weight_decay),
            gradients,
            touched,
            is_sparse=library is jpd,
        )[0]
        for library in (jpd, optax)
    )
    error, moved = (np.linalg.norm(x - theirs, axis=1) for x in (ours, START))
    assert (error / moved < np.array([1e-5, 0.01, 0.03, 0.1])).all()


@pytest.mark.parametrize("nesterov", [False, True])
def test_a_row_that_turns_busy_settles_with_the_dense_run(nesterov):
    touched = np.random.default_rng(0).random((3000, 4)) < [0.5, 0.1, 0.02, 0.002]
    touched[:1000], touched[-2:] = False, True
    ours, theirs = (
        train(
            library.adam(1e-3, nesterov=nesterov),
            normal(1, 3000, 4, 3),
            touched,
            is_sparse=library is jpd,
        )
        for library in (jpd, optax)
    )
    assert_close(ours[0] - START, theirs[0] - START, 0.005, atol=2e-4)
    assert_close(ours[1][2:4], theirs[1][0][1:], 1e-4)


def test_old_momentum_is_not_divided_by_a_moment_that_has_aged():
    touched = np.zeros((2000, 4), bool)
    touched[:50], touched[-1] = True, True
    gradients = np.where(np.arange(2000) < 50, 1.0, 1e-6)[:, None, None] * START[None]
    ours = train(jpd.adam(0.01, b2=0.95), gradients, touched, is_sparse=True)
    theirs = train(optax.adam(0.01, b2=0.95), gradients, touched, is_sparse=False)
    assert_close(ours[0], theirs[0], atol=0.06)


@pytest.mark.optimized
def test_decay_is_exact_after_ten_million_steps():
    rate, steps = optax.cosine_decay_schedule(1e-3, 2 * 10**7), 10**7
    tx = jpd.adamw(rate, weight_decay=0.01)

    def touch(params, state, row):
        return apply(tx, jpd.SparseRows([row], jnp.zeros((1, 3)), 4), state, params)

    @jax.jit
    def skip(state, count):  # Without a leaf, only the clock runs.
        bare = tx.init({})._replace(count=state.count, clock=state.clock)
        bare = jax.lax.fori_loop(0, count, lambda _, x: tx.update({}, x, {})[1], bare)
        return state._replace(count=bare.count, clock=bare.clock)

    state = skip(tx.init(START), steps)
    params, state = jpd.reset_rows(tx, START, state, [1], 1.0)
    params, state = jax.jit(touch)(params, skip(state, 999), 1)
    params, state = jax.jit(touch)(params, state, 0)
    logs = np.log1p(-1e-5 * (1 + np.cos(np.arange(steps + 1001) * np.pi / 2e7)) / 2)
    assert_close(params[1, 0], np.exp(logs[steps:-1].sum()), 1e-6)
    # The first row has lost all that float32 can show of a weight.
    assert abs(params[0, 0] - np.exp(logs.sum())) < 1e-7


def test_a_new_row_has_missed_nothing():
    tx, touched = jpd.adamw(0.1, weight_decay=0.1), np.ones((50, 4), bool)
    params, state = train(tx, normal(0, 50, 4, 3), touched, is_sparse=True)
    params = jnp.concatenate([params, START])
    params, state = jpd.reset_rows(
        tx, params, jpd.grow_state(tx, params, state), [2], 1.0
    )
    grads = jpd.SparseRows([2, 5], np.zeros((2, 3)), 8)
    params, _ = jit_apply(tx, grads, state, params)
    assert_close(params[np.array([2, 5])], np.full((2, 3), 0.99))


def test_nor_has_a_new_vector_of_a_show_click_table():
    rule = jpd.adamw(0.1, weight_decay=1.0)
    tx = jpd.ctr_optimizer(
        jax.random.key(0), embedding=rule, threshold=0, initial_range=1
    )
    table, tables = jpd.FeatureTable.zeros(4, 3), []
    state = tx.init(table)
    for row in [0] * 20 + [1, 0, 1]:
        grads = jpd.FeatureTable(*(jpd.SparseRows([row], 0 * x[:1], 4) for x in table))
        table, state = jit_apply(
            tx, grads, state, table, impressions=jpd.Impressions([row], 0)
        )
        tables.append(np.asarray(table.embedding))
    assert tables[20][1].all()
    assert_close(tables[22][1], 0.9**2 * tables[20][1])


@pytest.mark.parametrize("step", [0, 10])
def test_momentum_is_spent_at_the_rates_of_a_warm_up(step):
    rate, gradients = optax.linear_schedule(0, 0.01, 100), np.zeros((200, 4, 3), "f4")
    touched = np.isin(np.arange(200), [step, 199])[:, None] & np.ones((1, 4), bool)
    gradients[step] = 1
    ours = train(jpd.adam(rate), gradients, touched, is_sparse=True)[0]
    theirs = train(optax.adam(rate), gradients, touched, is_sparse=False)[0]
    assert_close(ours - START, theirs - START, 0.1, atol=0)


def test_frozen_rows_of_a_dense_gradient_do_not_decay():
    freeze, rule = jpd.freeze_rows(np.arange(4) < 2), jpd.adamw(0.1, weight_decay=1.0)
    tx = optax.chain(freeze, jpd.sparse(optax.clip(1.0)), rule)
    with pytest.raises(ValueError, match="would decay the frozen rows"):
        jit_apply(tx, START, tx.init(START), START)
    tx = optax.chain(freeze, jpd.sparse(rule))
    assert_close(
        jit_apply(tx, START, tx.init(START), START)[0][:, 0], np.array([1, 1, 0.8, 0.8])
    )


def test_a_mask_of_all_params_serves_a_part_of_them():
    params = {"a": {"w": START, "b": START}, "c": {"w": START}}
    mask = {"a": {"w": True, "b": False}, "c": {"w": True}}
    groups = {1: jpd.adamw(0.5, weight_decay=1.0, mask=mask), 2: optax.sgd(1.0)}
    tx, zeros = optax.partition(groups, {"a": 1, "c": 2}), optax.tree.zeros_like(params)
    new, _ = jit_apply(tx, zeros, tx.init(params), params)
    assert [x[0, 0] for x in jax.tree.leaves(new)] == [1, 0.5, 1]
    tx = jpd.adamw(0.5, mask={"a": True})
    with pytest.raises(ValueError, match=r"mask must name every leaf.*\['c.w'\]"):
        jit_apply(tx, zeros, tx.init(params), params)
