import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_pd as jpd
from tests.helpers import (
    assert_close,
    assert_identical,
    draw_ids,
    first_step,
    in_jit,
    jit_apply,
    jit_first_step,
    normal,
)

RULES = [
    jpd.sparse_sgd,
    jpd.rowwise_adagrad,
    jpd.elementwise_adagrad,
    jpd.rowwise_adagrad_v2,
    jpd.sparse_adam,
    jpd.rowwise_adam,
]
every_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
TABLE = normal(0, 3000, 16)
IDS = draw_ids(0, 128 * 10, 3000).reshape(128, 10)


def gradient(table):
    return jpd.grad(lambda t: jnp.sin(jpd.lookup(t, IDS, combiner="sum")).sum())(table)


@pytest.mark.parametrize("rule", [jpd.sparse_sgd, jpd.rowwise_adagrad, jpd.sparse_adam])
def test_a_touched_row_decays_beside_its_step_and_before_the_bounds(rule):
    def steps(table):
        rules = rule(0.1), rule(0.1, weight_decay=0.5)
        rules += (rule(0.1, weight_decay=lambda _: 0.5, bounds=(-1.0, 1.0)),)
        grads = gradient(table)
        return [first_step(tx, grads, table) for tx in rules]

    (plain, state), decayed, bounded = in_jit(steps, TABLE)
    is_touched = np.isin(np.arange(len(TABLE)), IDS)[:, None]
    expected = np.where(is_touched, plain - 0.05 * TABLE, TABLE)
    assert_close(decayed, (expected, state))
    assert_close(bounded[0], np.where(is_touched, expected.clip(-1, 1), TABLE))


@every_rule
def test_a_listed_row_with_no_gradient_shrinks(rule):
    grads, table = jpd.SparseRows([0], [0.0], 2), np.ones(2, np.float32)
    new, _ = jit_first_step(rule(0.1, weight_decay=0.1), grads, table)
    assert_close(new, np.array([0.99, 1]))


def test_it_is_adamw_where_every_row_is_touched():
    ours = jpd.sparse_adam(0.1, eps=1e-20, weight_decay=0.3)
    results = []
    for tx in (ours, optax.adamw(0.1, eps=1e-20, weight_decay=0.3)):
        carry = TABLE[:5], tx.init(TABLE[:5])
        for _ in range(4):
            carry = jit_apply(tx, np.cos(carry[0]), carry[1], carry[0])
        results.append(carry[0])
    assert_close(*results)


def test_bad_calls():
    tx, table = jpd.sparse_adam(0.1, weight_decay=0.1), jnp.ones(2)
    grads = jpd.SparseRows([0], [0.0], 2)
    with pytest.raises(ValueError, match="sparse_adam with weight_decay needs params"):
        tx.update(grads, tx.init(table))
    with pytest.raises(ValueError, match=r"weight_decay must be .* >= 0, got -1"):
        jpd.sparse_sgd(weight_decay=-1)


@every_rule
def test_the_default_adds_nothing_to_injected_hyperparams(rule):
    tx, grads = optax.inject_hyperparams(rule)(0.1), jpd.SparseRows([0], [1.0], 2)
    state = tx.init(jnp.ones(2))
    stored = flax.serialization.to_state_dict(state)["hyperparams"]
    assert stored.keys() <= {"learning_rate", "initial_g2sum", "b1", "b2", "eps"}
    assert in_jit(lambda *xs: tx.update(*xs)[0].to_dense(), grads, state)[0] < 0


def test_it_can_be_injected():
    tx = optax.inject_hyperparams(jpd.sparse_sgd)(0.5, weight_decay=0.0)
    table, grads = jnp.ones(2), jpd.SparseRows([0], [0.0], 2)
    state = tx.init(table)
    assert_identical(jit_apply(tx, grads, state, table)[0], table)
    state.hyperparams["weight_decay"] = jnp.float32(1)
    assert jit_apply(tx, grads, state, table)[0].tolist() == [0.5, 1]


@pytest.mark.parametrize("wrap", [lambda tx: tx, jpd.sparse], ids=["alone", "sparse"])
def test_sgd_scales_by_frequency_only_when_asked(wrap):
    grads, ones = (
        jax.jit(gradient)(TABLE),
        jpd.SparseRows(IDS, np.ones(IDS.shape), len(TABLE)),
    )
    counts = np.bincount(IDS[IDS >= 0], minlength=len(TABLE)).clip(1)[:, None]
    for asked, divisor in ((True, counts), (False, 1)):
        tx = wrap(jpd.sparse_sgd(0.1, use_divisor=asked))
        table, _ = jit_first_step(tx, grads, TABLE, grad_divisor=ones)
        assert_close(table, TABLE - 0.1 * np.asarray(grads.to_dense()) / divisor)
