import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_pd as jpd
from tests.helpers import assert_close, draw_ids, in_jit, normal, temp_bytes


def test_repeats_are_summed_and_padding_is_left_out():
    rows = jpd.SparseRows([0, 0, -1, 5], jnp.array([3.0, 3.0, np.nan, 9.0]), 5)
    assert jpd.global_norm(rows) == 6
    assert jpd.global_norm({"rows": rows, "dense": jnp.array([8j]), "none": None}) == 10
    assert jpd.global_norm({}) == 0


@pytest.mark.parametrize(
    ("num_rows", "dtype"), [(20, jnp.bfloat16), (5000, jnp.float32)]
)
def test_it_is_the_norm_of_the_dense_gradient_of_bags(num_rows, dtype):
    ids = draw_ids(0, 128 * 10, num_rows).reshape(128, 10)
    table = normal(0, num_rows, 32).astype(dtype)
    loss = lambda t: jnp.sin(jpd.lookup(t, ids, combiner="mean")).sum()
    norm = jax.jit(lambda t: jpd.global_norm(jpd.grad(loss)(t)))(table)
    expected = np.linalg.norm(in_jit(jax.grad(loss), table.astype(np.float32)))
    assert norm.dtype == jnp.float32
    assert_close(norm, expected, 2e-5 if dtype == jnp.float32 else 1e-2)


@pytest.mark.optimized
@pytest.mark.parametrize("tx", [jpd.sparse_adam(), jpd.ftrl(0.1)], ids=["adds", "sets"])
def test_norms_of_gradients_and_updates_take_the_memory_of_the_batch(tx):
    def step(table, state, ids):
        grads = jpd.grad(lambda t: jnp.sin(t[ids]).sum())(table)
        updates, state = tx.update(grads, state, table)
        norms = jpd.global_norm(grads), jpd.global_norm(updates)
        return optax.apply_updates(table, updates), state, norms

    table = jax.ShapeDtypeStruct((10**6, 8), jnp.float32)
    assert (
        temp_bytes(step, table, jax.eval_shape(tx.init, table), np.arange(64)) < 10**5
    )


def test_errors_name_the_way_that_works():
    table = jnp.ones((9, 2))
    grads = jpd.SparseRows([1], jnp.ones((1, 2)), 9)
    with pytest.raises(TypeError, match=r"jaxopt_pd\.global_norm"):
        jax.jit(optax.tree.norm)(grads)
    with pytest.raises(NotImplementedError, match="real"):  # as pitfalls.md quotes it
        optax.tree.norm(grads)
    tx = optax.MultiSteps(jpd.sparse_sgd(), 2)
    with pytest.raises(Exception, match="microbatches="):
        tx.update(grads, tx.init(table), table)
    with pytest.raises(ValueError, match="microbatches="):
        jpd.sparse(tx).init(table)
    grad = jpd.per_example_grad(lambda t, i: t[i].sum())
    with pytest.raises(TypeError, match="tree must be an array or a SparseRows"):
        jax.eval_shape(
            lambda t: jpd.global_norm(grad(t, np.arange(3), mask=None)), table
        )
