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
    jit_apply,
    jit_first_step,
)
from tests.rules.paddle_rules import RULES

FACTORIES = [factory for factory, _ in RULES.values()]
RNG = np.random.default_rng(0)
W, G = RNG.normal(size=(2, 6, 4)).astype(np.float32)


def once(tx, grads, params, **extra):
    return jax.device_get(jit_first_step(tx, grads, params, **extra)[0])


@pytest.mark.parametrize("factory", [jpd.rowwise_adagrad, jpd.rowwise_adam, jpd.ftrl])
def test_leaves_of_any_rank_are_rows_of_their_leading_axis(factory):
    tx = factory(0.1)

    def twice(grads, params):
        first = jit_apply(tx, grads, tx.init(params), params)
        return jax.device_get(jit_apply(tx, grads, *first[::-1])[0])

    forms = lambda x: {
        "scalar": float(x[0, 0]),
        "vector": x[:, 0],
        "cube": x.reshape(6, 2, 2),
    }
    column, matrix = twice([G[:, :1], G], [W[:, :1], W])
    expected = forms(column.repeat(4, axis=1)) | {"cube": matrix.reshape(6, 2, 2)}
    assert_close(twice(forms(G), forms(W)), expected)


@pytest.mark.parametrize("factory", [*FACTORIES, jpd.ftrl])
def test_without_bounds_nan_propagates_unlike_in_paddle(factory):
    result = once(factory(0.1), jnp.array([np.nan, 1.0]), jnp.ones(2))
    assert np.isnan(result).tolist() == [True, False]


@pytest.mark.parametrize("factory", [jpd.sparse_adam, jpd.rowwise_adam])
def test_a_row_first_seen_late_takes_a_first_step(factory):
    tx, w = factory(0.1), jnp.zeros(2)
    state = tx.init(w)
    for grads in [[1.0, 0.0]] * 50 + [[0.0, 3.0]]:
        w, state = jit_apply(tx, jnp.array(grads), state, w)
    assert_close(w[1], -0.1)


@pytest.mark.parametrize(
    "bounds", [(-0.1, 0.1), (0.3, 0.7), (-10.0, 1e-3), (0.0, np.inf)]
)
def test_weights_never_end_outside_their_bounds(bounds):
    w, g = (RNG.normal(size=(2, 50_000)) * [[3], [30]]).astype(np.float32)
    tx = jpd.rowwise_adagrad(0.7, bounds=bounds)
    for step in (apply, jit_apply):
        result = np.asarray(step(tx, g, tx.init(w), w)[0])
        assert (
            np.float32(bounds[0])
            <= result.min()
            <= result.max()
            <= np.float32(bounds[1])
        )
        assert_close(result, np.clip(w - 0.7 * g, *bounds))


@pytest.mark.parametrize(("rows", "nested"), [(6, True), (500, False)])
def test_each_form_of_grad_divisor(rows, nested):
    tx = jpd.rowwise_adagrad(1.0)
    tx = jpd.sparse(optax.chain(optax.identity(), tx)) if nested else tx
    w, grads = np.zeros(rows), jpd.SparseRows([1, 4, 1, 2, -1, -1], np.ones(6), rows)
    sums, per_row = np.bincount([1, 4, 1, 2], minlength=rows) * 1.0, np.ones(rows)
    per_row[[1, 4]] = 8, 2
    listed = jpd.SparseRows([4, 1, 3, 1], [2.0, 5.0, 7.0, 3.0], rows)
    for divisor, by_row in ((per_row, per_row), (listed, per_row), (4.0, 4.0)):
        for form in (grads, sums):
            assert_close(once(tx, form, w, grad_divisor=divisor), -sums / by_row)
    tree = once(tx, [grads, 1.0], [w, 0.0], grad_divisor=[listed, None])
    assert_close(tree, [-sums / per_row, -1.0])
    with pytest.raises(ValueError, match="grad_divisor"):
        once(tx, grads, w, grad_divisor=np.ones(3))


@pytest.mark.parametrize(
    "settings",
    [{}, {"beta": 1.0}, {"initial_accumulator": 0.1}, {"l1": 0.3}, {"lr_power": 0.0}],
)
def test_ftrl_starts_from_the_given_weights(settings):
    tx, w = jpd.ftrl(0.1, **settings), jnp.array([1.0, -2.0, 3.0, -0.5])
    state, expected, squares = tx.init(w), np.float64(w), np.zeros(4)
    squares += settings.get("initial_accumulator", 0)
    for g in np.array([[0, 0, 1e-3, 1e-9], [0, 1e-6, 0.5, -1e-3], [2, -1, 0, 0.2]]):
        w, state = jit_apply(tx, jpd.SparseRows(np.arange(4), g, 4), state, w)
        # While no weight crosses zero, the steps are those of AdaGrad.
        squares += g * g
        rate = squares ** -settings.get("lr_power", -0.5) + settings.get("beta", 0)
        expected -= g / (rate / 0.1 + 2e-10)
        assert_close(w, expected)


