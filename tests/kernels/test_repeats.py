import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxopt_pd._kernels import repeats, sorting
from tests.helpers import draw_ids, in_jit


@pytest.mark.parametrize(
    "method",
    [sorting.by_comparison, lambda x: sorting.by_sorting(x)[0], repeats.by_hashing],
    ids=["comparison", "sorting", "election"],
)
@given(
    st.integers(0, 10**6), st.sampled_from([1, 300]), st.sampled_from([5, 2**31 - 2])
)
def test_each_way_to_merge_finds_the_first_position(method, seed, size, num_rows):
    ids = draw_ids(seed, size, num_rows)
    _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
    found = in_jit(method, ids)
    np.testing.assert_array_equal(found[ids >= 0], first[inverse][ids >= 0])


@pytest.mark.parametrize("stride", [1, 2**10, 2**18, 46368])
def test_election_settles_regular_ids(stride):
    ids = np.tile(np.arange(4000, dtype=np.int32) * stride, 2)
    np.testing.assert_array_equal(
        repeats.find_repeats(ids, 2**31 - 2).first, np.arange(8000) % 4000
    )


@given(st.integers(0, 10**6))
def test_lists_searched_together_keep_their_own_tables(seed):
    lists = [
        (draw_ids(seed + i, 100, 60), num_rows)
        for i, num_rows in enumerate((9, 50, 70, 200))
    ]
    for (ids, num_rows), found in zip(
        lists,
        repeats.find_repeats_in_each(dict(enumerate(lists))).values(),
        strict=True,
    ):
        first = [list(ids).index(i) if 0 <= i < num_rows else -1 for i in ids]
        assert found.first.tolist() == first
        assert found.distinct.tolist() == [
            i if first[n] == n else -1 for n, i in enumerate(ids)
        ]
