"""A formula that becomes a kernel computes what NumPy does."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxopt_pd as jpd
from jaxopt_pd._kernels.compiled import derived
from tests.helpers import apply, assert_close, assert_identical, compile_for_a_cpu

RNG = np.random.default_rng(0)
SPECIAL = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 88.7, -87.3, 3e38, 2e-38]
SIZES = 10 ** RNG.uniform(-8, 2, 2090 - len(SPECIAL))
X = np.float32([*SPECIAL, *SIZES * RNG.choice([-1, 1], len(SIZES))]).reshape(-1, 11)


def by_kernel(function, x):
    on_row = lambda row: [y[None] for y in function(row[0])]
    return jax.jit(lambda x: derived.each(on_row, [x], []))(x)


def functions(np, x):
    each = np.exp, np.expm1, np.log, np.log1p, np.tanh, np.sqrt, np.sign, np.isfinite
    each += np.floor, np.ceil, np.abs, np.negative, np.square, np.signbit
    return [f(x) for f in each] + [np.maximum(x, 1), np.minimum(1, x), x**-3, x**2.5]


def test_elementwise_functions():
    with np.errstate(all="ignore"):
        expected = [np.float32(y) for y in functions(np, np.float64(X))]
    actual = by_kernel(lambda x: functions(jnp, x), X)
    assert_close(actual, expected, 5e-7, atol=2e-38, equal_nan=True)


def moves_and_sums(np, x):
    grid = x[:6].reshape(2, 3)
    return [
        np.concatenate([x[::-2], x[3:5], np.arange(3.0)]),
        np.stack(np.split(x[:10], 2), 1),
        grid.T @ grid + grid.max(0)[None] - grid.prod(1).min(),
        np.where(x > x.mean(), np.dot(x, x), np.clip(x, -0.5, 0.5)),
        (x > 0).all() | (x > 2).any(),
        (4 * x).astype("int32") << 3 >> 1,
        (lambda n: abs(n) + np.sign(n) * n**2)((4 * x).astype("int32")),
    ]


def test_moves_and_sums():
    x = np.float32(RNG.normal(size=(50, 11)))
    expected = map(np.stack, zip(*(moves_and_sums(np, row) for row in x), strict=True))
    assert_close(by_kernel(lambda row: moves_and_sums(jnp, row), x), list(expected))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_casts_round_to_the_nearest_even(dtype):
    ties = 1 + np.arange(22, dtype=np.float32).reshape(2, 11) * jnp.finfo(dtype).eps / 2
    x = np.vstack([X, np.float32(ties)])
    with np.errstate(over="ignore"):
        expected = x.astype(dtype)
    (actual,) = by_kernel(lambda x: [x.astype(dtype)], x)
    assert_close(actual, expected, 0, equal_nan=True)
    (wide,) = by_kernel(lambda x: [x.astype(jnp.float32)], expected)
    assert_close(wide, expected, 0, equal_nan=True)


def test_branches_and_loops():
    def function(x):
        halved = lambda: lax.fori_loop(0, 3, lambda i, y: y / 2 + i, x)
        either = lambda flag: lax.cond(flag, halved, lambda: -x)
        return [either(x[0] > 0), jax.vmap(either)(x[:1] > 0)[0]]

    expected = np.where(X[1:, :1] > 0, X[1:] / 8 + 2.5, -X[1:])
    assert_close(by_kernel(function, X[1:]), [expected] * 2, equal_nan=True)


TABLE = np.float32(RNG.normal(size=(4000, 16)))
IDS = np.int32(RNG.zipf(1.2, (128, 12)) % 4000)


def stepped(tx, table, ids):
    grads = jpd.grad(lambda t: jpd.lookup(t, ids, combiner="sum").sum())(table)
    return apply(tx, grads, tx.init(table), table)[0]


@pytest.mark.parametrize(("function", "is_derived"), [("tanh", True), ("sort", False)])
def test_a_rule_of_your_own_is_derived_if_it_can_be(function, is_derived):
    tx = jpd.row_rule(0.1, lambda g, w, lr, _: (-lr * getattr(jnp, function)(g * w), _))
    step = compile_for_a_cpu(lambda *xs: stepped(tx, *xs), TABLE, IDS, kernels=True)
    assert ("jaxopt_pd_update" in step.as_text()) == is_derived
    counts = np.bincount(IDS.ravel(), minlength=len(TABLE))[:, None]
    assert_close(
        step(TABLE, IDS), TABLE - 0.1 * getattr(np, function)(counts * TABLE), 1e-4
    )


def test_an_update_applies_to_any_table_any_number_of_times():
    tx, other = jpd.sparse_sgd(0.5), np.zeros_like(TABLE)

    @jax.jit
    def run(table, other):
        grads = jpd.grad(lambda t: jpd.lookup(t, IDS, combiner="sum").sum())(table)
        updates, _ = tx.update(grads, tx.init(table), table)
        once = optax.apply_updates(table, updates)
        return table, once, optax.apply_updates(once, updates), other + updates

    step = -0.5 * np.bincount(IDS.ravel(), minlength=len(TABLE))[:, None] + other
    old, *new = run(TABLE, other)
    assert_identical(old, TABLE)
    assert_close(new, [TABLE + step, TABLE + 2 * step, step])
