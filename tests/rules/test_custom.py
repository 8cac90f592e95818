import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_pd as jpd
from tests.helpers import (
    apply,
    assert_close,
    compile_as_on_accelerators,
    compile_for_a_cpu,
    jit_apply,
    jit_first_step,
)

RNG = np.random.default_rng(0)


def init(w):
    return {"mu": w / 2, "outer": w[:, None] * w[None], "steps": (0,)}


def step(g, w, lr, state):
    mu, outer = 0.5 * state["mu"] + g, state["outer"] + g[:, None] * g[None]
    steps = state["steps"][0] + 1
    change = -lr * (outer @ mu) / steps - 0.1 * w.mean()
    return change, {"mu": mu, "outer": outer, "steps": (steps,)}


@pytest.mark.parametrize("shape", [(), (9,), (9, 2, 2)])
def test_each_touched_row_follows_the_formula(shape):
    tx, start = jpd.row_rule(0.1, step, init), np.float32(RNG.normal(size=shape))
    params, state = {"w": jnp.array(start)}, tx.init({"w": start})
    types = jax.tree.map(jax.typeof, state)
    rows = start.reshape(9 if shape else 1, -1).copy()
    states = [init(row) for row in rows]
    for ids in ([0, 0, 4, -1], [0, 7]):
        values = np.float32(RNG.normal(size=(len(ids), *shape[1:])))
        grads = jpd.SparseRows(ids, values, 9) if shape else values[0]
        params, state = jit_apply(tx, {"w": grads}, state, params)
        for i in set(ids) - {-1} if shape else [0]:
            g = values[np.equal(ids, i)].sum(0) if shape else values[0]
            change, states[i] = step(np.ravel(g), rows[i], 0.1, states[i])
            rows[i] += change
    assert_close(params["w"], rows.reshape(shape))
    outer = np.array([state["outer"] for state in states])
    assert_close(state.rows["outer"]["w"], outer if shape else outer[0])
    assert jax.tree.map(jax.typeof, state) == types


def test_a_rule_without_state_sets_exact_weights_with_decay_and_bounds():
    table, grads = jnp.full(3, 1e8), jpd.SparseRows([0, 1], [0.1, 3e8], 3)
    to_gradient = lambda g, w, lr, state: (g, None)
    tx = jpd.row_rule(1.0, to_gradient, sets_weights=True, bounds=(0, 2e8))
    assert_close(jit_first_step(tx, grads, table)[0], np.array([0.1, 2e8, 1e8]))
    tx = jpd.row_rule(1.0, to_gradient, sets_weights=True, weight_decay=0.5)
    assert jit_first_step(tx, grads, table)[0][1] == 2.5e8


@pytest.mark.parametrize(
    ("step", "init", "message"),
    [
        (0.1, init, "step must be a function of g, w, lr, state, got 0.1"),
        (init, lambda g, w, lr, s: (g, s), "step must be a function of g, w, lr"),
        (lambda g, w, lr, s: g, init, r"must return \(change, state\)"),
        (lambda g, w, lr, s: (g.sum(), s), init, r"got \('\(\)'"),
        (lambda g, w, lr, s: (g, s + g), lambda w: 0.0, "shaped like"),
        (lambda g, w, lr, s: (g, s + g.sum()), lambda w: 0, "Have init return a float"),
    ],
)
def test_a_faulty_formula_is_named(step, init, message):
    table = jnp.ones((3, 2))
    with pytest.raises((TypeError, ValueError), match=message):
        tx = jpd.row_rule(0.1, step, init)
        jit_first_step(tx, table, table)


def test_init_may_need_the_width_of_the_table():
    step = lambda g, w, lr, m: (-lr * (m @ g.reshape(3, 3)).ravel(), m)
    tx, table = jpd.row_rule(1.0, step, lambda w: w.reshape(3, 3)), jnp.ones((4, 9))
    new, _ = jit_first_step(tx, jpd.SparseRows([1], np.ones((1, 9)), 4), table)
    assert new[:, 0].tolist() == [1, -2, 1, 1]


@pytest.mark.optimized
@pytest.mark.parametrize(
    "compile_",
    [functools.partial(compile_for_a_cpu, kernels=False), compile_as_on_accelerators],
)
@pytest.mark.parametrize(
    "step",
    [
        lambda g, w, lr, last: (-lr * (g + last), g),
        lambda g, w, lr, total: (-lr * g, total + w),
    ],
)
def test_memory_stays_small_when_one_table_is_read_for_another(step, compile_):
    tx, table = jpd.row_rule(0.1, step, jnp.zeros_like), jnp.zeros((100_000, 4))

    def train(table, state, ids):
        grads = jpd.grad(lambda table: (table[ids] ** 2).sum())(table)
        return apply(tx, grads, state, table)

    compiled = compile_(train, table, tx.init(table), jnp.arange(64), donate=(0, 1))
    assert compiled.memory_analysis().temp_size_in_bytes < table.nbytes / 10
