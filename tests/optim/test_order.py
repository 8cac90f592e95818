"""A chain in the wrong order is refused, and one in the right order is not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_pd as jpd
from tests.helpers import apply, assert_close, in_jit

TABLE, IDS = jnp.ones((50, 2)), np.array([3, 7, 3])
AFTER_A_RULE = {
    "renorm_rows": jpd.renorm_rows(1.0),
    "average_weights": jpd.average_weights(0.5),
    "round_stochastically": jpd.round_stochastically(jax.random.key(0)),
}
RULE, DECAY = jpd.rowwise_adagrad(0.5), optax.add_decayed_weights(0.1)
CLIP = jpd.sparse(optax.clip(9.0))
each_grad = pytest.mark.parametrize("grad", [jpd.grad, jax.grad], ids=["rows", "dense"])


def step(tx, grad, table=TABLE):
    return apply(tx, grad(lambda t: t[IDS].sum())(table), tx.init(table), table)[0]


def trace(tx, grad):
    jax.eval_shape(lambda table: step(tx, grad, table), TABLE.astype(jnp.bfloat16))


@each_grad
@pytest.mark.parametrize("name", AFTER_A_RULE)
@pytest.mark.parametrize(
    "chain",
    [
        lambda early: optax.chain(early, RULE),
        lambda early: optax.chain(CLIP, early, CLIP, RULE),
        lambda early: optax.chain(CLIP, early, jpd.sparse(optax.adam(0.1))),
        lambda early: jpd.sparse(optax.chain(early, RULE)),
        lambda early: jpd.sparse(optax.chain(early, optax.sgd(lambda _: 0.1))),
    ],
)
def test_what_acts_on_a_step_cannot_come_before_the_rule(chain, name, grad):
    with pytest.raises(ValueError, match=rf"optax.chain\(optimizer, jaxopt_pd.{name}"):
        trace(chain(AFTER_A_RULE[name]), grad)


def test_nor_outside_jit_or_before_a_stock_optimizer_of_a_tower():
    with pytest.raises(ValueError, match="renorm_rows must come after"):
        step(optax.chain(AFTER_A_RULE["renorm_rows"], RULE), jax.grad)
    tx = optax.chain(AFTER_A_RULE["renorm_rows"], optax.adam(0.1))
    with pytest.raises(ValueError, match="renorm_rows must come after"):
        step(tx, lambda loss: jpd.grad(loss, tables=False))


@each_grad
@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(RULE, jpd.sparse(DECAY)),
        optax.chain(jpd.sparse(optax.adam(0.1)), CLIP, jpd.sparse(DECAY)),
        jpd.sparse(optax.chain(RULE, DECAY)),
        jpd.sparse(optax.chain(optax.sgd(0.1), DECAY, jpd.renorm_rows(1.0))),
    ],
)
def test_weight_decay_cannot_follow_the_rate(tx, grad):
    with pytest.raises(ValueError, match=r"makes the weights grow.*weight_decay="):
        trace(tx, grad)


@each_grad
@pytest.mark.parametrize(
    "wrap", [optax.chain, lambda *xs: jpd.sparse(optax.chain(*xs))]
)
def test_the_right_order_passes(wrap, grad):
    bounded = jpd.sparse_sgd(0.5, weight_decay=0.1, bounds=(-9.0, 9.0))
    trace(wrap(jpd.sparse(DECAY), bounded, *AFTER_A_RULE.values()), grad)
    trace(wrap(jpd.sparse(optax.adamw(0.1)), *reversed(AFTER_A_RULE.values())), grad)
    decoupled = wrap(jpd.sparse_sgd(0.25), jpd.sparse(optax.add_decayed_weights(-0.1)))
    table = in_jit(lambda table: step(decoupled, grad, table), TABLE)
    assert_close(table[IDS, 0], np.array([0.4, 0.65, 0.4]))
