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
    dense,
    draw_ids,
    first_step,
    in_jit,
    jit_first_step,
)

KEY, ROWS = jax.random.key(0), 2000
MASK = np.arange(ROWS) % 3 == 0
PARAMS = {name: np.ones((ROWS, 32), np.float32) for name in ("table", "other")}
IDS = draw_ids(0, 640, ROWS).reshape(64, 10)


def loss(params, ids, other_ids):
    a = jpd.lookup(params["table"], ids, combiner="sum")
    return (a + jpd.lookup(params["other"], other_ids, combiner="sum")).sum()


CLIPPED_ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1, 0.5))
rows_of = jax.jit(jpd.grad(loss))


@pytest.mark.parametrize(
    ("rule", "grad"),
    [
        (jpd.sparse(CLIPPED_ADAMW), jpd.grad),
        (jpd.ftrl(0.1, warm_start=False), jpd.grad),
        (jpd.rowwise_adagrad(), jax.grad),
    ],
    ids=["adamw", "ftrl", "dense"],
)
def test_a_frozen_row_is_as_if_not_listed(rule, grad):
    tx = optax.chain(jpd.freeze_rows({"table": MASK, "other": None}), rule)
    step = lambda params, ids: first_step(tx, grad(loss)(params, ids, ids), params)
    params, (_, state) = in_jit(step, PARAMS, IDS)
    grads = rows_of(PARAMS, np.where(MASK[IDS], -1, IDS), IDS)
    assert_close((params, state), jit_first_step(rule, grads, PARAMS))
    assert_identical(params["table"][MASK], PARAMS["table"][MASK])
    assert (params["other"][MASK] != 1).any()


def test_one_mask_serves_a_subtree_a_group_and_merged_rows():
    freeze = jpd.freeze_rows(jnp.asarray(MASK))
    by_name = jpd.freeze_rows(dict.fromkeys(PARAMS, MASK))
    ways = (
        freeze,
        optax.chain(jpd.sparse(optax.identity()), freeze),
        jpd.partition({0: by_name, 1: by_name}, {"table": 0, "other": 1}),
    )

    def updates(params, ids):
        grads = jpd.grad(loss)(params, ids, ids)
        return [dense(tx.update(grads, tx.init(params), params)[0]) for tx in ways]

    counts = np.bincount(IDS[IDS >= 0], minlength=ROWS)
    expected = np.outer(counts * ~MASK, np.ones(32))
    assert_close(in_jit(updates, PARAMS, IDS), [dict.fromkeys(PARAMS, expected)] * 3)


def test_in_a_private_run_frozen_rows_take_no_noise_and_no_clip():
    def one(table, i):
        rows, frozen = table[i], jnp.array([True, False])[i]
        return jnp.where(frozen, jax.lax.stop_gradient(rows), rows).sum()

    table, freeze = jnp.zeros(2), jpd.freeze_rows([True, False])
    grad = lambda t: jpd.per_example_grad(one)(t, np.array([[0, 0, 0, 1]]), mask=None)
    private = jpd.privatize(1.0, 1e-3, KEY, expected_batch_size=1)
    tx = optax.chain(private, freeze, optax.sgd(1.0))
    new = in_jit(lambda t: first_step(tx, grad(t), t)[0], table)
    assert new[0] == 0
    assert abs(new[1] + 1) < 0.01
    with pytest.raises(TypeError, match="after privatize"):
        jax.eval_shape(lambda t: freeze.update(grad(t), freeze.init(t)), table)


def test_bad_input():
    grads = rows_of(PARAMS, IDS, IDS)
    with pytest.raises(TypeError, match=r"masks\['table'\] must be .* got int64"):
        jpd.freeze_rows({"table": np.array([1, 5])})
    with pytest.raises(TypeError, match=r"optax\.freeze takes whole leaves"):
        jpd.freeze_rows({"table": True})
    with pytest.raises(ValueError, match=r"each row of grads\['table'\].*got 9"):
        jpd.freeze_rows({"table": MASK[:9]}).update(grads, ())
    with pytest.raises(ValueError, match="an entry for 'tabel', which is not among"):
        jpd.freeze_rows({"tabel": MASK}).update(grads, ())
    with pytest.raises(ValueError, match="Chain it before sparse"):
        jpd.sparse(jpd.freeze_rows(MASK)).init(PARAMS)


@pytest.mark.parametrize(("grad", "clips"), [(jpd.grad, True), (jax.grad, False)])
def test_frozen_rows_of_a_show_click_table_never_change(grad, clips):
    # Row 0 is pretrained and never shown, row 1 empty and often shown, row 2 trains.
    table = jpd.FeatureTable.zeros(4, 2)
    table = jax.tree.map(lambda x: x.at[0].set(1), table)
    clip = [jpd.sparse(optax.clip_by_global_norm(1.0))] * clips
    freeze = jpd.freeze_rows([True, True, False, False])
    tx = optax.chain(freeze, *clip, jpd.ctr_optimizer(KEY, threshold=1.0))
    seen = jpd.Impressions([1, 2], clicks=[1, 1])

    @jax.jit
    def step(params, state):
        grads = grad(lambda t: t.weight[seen.ids].sum() + t.embedding[seen.ids].sum())
        return apply(tx, grads(params), state, params, impressions=seen)

    params, state = step(*step(table, tx.init(table)))
    assert params.embedding[2].all()
    for _ in range(4):
        params, state = jpd.shrink(tx, params, state, max_unseen=2)
    assert_identical(params, table)
