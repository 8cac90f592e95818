import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_pd as jpd
from tests.helpers import assert_close, assert_identical, draw_ids


@functools.partial(jax.jit, static_argnums=2)
def merged_and_summed(ids, values, num_rows):
    rows = jpd.SparseRows(ids, values, num_rows)
    merged, zeros = rows.merge(), np.zeros((num_rows, 2), np.float32)
    return merged.ids, [rows.to_dense(), merged.to_dense(), zeros + rows]


@pytest.mark.parametrize(
    ("size", "num_rows"), [(0, 3), (9, 5000), (200, 3), (200, 5000)]
)
@given(st.integers(0, 10**6))
def test_merging_equals_numpy(size, num_rows, seed):
    ids = draw_ids(seed, size, num_rows + 1)
    values = np.random.default_rng(seed).normal(size=(size, 2)).astype(np.float32)
    real = (ids >= 0) & (ids < num_rows)
    values[~real] = np.nan
    expected = np.zeros((num_rows, 2))
    np.add.at(expected, ids[real], values[real])
    listed, results = jax.device_get(merged_and_summed(ids, values, num_rows))
    assert sorted(listed[listed >= 0]) == sorted(set(ids[real]))
    assert_close(results, [expected] * 3)


def test_arithmetic():
    a, b = jpd.SparseRows([0, 2], [1.0, 2.0], 3), jpd.SparseRows([2], [4.0], 3)
    assert (2 * a + b / 4 - a).to_dense().tolist() == [1, 0, 3]
    assert sum([a, b]).to_dense().tolist() == [1, 0, 6]
    assert (jnp.ones(3) - a * jnp.float32(2)).tolist() == [-1, 1, -3]
    with pytest.raises(ValueError, match="same shape"):
        a + jpd.SparseRows([2], [4.0], 4)
    with pytest.raises(TypeError, match="scalar"):
        a * jnp.ones(2)


def test_many_repeats_do_not_stall_in_bfloat16():
    rows = jpd.SparseRows(np.zeros(1000, int), jnp.ones(1000, jnp.bfloat16), 2000)
    table = jnp.zeros(2000, jnp.bfloat16).at[1].set(-0.0)
    assert rows.merge().values[0] == rows.to_dense()[0] == 1000
    assert_identical(optax.apply_updates(table, rows), table.at[0].set(1000))


@pytest.mark.parametrize(
    ("ids", "num_rows", "message"),
    [
        (np.array([2**32 + 1]), 5, "hash_ids"),
        ([-(2**40)], 5, "hash_ids"),
        (np.array([2**31], np.uint32), 5, "hash_ids"),
        ([1.0], 5, "ids must be integers"),
        ([True], 5, "ids must be integers"),
        ([1], 2**31, "num_rows must be at most"),
        ([1], 0, "num_rows must be at least"),
        ([1, 2], 5, "one row per id"),
    ],
)
def test_bad_rows_are_refused(ids, num_rows, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jpd.SparseRows(ids, [1.0], num_rows)


def test_traced_64_bit_ids_are_padding_and_do_not_wrap():
    with jax.enable_x64():
        rows = jax.jit(lambda ids: jpd.SparseRows(ids, jnp.ones(2), 3))
        assert rows(np.array([2**32 + 1, 2])).to_dense().tolist() == [0, 0, 1]


def test_a_stack_is_not_taken_for_one_gradient():
    stack = jax.vmap(lambda i: jpd.SparseRows(i, jnp.ones(2), 3))(jnp.eye(2, dtype=int))
    assert jax.vmap(jpd.SparseRows.to_dense)(stack).tolist() == [[1, 1, 0]] * 2
    with pytest.raises(ValueError, match="stack"):
        stack.to_dense()
