import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxopt_pd import _kernels
from tests.helpers import assert_close, draw_ids

ROWS, BAGS = 900, 31


@jax.jit
def sums(ids, pooled):
    blank = np.zeros((ROWS, pooled.vectors.shape[1]), np.float32)
    formula = lambda _, sums, *__: ([_kernels.Plus(sums)], None)
    distinct, new, _ = _kernels.update_rows(
        formula, ids, pooled, [blank], num_rows=ROWS
    )
    return _kernels.add_terms(jax.numpy.asarray(blank), ids, pooled), *new, distinct


@pytest.mark.parametrize(("length", "width"), [(5, 3), (517, 37)])
@given(st.integers(0, 10**6))
def test_pooled_rows_sum_as_in_numpy(length, width, seed):
    rng, ids = np.random.default_rng(seed), draw_ids(seed, length, ROWS + 9)
    weights, vectors = (
        rng.normal(size=s).astype("f4") for s in (length, (BAGS, width))
    )
    sources, real = rng.integers(0, BAGS, length, np.int32), (ids >= 0) & (ids < ROWS)
    weights[~real] = np.nan
    expected = np.zeros((ROWS, width))
    np.add.at(expected, ids[real], (weights[:, None] * vectors[sources])[real])
    pooled = _kernels.Pooled(sources, weights, vectors)
    *tables, distinct = jax.device_get(sums(ids, pooled))
    assert_close(tables, [expected] * 2, 1e-4)
    assert sorted(distinct[distinct != -1]) == sorted(set(ids[real]))
