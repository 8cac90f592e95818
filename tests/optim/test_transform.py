from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.experimental
import pytest
from flax import nnx

import jaxopt_pd as jpd
from tests.helpers import (
    apply,
    assert_close,
    assert_identical,
    dense,
    first_step,
    in_jit,
    jit_apply,
    jit_first_step,
    normal,
    without_warnings,
)

KEY = jax.random.key(0)
TABLE = normal(0, 200, 3)
GRADS = jpd.SparseRows([5, 9, 5, -1], normal(1, 4, 3), 200)
DENSE = np.asarray(GRADS.to_dense())
LISTED = np.array([5, 9])


class Keyed(NamedTuple):
    key: jax.Array


def with_key(function):
    return optax.GradientTransformation(
        lambda _: Keyed(jax.random.PRNGKey(0)),
        lambda g, state, _: (function(g, state.key), state),
    )


def with_listed(rows):
    table = TABLE.copy()
    table[LISTED] = rows
    return table


DROPOUT = with_key(lambda g, key: g * jax.random.bernoulli(key, 1.0, g.shape))
DECAY = optax.chain(optax.add_decayed_weights(0.1), optax.clip_by_global_norm(0.5))
ADAMW = optax.adamw(0.1)
STOCK = [
    with_key(lambda g, key: 2 * g),
    DROPOUT,
    with_key(lambda g, key: jnp.floor(g + jax.random.uniform(key, g.shape) / 1e6)),
    DECAY,
    ADAMW,
    optax.adagrad(0.1),
    optax.rmsprop(0.1, momentum=0.9),
    optax.chain(optax.trace(0.9), optax.clip_by_global_norm(0.5)),
    optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0.0, 5)),
]


@without_warnings
@pytest.mark.parametrize(
    ("tx", "grads"),
    [*((tx, GRADS) for tx in STOCK), *((tx, DENSE) for tx in (DROPOUT, DECAY, ADAMW))],
)
def test_it_equals_the_transformation_on_the_touched_rows(tx, grads):
    wrapped = jpd.sparse(tx)
    ours = TABLE, wrapped.init(TABLE)
    assert_identical(ours[1], tx.init(TABLE))
    theirs = TABLE[LISTED], tx.init(TABLE[LISTED])
    for _ in range(2):
        ours = jit_apply(wrapped, grads, *ours[::-1])
        theirs = jit_apply(tx, DENSE[LISTED], *theirs[::-1])
    assert_close(ours[0], with_listed(theirs[0]))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda rule: rule,
        lambda rule: jpd.sparse(optax.chain(optax.clip(9.0), rule)),
        lambda rule: optax.chain(jpd.sparse(optax.clip(9.0)), rule),
        lambda rule: jpd.sparse(
            jpd.sparse(optax.masked(rule, {"a": False, "b": True}))
        ),
    ],
)
def test_a_listed_row_with_zero_gradient_is_touched(wrap):
    tx, params = wrap(jpd.ftrl(0.1, warm_start=False)), {"a": jnp.ones(2), "b": TABLE}
    grads = {"a": jnp.zeros(2), "b": GRADS * 0.0}
    assert_identical(jit_first_step(tx, grads, params)[0]["b"], with_listed(0))


@pytest.mark.parametrize(
    "tx",
    [
        optax.scale(2),
        optax.sgd(0.1),
        optax.adam(0.1),
        optax.adagrad(0.1),
        optax.clip(1.0),
        optax.clip_by_global_norm(1.0),
        optax.add_decayed_weights(0.1),
        optax.trace(0.9),
        optax.ema(0.9),
        optax.scale_by_sign(),
        optax.keep_params_nonnegative(),
        optax.apply_every(2),
        optax.MultiSteps(jpd.sparse_sgd(), 2),
        optax.chain(jpd.sparse_sgd(), optax.scale(2.0)),
    ],
)
def test_a_stock_transformation_outside_sparse_names_the_fix(tx):
    with pytest.raises((TypeError, ValueError), match=r"jaxopt_pd\.sparse\("):
        jax.eval_shape(tx.update, GRADS, tx.init(TABLE), TABLE)


def test_norms_and_collectives_do_not_count_ids():
    psum = lambda rows: jax.pmap(lambda _: jax.lax.psum(rows, "d"), "d")(jnp.zeros(1))
    for function in (optax.tree.norm, optax.tree.sum, psum):
        with pytest.raises((TypeError, ValueError), match="jaxopt_pd"):
            jax.jit(function).lower(GRADS)


@pytest.mark.parametrize(
    ("tx", "reason"),
    [
        (optax.MultiSteps(optax.sgd(0.1), 2), "several steps"),
        (optax.chain(optax.apply_every(2), optax.sgd(0.1)), "several steps"),
        (optax.contrib.schedule_free_sgd(0.1), "did not touch"),
        (optax.adafactor(0.1), "mixes rows"),
        (optax.lbfgs(), "mixes rows"),
        (optax.sm3(0.1), "mixes rows"),
        (optax.contrib.galore(0.1, rank=2), "mixes rows"),
        (optax.stateless(lambda g, _: jnp.linalg.qr(g)[0]), "mixes rows"),
        (optax.experimental.aggregating.accumulate_avg_updates(2), "several steps"),
        (optax.contrib.mechanize(optax.sgd(1.0)), "did not touch"),
        (optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1)), "evaluates the loss"),
        (optax.scale_by_backtracking_linesearch(3), "evaluates the loss"),
        (optax.scale_by_zoom_linesearch(3), "evaluates the loss"),
        (with_key(lambda g, key: g + jax.random.normal(key, g.shape)), "noise"),
        (optax.flatten(optax.adam(0.1)), "not laid out"),
        (optax.clip_by_block_rms(1.0), "averages over rows"),
        (optax.add_noise(1.0, 0.5, KEY), "noise"),
        (optax.contrib.dpsgd(0.1, 1.0, 1.0, 0), "noise"),
        (jpd.dpsgd(0.1, 1.0, 1.0, KEY, expected_batch_size=4), "noise"),
        (jpd.lazy_dpsgd(0.1, 1.0, 1.0, KEY, expected_batch_size=4), "noise"),
    ],
)
def test_what_would_be_wrong_is_refused(tx, reason):
    with pytest.raises(ValueError, match=reason):
        apply(jpd.sparse(tx), GRADS, jpd.sparse(tx).init(TABLE), TABLE)


