import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jaxopt_pd import _random
from tests.helpers import assert_close, assert_identical

KEY = np.uint32([1, 2])


@given(st.lists(st.integers(0, 2**32 - 1), min_size=4, max_size=4))
def test_threefry_is_that_of_jax(words):
    key, counter = jnp.asarray(np.uint32(words)).reshape(2, 2)
    expected = jax.extend.random.threefry_2x32(key, counter)
    assert_identical(jnp.stack(_random.threefry(key, *counter)), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_draws_are_normal_into_the_tails(dtype):
    with jax.enable_x64(dtype == np.float64):
        draws = np.asarray(_random.normal(KEY, np.zeros((1000, 20, 50), dtype)))
    assert draws.dtype == dtype
    assert stats.kstest(draws.ravel(), "norm").pvalue > 0.01
    assert 40 < (abs(draws) > 4).sum() < 90  # 63 are expected.
    assert len(np.unique(draws)) > 0.9 * draws.size


def test_a_row_has_the_same_draw_in_any_batch():
    whole, ids = _random.normal(KEY, np.zeros((9, 2, 3))), jnp.array([[7, 0, 7]])
    assert_identical(_random.normal(KEY, np.zeros((1, 3, 2, 3)), ids), whole[ids])


def test_derived_keys_differ_from_each_other_and_from_jaxs():
    keys = [
        _random.derive(KEY, stream, counter, index)
        for stream in _random.Stream
        for counter in range(4)
        for index in range(4)
    ]
    keys += list(jax.random.split(KEY, 100))
    assert len(np.unique(keys, axis=0)) == len(keys)


@pytest.mark.parametrize(("dtype", "tol"), [("f4", 1e-6), ("f8", 1e-13)])
def test_each_chance_gives_its_quantile_out_to_nine_deviations(dtype, tol):
    bits = np.append(np.uint64(2 ** np.linspace(0, 61.999, 5000)), np.uint64(0))
    high, low = np.uint32(bits >> 31 << 1), np.uint32(bits % 2**31 << 1)
    with jax.enable_x64(dtype == "f8"):
        draws = [_random.normal_of(high | s, low, np.dtype(dtype)) for s in (1, 0)]
    expected = stats.norm.isf((bits + 0.5) / 2**63)
    assert expected.max() > 9
    assert_close(draws, [expected, -expected], tol)