def test_a_given_weight_of_ftrl_reaches_zero_and_follows_the_rate_of_its_first_step():
    tx = jpd.ftrl(optax.linear_schedule(0.0, 1.0, 2), l1=1.0, beta=1.0)
    w = jnp.array([0.1, 4.0])
    state = tx.init(w)
    for g in ([1.0, 1.0], [1.0, 0.0], [0.0, 3.0]):
        w, state = jit_apply(tx, jnp.array(g), state, w)
    assert w.tolist() == [0, 4 - 3 / 4]


BOUNDED = jpd.sparse_adam(0.1, weight_decay=0.1, bounds=(-1.0, 1.0))


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("form", [jpd.SparseRows, lambda ids, g, rows: g])
def test_with_bounds_a_row_whose_gradient_is_not_finite_is_skipped(form, bad):
    tx, ones = BOUNDED, np.ones((2, 2), np.float32)
    table = np.float32([[0.5, 7.0], [0.5, 0.5]])
    grads = form([0, 1], np.float32([[bad, 1], [1, 1]]), 2)
    new, state = jit_apply(tx, grads, tx.init(table), table)
    assert_close(new, np.array([[0.5, 7.0], [0.395, 0.395]]))
    assert state.row_count.tolist() == [0, 1]
    assert_close(jit_apply(tx, form([0, 1], ones, 2), state, new)[0][0, 0], 0.395)


def test_ftrl_beta_joins_the_denominator():
    result = once(jpd.ftrl(0.5, l2=1.0, beta=3.0), jnp.array([2.0]), jnp.zeros(1))
    assert_close(result, np.array([-2 / ((2 + 3) / 0.5 + 2)]))


def test_ftrl_under_a_schedule_that_starts_at_zero():
    tx = jpd.ftrl(optax.linear_schedule(0.0, 1.0, 10))
    w, state = jit_apply(tx, G, tx.init(W), W)
    assert_identical(w, W)
    assert_close(jit_apply(tx, G, state, w)[0], once(jpd.ftrl(0.1), G, W))


def test_float64_stays_float64():
    with jax.enable_x64():
        tx, g = jpd.rowwise_adagrad_v2(0.1), G.astype(np.float64)
        expected = W - 0.1 * g / (np.sqrt((g * g).mean(1, keepdims=True)) + 1e-8)
        assert_close(once(tx, g, W.astype(np.float64)), expected, 1e-13)


def test_b2_is_not_rounded_to_one_for_bfloat16_weights():
    w = jnp.zeros(2, jnp.bfloat16)
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        jax.jit(optax.inject_hyperparams(jpd.sparse_adam)(0.25).init)(w)
    tx = optax.inject_hyperparams(jpd.sparse_adam, hyperparam_dtype=jnp.float32)(0.25)
    assert once(tx, w + 1, w).tolist() == [-0.25, -0.25]


def test_uniform_rows():
    key = jax.random.key(0)
    rows = np.float64(jpd.uniform_rows(0.5)(key, (10**5,), jnp.bfloat16))
    assert_close([rows.mean(), rows.std(), abs(rows).max()], [0, 12**-0.5, 0.5], 3e-3)
    assert (jpd.uniform_rows(bounds=(0.5, 1.0))(key, (9,)) == 0.5).all()


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: jpd.sparse_sgd(-0.1), "learning_rate"),
        (lambda: jpd.sparse_sgd(np.nan), "learning_rate"),
        (lambda: jpd.sparse_sgd("0.1"), "learning_rate"),
        (lambda: jpd.sparse_sgd(bounds=(1.0, -1.0)), "bounds"),
        (lambda: jpd.sparse_sgd(bounds=10), "bounds"),
        (lambda: jpd.rowwise_adagrad(initial_g2sum=0), "initial_g2sum"),
        (lambda: jpd.rowwise_adagrad_v2(eps=-1), "eps"),
        (lambda: jpd.sparse_adam(b2=1.0), "b2"),
        (lambda: jpd.ftrl(0.1, lr_power=0.5), "lr_power"),
        (lambda: jpd.ftrl(0.1, l1=-1), "l1"),
        (lambda: jpd.uniform_rows(-1), "initial_range"),
        (lambda: jpd.ftrl(0.1).update(G, None), "needs params"),
        (lambda: jpd.sparse_sgd(bounds=(0, 1)).update(G, None), "needs params"),
        (lambda: jpd.sparse(jpd.sparse_sgd), "tx must be"),
    ],
)
def test_bad_settings_fail_at_the_call(call, name):
    with pytest.raises((TypeError, ValueError), match=name):
        call()


def test_a_schedule_of_ftrl_does_not_scale_the_given_weights():
    rates = [0.001, 0.02, 0.1]
    tx, w = jpd.ftrl(lambda step: jnp.array(rates)[step], beta=1.0), jnp.ones(1)
    state, expected = tx.init(w), 1.0
    for step, rate in enumerate(rates, 1):
        w, state = jit_apply(tx, np.float32([0.5]), state, w)
        expected -= rate * 0.5 / (1 + 0.5 * step**0.5)
    assert_close(w, [np.full(1, expected)], 1e-6)
