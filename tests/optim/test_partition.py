import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxopt_pd as jpd
from tests.helpers import assert_identical, dense, in_jit

PARAMS = {"table": jnp.ones((200, 2)), "tower": jnp.ones(2)}
GRADS = {"table": jpd.SparseRows([3, 3], jnp.ones((2, 2)), 200), "tower": jnp.ones(2)}
GROUPS = {"rows": jpd.rowwise_adagrad(), "dense": optax.adam(0.1)}


def by_size(params):
    return jax.tree.map(lambda w: "rows" if len(w) > 100 else "dense", params)


@pytest.mark.parametrize(
    ("labels", "params"),
    [(by_size, PARAMS), (by_size, None), (by_size(PARAMS), PARAMS)],
    ids=["function", "no params", "tree"],
)
def test_it_is_optaxs_partition_of_the_labels_of_params(labels, params):
    ours = jpd.partition(GROUPS, labels)
    theirs = optax.partition(GROUPS, {"table": "rows", "tower": "dense"})
    state = theirs.init(PARAMS)
    assert jax.tree.structure(ours.init(PARAMS)) == jax.tree.structure(state)
    results = (dense(jax.jit(x.update)(GRADS, state, params)) for x in (ours, theirs))
    assert_identical(*results)


def test_a_callable_module_of_labels_is_a_tree():
    model = eqx.nn.Embedding(weight=PARAMS["table"])
    tx, grads = jpd.partition(GROUPS, by_size(model)), jpd.grad(lambda m, i: m(i).sum())
    state = in_jit(lambda m, i: tx.update(grads(m, i), tx.init(m), m)[1], model, 3)
    assert state.inner_states["rows"].inner_state.g2sum.weight[3] == 1


def test_the_error_of_optaxs_own_names_it():
    tx = optax.partition(GROUPS, lambda p: jax.tree.map(lambda _: "rows", p))
    with pytest.raises(Exception, match=r"jaxopt_pd\.partition"):
        tx.update(GRADS, tx.init(PARAMS), PARAMS)
