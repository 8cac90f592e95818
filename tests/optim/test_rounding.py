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
    first_step,
    in_jit,
    jit_first_step,
)

KEY = jax.random.key(0)
ROUND = jpd.round_stochastically(KEY)
each_dtype = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


def every_row(values):
    return jpd.SparseRows(np.arange(len(values)), values, len(values))


def as_it_is(values):
    return values


SCALED = optax.chain(jpd.sparse_sgd(2e-4), jpd.sparse(optax.scale(0.5)), ROUND)
SMALL_STEPS = {
    "rule": (jpd.sparse_sgd(1e-4), every_row),
    "dense rule": (jpd.sparse_sgd(1e-4), as_it_is),
    "no count": (jpd.sparse(optax.sgd(1e-4)), every_row),
    "dense chain": (
        optax.chain(jpd.sparse(optax.clip(9.0)), jpd.sparse(optax.adam(1e-4))),
        as_it_is,
    ),
    "skipping": (
        optax.apply_if_finite(jpd.sparse(jpd.sparse_sgd(1e-4, bounds=(0.0, 1.0))), 1),
        every_row,
    ),
    "key": (SCALED, every_row),
    "dense key": (SCALED, as_it_is),
}


@pytest.mark.optimized
@pytest.mark.parametrize("name", SMALL_STEPS)
def test_small_steps_add_up(name):
    tx, form = SMALL_STEPS[name]
    step = lambda _, c: apply(tx, form(jnp.ones_like(c[0])), c[1], c[0])
    run = lambda table: jax.lax.fori_loop(0, 500, step, (table, tx.init(table)))[0]
    table = np.float64(in_jit(run, np.ones((256, 16), jnp.bfloat16)))
    assert abs(table.mean() - 0.95) < 1e-3
    if name == "dense key":  # It is rounded twice.
        return
    # Draws are independent: each of 500 steps moves by 2**-8 with a chance of 0.0256.
    for deviations in (table.std(0), table.std(1, ddof=1)):
        assert abs(deviations.mean() - 2**-8 * np.sqrt(500 * 0.0256 * 0.9744)) < 1e-3


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("dtype", "form"), [(jnp.bfloat16, every_row), (jnp.float16, as_it_is)]
)
def test_it_lands_on_a_neighbour_without_bias(dtype, form):
    rng, draws = np.random.default_rng(0), 4000
    size = lambda: rng.normal(size=200) * 10.0 ** rng.uniform(-6, 2, 200)
    w = np.append(size(), [1, 1, -1, 0, 0, 2, 1, 3]).astype(dtype)
    step = np.float32(np.append(size(), [-1e-3, 1e-3, 1e-3, 1e-8, -1e-8, -2, 0, -3.1]))
    table, steps = (np.tile(x, (draws, 1)) for x in (w, step))
    new = np.float64(
        in_jit(lambda x, w: first_step(ROUND, form(x), w)[0], steps, table)
    )

    every = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    grid, exact = np.unique(every[np.isfinite(every)]), np.float64(w) + step
    low = grid[np.searchsorted(grid, exact, "right") - 1]
    high = grid[np.searchsorted(grid, exact)]
    assert ((new == low) | (new == high)).all()
    deviation = np.sqrt((exact - low) * (high - exact) / draws)
    assert (abs(new.mean(0) - exact) <= 4.5 * deviation + (high - low) / draws).all()


@each_dtype
def test_what_is_not_finite_stays_so_and_a_set_row_is_exact(dtype):
    table = np.array([np.inf, 1, 1, jnp.finfo(dtype).max], dtype)
    new = jit_first_step(ROUND, np.float32([-1, np.nan, -np.inf, 1]), table)[0]
    np.testing.assert_array_equal(
        np.float32(new), [np.inf, np.nan, -np.inf, float(table[3])]
    )
    tx, table = jpd.ftrl(0.1, l1=9.0, warm_start=False), np.full(99, 0.3, dtype)
    step = lambda w: first_step(tx, every_row(jnp.full(99, 0.1)), w)[0]
    assert not in_jit(step, table).any()


