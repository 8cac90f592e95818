import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_pd as jpd
from tests.helpers import apply, assert_close, assert_identical, draw_ids, jit_apply

KEY, ROWS = jax.random.key(0), 2000
MASK = np.arange(ROWS) % 3 == 0
PARAMS = {"table": jnp.ones((ROWS, 32)), "other": jnp.ones((ROWS, 32))}
IDS = draw_ids(0, 640, ROWS).reshape(64, 10)


def loss(params, ids, other_ids):
    a = jpd.lookup(params["table"], ids, combiner="sum")
    return (a + jpd.lookup(params["other"], other_ids, combiner="sum")).sum()


@pytest.mark.parametrize("grad", [jpd.grad, jax.grad], ids=["sparse", "dense"])
@pytest.mark.parametrize(
    "rule",
    [
        jpd.sparse(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1, 0.5))),
        jpd.ftrl(0.1, warm_start=False),
        jpd.rowwise_adagrad(),
    ],
    ids=["adamw", "ftrl", "rowwise"],
)
def test_a_frozen_row_is_as_if_not_listed(rule, grad):
    tx = optax.chain(jpd.freeze_rows({"table": MASK, "other": None}), rule)

    @jax.jit
    def step(ids):
        grads = grad(lambda p: loss(p, ids, ids))(PARAMS)
        return apply(tx, grads, tx.init(PARAMS), PARAMS)

    params, (_, state) = step(IDS)
    grads = jpd.grad(loss)(PARAMS, np.where(MASK[IDS], -1, IDS), IDS)
    assert_close((params, state), jit_apply(rule, grads, rule.init(PARAMS), PARAMS))
    assert_identical(params["table"][MASK], PARAMS["table"][MASK])
    assert (params["other"][MASK] != 1).any()


def test_one_mask_serves_a_subtree_a_group_and_merged_rows():
    grads = jpd.grad(loss)(PARAMS, IDS, IDS)
    freeze = jpd.freeze_rows(jnp.array(MASK))
    by_name = jpd.freeze_rows(dict.fromkeys(PARAMS, MASK))
    for first in (
        freeze,
        optax.chain(jpd.sparse(optax.identity()), freeze),
        jpd.partition({0: by_name, 1: by_name}, {"table": 0, "other": 1}),
    ):
        updates, _ = first.update(grads, first.init(PARAMS), PARAMS)
        for name in PARAMS:
            expected = grads[name].to_dense() * ~MASK[:, None]
            assert_close(updates[name].to_dense(), expected)


def test_in_a_private_run_frozen_rows_take_no_noise_and_no_clip():
    def one(table, i):
        rows, frozen = table[i], jnp.array([True, False])[i]
        return jnp.where(frozen, jax.lax.stop_gradient(rows), rows).sum()

    table, freeze = jnp.zeros(2), jpd.freeze_rows([True, False])
    grads = jpd.per_example_grad(one)(table, np.array([[0, 0, 0, 1]]), mask=None)
    private = jpd.privatize(1.0, 1e-3, KEY, expected_batch_size=1)
    tx = optax.chain(private, freeze, optax.sgd(1.0))
    new, _ = apply(tx, grads, tx.init(table), table)
    assert new[0] == 0
    assert abs(new[1] + 1) < 0.01
    with pytest.raises(TypeError, match="after privatize"):
        freeze.update(grads, freeze.init(table))


def test_bad_input():
    grads = jpd.grad(loss)(PARAMS, IDS, IDS)
    with pytest.raises(TypeError, match=r"masks\['table'\] must be .* got int64"):
        jpd.freeze_rows({"table": np.array([1, 5])})
    with pytest.raises(TypeError, match=r"optax\.freeze takes whole leaves"):
        jpd.freeze_rows({"table": True})
    with pytest.raises(ValueError, match=r"each row of grads\['table'\].*got 9"):
        jpd.freeze_rows({"table": MASK[:9]}).update(grads, ())
    with pytest.raises(ValueError, match="a mask for tabel, which is not among"):
        jpd.freeze_rows({"tabel": MASK}).update(grads, ())
    with pytest.raises(ValueError, match="Chain it before sparse"):
        jpd.sparse(jpd.freeze_rows(MASK)).init(PARAMS)


@pytest.mark.parametrize("grad", [jpd.grad, jax.grad])
@pytest.mark.parametrize("clips", [False, True])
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