def test_gradients_or_state_of_another_table_are_refused():
    tx = jpd.rowwise_adagrad()
    with pytest.raises(ValueError, match="shape of its parameter"):
        tx.update(GRADS, tx.init(TABLE[:50]), TABLE[:50])
    with pytest.raises(ValueError, match="g2sum"):
        tx.update(GRADS, tx.init(TABLE[:50]), TABLE)
    with pytest.raises(ValueError, match=r"\(50,\).*\(200,\)"):
        tx.update(GRADS, tx.init(TABLE[:50]))


@pytest.mark.parametrize("tx", [jpd.rowwise_adagrad(), jpd.sparse(optax.adam(0.1))])
def test_state_of_params_with_other_names_is_refused(tx):
    state = tx.init({"a": TABLE, "c": TABLE})
    with pytest.raises(ValueError, match=r"has \[.*\.c'.*lacks \[.*\.b'"):
        tx.update({"a": GRADS, "b": GRADS}, state, {"a": TABLE, "b": TABLE})


@pytest.mark.parametrize(
    "tx",
    [
        optax.lamb(0.1),
        optax.lars(0.1),
        optax.fromage(0.1),
        optax.adaptive_grad_clip(0.01),
        optax.apply_if_finite(optax.scale_by_param_block_norm(), 1),
        optax.contrib.dog(),
        optax.contrib.prodigy(),
    ],
)
def test_a_norm_of_the_params_is_refused(tx):
    with pytest.raises(ValueError, match=r"norm of the params.*dense gradients"):
        apply(jpd.sparse(tx), GRADS, jpd.sparse(tx).init(TABLE), TABLE)


def assert_as_on_dense_gradients(tx, grads, params):
    def both(grads, params):
        ours = first_step(jpd.sparse(tx), grads, params)[0]
        return ours, first_step(tx, dense(grads), params)[0]

    assert_close(*((x[0][LISTED], x[1]) for x in in_jit(both, grads, params)))


def is_short(params):
    return jax.tree.map(lambda x: len(x) < 100, params)


@pytest.mark.parametrize(
    "make",
    [
        lambda mask: optax.adamw(0.1, weight_decay=0.5, mask=mask),
        lambda mask: optax.masked(optax.adam(0.1), mask),
        lambda mask: optax.masked(optax.scale(-0.1), mask),
    ],
)
def test_a_mask_that_goes_by_the_length_of_a_table_is_refused(make):
    params, grads = [TABLE, TABLE[:9]], [GRADS, TABLE[:9]]
    with pytest.raises(ValueError, match=r"mask=function\(params\)"):
        jit_first_step(jpd.sparse(make(is_short)), grads, params)
    assert_as_on_dense_gradients(make(is_short(params)), grads, params)


def test_a_mask_that_goes_by_rank_is_taken():
    by_rank = lambda params: jax.tree.map(lambda x: x.ndim > 1, params)
    stock, params = optax.adamw(0.1, weight_decay=0.5, mask=by_rank), [TABLE, TABLE[0]]
    assert_as_on_dense_gradients(stock, [GRADS, TABLE[1]], params)


def test_a_transformation_gets_only_the_keywords_that_it_takes():
    def update(grads, state, params=None, *, factor):
        return factor * grads, state

    strict = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    params, _ = apply(jpd.sparse(strict), GRADS, strict.init(TABLE), TABLE, factor=2.0)
    assert_close(params, TABLE + 2 * DENSE)
    tx = jpd.sparse(optax.chain(strict, jpd.ftrl(0.1)))
    with pytest.raises(TypeError, match=r"Give it \*\*extra_args"):
        apply(tx, GRADS, tx.init(TABLE), TABLE, factor=0.0)


@without_warnings
def test_a_norm_of_a_tower_beside_a_table_is_whole():
    groups = {"table": optax.adam(0.1), "tower": optax.lamb(0.1)}
    tx = jpd.sparse(optax.partition(groups, ["table", "tower"]))
    params, tower = [TABLE, TABLE], groups["tower"]
    gradient = TABLE**2
    gradient[50:] = 0  # as behind units that never fire
    ours = jit_first_step(tx, [GRADS, gradient], params)[0][1]
    assert_close(ours, jit_first_step(tower, gradient, TABLE)[0])


def test_state_is_matched_by_name_and_not_by_container():
    tx, wrapped = jpd.sparse_adam(), {"a": nnx.Param(TABLE)}
    expected = jit_apply(tx, {"a": GRADS}, tx.init({"a": TABLE}), {"a": TABLE})
    assert_identical(
        jit_apply(tx, {"a": GRADS}, tx.init(wrapped), {"a": TABLE}), expected
    )
    with pytest.raises(TypeError, match="into a target"):
        tx.update(GRADS, tx.init(TABLE)._asdict(), TABLE)
