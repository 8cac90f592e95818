"""An update adds to rows or sets them, and is rounded when it is written."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_pd as jpd
from tests.helpers import (
    apply,
    assert_close,
    assert_identical,
    jit_apply,
    jit_first_step,
)

pytestmark = pytest.mark.optimized

RNG = np.random.default_rng(0)
W = np.float32(RNG.normal(size=(4000, 2)) * 100)
IDS = np.arange(0, 4000, 2)
GRADS = jpd.SparseRows(IDS, np.float32(RNG.normal(size=(2000, 2)) * 1e4), 4000)


@pytest.mark.parametrize("step", [apply, jit_apply])
def test_a_weight_lands_on_its_bound_exactly(step):
    tx = jpd.sparse_sgd(1.0, bounds=(0.1, 0.7))
    expected = W.copy()
    expected[IDS] = np.clip(W[IDS] - GRADS.values, np.float32(0.1), np.float32(0.7))
    assert_identical(step(tx, GRADS, tx.init(W), W)[0], expected)


def test_bounds_hold_where_a_cond_turns_the_update_into_a_step():
    tx = optax.apply_if_finite(jpd.sparse_sgd(1.0, bounds=(0.1, 0.7)), 1)
    rows = np.asarray(jit_first_step(tx, GRADS, W)[0])[IDS]
    assert np.float32(0.1) <= rows.min() < 0.11 < 0.69 < rows.max() <= np.float32(0.7)


def test_ftrl_sets_a_small_weight_in_place_of_a_large_one():
    tx, w = jpd.ftrl(1e-4, lr_power=0, warm_start=False), jnp.full(9, 1e4)
    result = jit_first_step(tx, jpd.SparseRows([3], [1.0], 9), w)[0]
    assert_close(result[3], -1e-4, 1e-6, atol=0)


@pytest.mark.parametrize(
    "tx", [jpd.ftrl(0.1, warm_start=False), jpd.sparse_sgd(bounds=(-1.0, 1.0))]
)
def test_to_another_table_a_set_row_is_a_step(tx):
    updates = tx.update(GRADS, tx.init(W), W)[0]
    step = np.zeros_like(W)
    step[IDS] = (np.asarray(W + updates) - W)[IDS]
    for result in (
        np.zeros_like(W) + updates,
        updates.to_dense(),
        (updates * 2).to_dense() / 2,
    ):
        assert_close(result, step)
    assert_close(W + (updates + updates), W + 2 * step, 1e-4, atol=1e-4)
    assert_identical(W + optax.tree.zeros_like(updates), W)


@pytest.mark.parametrize("tx", [jpd.sparse_sgd(0.37), jpd.sparse(optax.scale(-0.37))])
def test_a_bfloat16_weight_is_rounded_once(tx):
    w, g = (RNG.normal(size=(n, 2)).astype(jnp.bfloat16) for n in (4000, 2000))
    exact = np.float32(w[IDS]) + np.float32(-0.37) * np.float32(g)
    grads = jpd.SparseRows(IDS, g, 4000)
    result = np.asarray(jit_first_step(tx, grads, w)[0])
    assert (abs(np.float32(result[IDS]) - exact) < 2**-7 * abs(exact)).all()
    assert_identical(jit_first_step(optax.apply_if_finite(tx, 1), grads, w)[0], result)
