import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np

from jaxopt_pd._kernels import sorting
from tests.helpers import assert_close, draw_ids

totals = jax.jit(sorting.totals)


@hypothesis.given(st.sampled_from([1, 64, 65, 1025]), st.integers(0, 99), st.booleans())
def test_each_id_gets_its_sum_once_and_a_nan_stays_in_its_row(size, seed, is_sorted):
    ids = draw_ids(seed, size, 1 + seed)
    rows = np.random.default_rng(seed).normal(size=(size, 3)).astype(np.float32)
    rows[seed % size, 0] = np.nan
    order = np.argsort(ids).astype(np.int32) if is_sorted else None
    listed, sums = map(np.asarray, totals(ids, rows, order))
    assert sorted(listed[listed >= 0]) == sorted(set(ids[ids >= 0]))
    expected = [rows[ids == i].sum(0) for i in listed[listed >= 0]]
    assert_close(sums[listed >= 0], np.reshape(expected, (-1, 3)), 1e-4, equal_nan=True)