@pytest.mark.parametrize(
    ("dtype", "form"), [(jnp.bfloat16, every_row), (jnp.float16, as_it_is)]
)
@pytest.mark.parametrize("wrap", [lambda tx: optax.apply_if_finite(tx, 1), jpd.sparse])
def test_bounds_that_16_bits_cannot_hold_are_kept(dtype, form, wrap):
    tx = wrap(jpd.sparse_sgd(1.0, bounds=(-0.1001, 0.7001)))
    w, g = np.random.default_rng(0).normal(size=(2, 999)).astype(dtype)
    new = np.float64(in_jit(lambda g, w: first_step(tx, form(g), w)[0], g, w))
    assert -0.1001 <= new.min() < -0.099 < 0.69 < new.max() <= 0.7001


def test_a_dense_16_bit_step_needs_params_and_a_gradient_is_not_rounded():
    w, g = jnp.ones(9, jnp.bfloat16), jnp.full(9, 1e-4, jnp.bfloat16)
    rule, clip = jpd.sparse_sgd(), jpd.sparse(optax.clip(1.0))
    with pytest.raises(ValueError, match="bfloat16, needs params"):
        rule.update(g, rule.init(w))
    assert_identical(clip.update(g, clip.init(w), w)[0], g)


def test_the_dtype_of_an_update_is_that_of_its_gradient_wherever_it_is_traced():
    w, update = jnp.ones(9, jnp.bfloat16), jax.jit(ROUND.update)
    first = update(w, ROUND.init(w), w)[0]
    inside = jax.lax.cond(True, lambda: update(w, ROUND.init(w), w)[0], lambda: w)
    assert first.dtype == inside.dtype == jnp.bfloat16


def test_leaves_and_steps_draw_apart_and_float32_passes_through():
    half = jnp.ones(999, jnp.bfloat16)
    params = {"a": half, "b": half, "full": jnp.ones(999)}
    updates = dict.fromkeys(params, jnp.full(999, 2**-8))
    first, state = ROUND.update(updates, ROUND.init(params), params)
    second, _ = ROUND.update(updates, state, params)
    assert first["full"] is updates["full"]
    for other in (first["b"], second["a"]):
        assert 0.4 < (first["a"] == other).mean() < 0.6
    with pytest.raises(ValueError, match="round_stochastically needs params"):
        ROUND.update(updates, state)


def test_a_draw_does_not_depend_on_order_or_devices():
    table = jnp.ones((64, 8), jnp.bfloat16)
    ids, state = np.random.default_rng(0).integers(0, 64, (4, 6)), ROUND.init(table)

    def step(ids, axis=None):
        updates = jpd.SparseRows(ids, jnp.full((*ids.shape, 8), 2.0**-9), 64)
        updates = jpd.pmean(updates * 4, axis) if axis else updates
        return apply(ROUND, updates, state, table)[0]

    expected = in_jit(step, ids.ravel()[::-1])
    assert (expected != 1).any()
    for replica in np.asarray(jax.pmap(lambda ids: step(ids, "d"), "d")(ids)):
        assert_identical(replica, expected)


def test_state_inside_sparse_is_float32_and_old_state_still_trains():
    tx, table = jpd.sparse(optax.adagrad(0.1)), jnp.ones(2, jnp.bfloat16)
    step = lambda _, c: apply(tx, every_row(jnp.ones_like(table)), c[1], c[0])
    old = optax.adagrad(0.1).init(table)
    migrated = optax.tree.cast_like(old, tx.init(table))
    for state, total in ((tx.init(table), 500.1), (old, 256), (migrated, 500.1)):
        _, state = jax.lax.fori_loop(0, 500, step, (table, state))
        assert abs(float(state[0].sum_of_squares[0]) - total) < 0.01


def test_a_dense_step_that_sparse_scales_after_the_rule_is_rounded_again():
    tx = optax.chain(jpd.sparse_sgd(1.0), jpd.sparse(optax.scale(1e-3)))
    w = jnp.ones(20_000, jnp.bfloat16)
    new, _ = jit_first_step(tx, w, w)
    assert_close(np.float64(new).mean(), 0.999, 1e-4, atol=0)
