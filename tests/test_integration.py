"""Each library's own training loop, against the same loop on dense gradients."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax.training.train_state import TrainState

import jaxopt_pd as jpd
from tests.helpers import apply, assert_close, assert_identical, is_rows

KEY = jax.random.key(0)
BATCHES = np.random.default_rng(0).integers(0, 30, (3, 8))
MODEL = nn.Sequential([nn.Embed(500, 4), nn.Dense(2)])
init = jax.jit(MODEL.init)


def error(outputs):
    return ((outputs - 1) ** 2).sum()


def loss(params, ids):
    return error(MODEL.apply(params, ids))


def checked(grads):
    assert any(map(is_rows, jax.tree.leaves(grads, is_leaf=is_rows)))
    return grads


def train(step, carry):
    for ids in BATCHES:
        carry = step(carry, ids)
    return carry


def test_train_state_and_orbax(tmp_path):
    params = init(KEY, BATCHES[0])
    start = TrainState.create(apply_fn=MODEL.apply, params=params, tx=jpd.sparse_adam())
    ours = jax.jit(
        lambda s, ids: s.apply_gradients(grads=checked(jpd.grad(loss)(s.params, ids)))
    )
    theirs = jax.jit(lambda s, i: s.apply_gradients(grads=jax.grad(loss)(s.params, i)))
    state = train(ours, start)
    assert_close(state, train(theirs, start))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", start)
    assert_identical(train(ours, restored), train(ours, state))


def test_equinox_filtered_update():
    layers = eqx.nn.Embedding(500, 4, key=KEY), eqx.nn.Lambda(jnp.tanh)
    model = eqx.nn.Sequential([*layers, eqx.nn.Linear(4, 2, key=KEY)])
    tx, model_loss = jpd.ftrl(0.1, beta=1.0), lambda m, i: error(jax.vmap(m)(i))

    @eqx.filter_jit
    def ours(carry, ids):
        params, static = eqx.partition(carry[0], eqx.is_inexact_array)
        grads = jpd.grad(lambda p: model_loss(eqx.combine(p, static), ids))(params)
        params, state = apply(tx, checked(grads), carry[1], params)
        return eqx.combine(params, static), state

    @eqx.filter_jit
    def theirs(carry, ids):
        grads = eqx.filter_grad(model_loss)(carry[0], ids)
        updates, state = tx.update(grads, carry[1], eqx.filter(carry[0], eqx.is_array))
        return eqx.apply_updates(carry[0], updates), state

    start = model, tx.init(eqx.filter(model, eqx.is_array))
    results = (eqx.filter(train(step, start), eqx.is_array) for step in (ours, theirs))
    assert_close(*results)


def test_tables_and_an_adamw_tower_under_one_global_clip():
    params = init(KEY, BATCHES[0])
    labels = jax.tree.map(lambda x: "table" if len(x) == 500 else "tower", params)
    clip = optax.clip_by_global_norm(0.5)

    def run(clip, table_rule, grad):
        groups = {"table": table_rule, "tower": optax.adamw(0.01, weight_decay=0.1)}
        tx = optax.chain(clip, optax.partition(groups, labels))
        step = jax.jit(lambda c, ids: apply(tx, grad(loss)(c[0], ids), c[1], c[0]))
        return train(step, (params, tx.init(params)))[0]

    ours = run(jpd.sparse(clip), jpd.sparse_sgd(0.1), jpd.grad)
    assert_close(ours, run(clip, optax.sgd(0.1), jax.grad))
