import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jaxopt_pd import _random
from jaxopt_pd.privacy import _noise
from tests.helpers import assert_close, assert_identical, compile_for_a_cpu

pytestmark = pytest.mark.optimized

KEY = np.uint32([1, 2])


@given(st.lists(st.integers(0, 2**32 - 1), min_size=4, max_size=4))
def test_threefry_is_that_of_jax(words):
    key, counter = np.uint32(words).reshape(2, 2)
    expected = jax.extend.random.threefry_2x32(key, counter)
    assert_identical(np.stack(jax.jit(_random.threefry)(key, *counter)), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_draws_are_normal_into_the_tails(dtype):
    with jax.enable_x64(dtype == np.float64):
        draws = np.asarray(_noise.normal(KEY, np.zeros((1000, 20, 50), dtype)))
    assert draws.dtype == dtype
    assert stats.kstest(draws.ravel(), "norm").pvalue > 0.01
    assert 40 < (abs(draws) > 4).sum() < 90  # 63 are expected.
    assert len(np.unique(draws)) > 0.9 * draws.size


def test_a_row_has_the_same_draw_in_any_batch():
    whole, ids = _noise.normal(KEY, np.zeros((9, 2, 3))), jnp.array([[7, 0, 7]])
    assert_identical(_noise.normal(KEY, np.zeros((1, 3, 2, 3)), ids), whole[ids])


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
        draws = [_noise.normal_of(high | s, low, np.dtype(dtype)) for s in (1, 0)]
    expected = stats.norm.isf((bits + 0.5) / 2**63)
    assert expected.max() > 9
    assert_close(draws, [expected, -expected], tol)


SECRET = np.frombuffer(bytes(range(32)), "<u4")


@pytest.mark.parametrize("library", [np, jnp])
@pytest.mark.parametrize(
    ("key", "counter", "nonce", "start"),
    [  # RFC 8439: section 2.3.2, and vectors 1 and 2 of appendix A.1
        (
            SECRET,
            1,
            "000000090000004a00000000",
            "10f1e7e4d13b5915500fdd1fa32071c4c7d1f4c733c068030422aa9ac3d46c4e"
            "d2826446079faa0914c2d705d98b02a2b5129cd1de164eb9cbd083e8a2503c4e",
        ),
        (0 * SECRET, 0, "00" * 12, "76b8e0ada0f13d90405d6ae55386bd28"),
        (0 * SECRET, 1, "00" * 12, "9f07e7be5551387a98ba977c732d080d"),
    ],
)
def test_chacha20_gives_the_blocks_of_its_rfc(library, key, counter, nonce, start):
    first, *rest = np.frombuffer(bytes.fromhex(nonce), "<u4")
    derived, counters = library.asarray(np.append(key, rest)), np.uint32([counter])
    block = _random.block if library is np else jax.jit(_random.block)
    words = block(derived, library.asarray(counters), first)
    assert np.array(words, "<u4").tobytes().hex().startswith(start)


@pytest.mark.parametrize("shape", [(), (1001, 3), (2**20 + 5,), (33_000, 3, 11)])
def test_secret_draws_are_normal_and_each_is_its_own(shape):
    keys = [_random.derive(SECRET, _random.Stream.NOISE, step) for step in (0, 1)]
    draws = np.stack([_noise.normal(key, np.zeros(shape, "f4")) for key in keys])
    assert draws.shape[1:] == shape
    assert stats.kstest(draws.ravel(), "norm").pvalue > 0.01
    assert len(np.unique(draws)) > 0.9 * draws.size
    if len(shape) > 1:
        columns = np.hstack([*draws[:, 1:], *draws[:, :-1]]).reshape(shape[0] - 1, -1)
        assert_close(np.cov(columns.T), np.eye(columns.shape[1]), 0, atol=0.15)


def ciphers_draws(key, rows, width):
    """The normal quantiles of each row's blocks, in NumPy."""
    counters = np.arange(-(-width // 8), dtype=np.uint32)
    words = _random.block(np.asarray(key), counters[None], np.uint32(rows)[:, None])
    high, low = (np.stack(words[i::2], -1).reshape(len(rows), -1) for i in (0, 1))
    chance = ((high >> 1) * 2.0**31 + (low >> 1) + 0.5) / 2**63
    return (np.where(high & 1, 1, -1) * stats.norm.isf(chance))[:, :width]


def test_secret_draws_are_the_quantiles_of_the_cipher_by_row():
    key, ids = _random.derive(SECRET, _random.Stream.READ, 5, 2), np.int32([[7, 0, 7]])
    assert key.tolist() == [*SECRET, 4 << 24 | 2, 5]
    expected = ciphers_draws(key, ids[0], 11)
    assert_close(_noise.normal(key, np.zeros((1, 3, 11), "f4"), ids)[0], expected)


@pytest.mark.parametrize("axis_type", list(jax.sharding.AxisType)[:2], ids=str)
def test_each_device_draws_its_own_rows_of_a_large_secret_noise(axis_type):
    key = _random.derive(SECRET, _random.Stream.NOISE)
    table, key = np.zeros((2**15, 40), "f4"), np.asarray(key)
    noised = jax.jit(lambda table: table + _noise.normal(key, table))
    expected = ciphers_draws(key, np.arange(2**15), 40)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (axis_type,))):
        split = jax.device_put(table, jax.P("d"))
        assert "32768" not in noised.lower(split).compile().as_text().replace(
            "32768]}", ""
        )
        assert_close(noised(split), expected)


@pytest.mark.parametrize("kernels", [True, False])
def test_each_way_draws_the_ciphers_noise_for_leaves_of_any_size(kernels):
    key = np.asarray(_random.derive(SECRET, _random.Stream.NOISE))
    leaves = [np.zeros(size, "f4") for size in (1, 129, 4100)]
    ids = np.zeros(2100, np.int32)
    draw = lambda key: (
        [_noise.normal(key, x, scale=2) for x in leaves],
        _noise.normal(key, np.zeros((len(ids), 3), "f4"), ids),
    )
    actual = compile_for_a_cpu(draw, key, kernels=kernels)(key)
    draws = ciphers_draws(key, np.arange(33), 128).ravel()
    assert_close(
        actual,
        ([2 * draws[: x.size] for x in leaves], np.tile(draws[:3], (len(ids), 1))),
    )
