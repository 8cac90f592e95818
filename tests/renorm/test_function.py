import decimal
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import P

import jaxopt_pd as jpd
from tests.helpers import assert_close, assert_identical, load, normal, recordings

ORDERS = [0.5, 1, 2, 2.5, np.inf]
ANY_SEED = st.integers(0, 10**6)


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def value_and_vjp(function, x, p, axis, max_norm, dy):
    y, backward = jax.vjp(lambda x, m: function(x, p, axis, m), x, max_norm)
    return y, *backward(dy)


def both_ways(x, p, axis, max_norm, dy, function=jpd.renorm):
    dy = np.asarray(dy, x.dtype)
    return jax.device_get(value_and_vjp(function, x, p, axis, max_norm, dy))


def plain(x, p, axis, max_norm, xp=jnp):
    others = tuple(i for i in range(x.ndim) if i != axis % x.ndim)
    if p == np.inf:
        norm = abs(x).max(others, keepdims=True)
    else:
        norm = (abs(x) ** p).sum(others, keepdims=True) ** (1 / p)
    return x * xp.minimum(1, max_norm / norm)


def exact(x, p, max_norm, dy):
    """One clipped slice and its gradient, in numbers that cannot overflow."""
    x, dy = ([decimal.Decimal(float(v)) for v in values] for values in (x, dy))
    p, limit = decimal.Decimal(p), decimal.Decimal(float(max_norm))
    total = sum(abs(v) ** p for v in x)
    factor = limit / total ** (1 / p)
    along = sum(v * g for v, g in zip(x, dy, strict=True))
    slopes = [(abs(v) ** (p - 1)).copy_sign(v) for v in x]
    dx = [factor * (g - along * s / total) for g, s in zip(dy, slopes, strict=True)]
    return np.float64([factor * v for v in x]), np.float64(dx)


@pytest.mark.optimized
@pytest.mark.parametrize("name", recordings("renorm_*"))
def test_reference(name):
    r, is_double = load(name), name.endswith("f64")
    with jax.enable_x64(is_double):
        settings = r["hp_p"], r["hp_axis"], r["hp_max_norm"]
        y, dx, _ = both_ways(r["in_x"], *settings, r["in_dy"])
    assert y.dtype == dx.dtype == r["in_x"].dtype
    assert np.isfinite(dx).all()
    compared = np.isfinite(r["out_dx"])
    if "edge" in name:  # Slices 2 and 5 are on the kink.
        np.moveaxis(compared, r["hp_axis"], 0)[[2, 5]] = False
    expected = r["out_y"], r["out_dx"][compared]
    assert_close((y, dx[compared]), expected, 1e-7 if is_double else 2e-5)


@pytest.mark.parametrize(
    ("p", "axis"), [(0.5, 0), (1, -2), (2, 0), (2.5, -2), (np.inf, -2)]
)
@given(ANY_SEED, st.floats(0.1, 20))
def test_it_agrees_with_autodiff_and_finite_differences(p, axis, seed, max_norm):
    x, dy, direction = np.random.default_rng(seed).normal(size=(3, 2, 3, 4))
    x += np.sign(x) / 10
    with jax.enable_x64():
        y, dx, dm = both_ways(x, p, axis, max_norm, dy)
        assert_close((y, dx, dm), both_ways(x, p, axis, max_norm, dy, plain), 1e-10)
    moved = [plain(x + h * direction, p, axis, max_norm + h, np) for h in (1e-7, -1e-7)]
    slope = ((moved[0] - moved[1]) * dy).sum() / 2e-7
    assert_close((dx * direction).sum() + dm, slope, 1e-5)


@pytest.mark.parametrize("p", ORDERS)
@given(ANY_SEED, st.integers(-30, 37), st.integers(-25, 25))
def test_no_slice_ends_above_the_limit(p, seed, size, limit):
    x = np.float32(np.random.default_rng(seed).normal(size=(5, 7)) * 10.0**size)
    y = np.float64(jpd.renorm(x, p, 0, 10.0**limit))
    before, after = (np.linalg.norm(v, p, axis=1) for v in (np.float64(x), y))
    assert_close(after, np.minimum(before, 10.0**limit), 2e-5, atol=0)


# Sizes of entries, each with its limit.
EXTREMES = {
    jnp.float32: [
        (1e20, 1.0),
        (1e15, 1.0),
        (8e37, 1e5),
        (1e-14, 1e-14),
        (1e-30, 1e-31),
    ],
    jnp.float16: [(1e4, 1e3), (1e-3, 1e-3)],
    jnp.bfloat16: [(1e25, 1.0)],
    jnp.float64: [(1e200, 1.0)],
}


@pytest.mark.parametrize(
    ("dtype", "p"),
    [
        *((jnp.float32, p) for p in (0.5, 1, 2, 2.5, 40)),
        (jnp.float16, 2),
        (jnp.float16, 40),
        (jnp.bfloat16, 2.5),
        (jnp.float64, 2),
    ],
)
def test_powers_that_overflow_or_underflow(dtype, p):
    tol = max(2e-5, float(jnp.finfo(dtype).eps))
    for size, max_norm in EXTREMES[dtype]:
        x = np.array([[3 * size, -4 * size]] * 3, dtype)
        with jax.enable_x64(dtype == jnp.float64):
            y, dx, _ = both_ways(x, p, 0, max_norm, [[1, 2]] * 3)
        assert y.dtype == dx.dtype == dtype
        assert_close((y[0], dx[0]), exact(x[0], p, max_norm, [1, 2]), tol, atol=0)


@pytest.mark.parametrize("p", ORDERS)
def test_zeros(p):
    x, dy = np.float32([[0.0, 0.0], [0.0, 0.5], [0.0, 4.0]]), np.ones((3, 2))
    y, dx, dm = both_ways(x, p, 0, 1.0, dy)
    assert_close((y, dm), (np.minimum(x, 1), 1))
    # At p = 1 a zero has Paddle's sign, +1, which cancels the first term.
    assert_close(dx, np.array([[1, 1], [1, 1], [0 if p == 1 else 0.25, 0]]))
    assert_close(both_ways(x, p, 0, 0.0, dy), (0 * x, 0 * x, 2))
    assert_identical(both_ways(x, p, 0, np.inf, dy)[:2], (x, np.float32(dy)))


@pytest.mark.parametrize("p", ORDERS)
def test_a_nan_spoils_its_slice_and_no_other(p):
    x = np.float32([[np.nan, 50.0], [3.0, 4.0], [0.1, 0.1]])
    y, dx, _ = both_ways(x, p, 0, 1.0, np.ones((3, 2)))
    assert np.isnan(y[0]).all()
    sound = both_ways(x[[1, 1, 2]], p, 0, 1.0, np.ones((3, 2)))
    assert_close((y[1:], dx[1:]), (sound[0][1:], sound[1][1:]))


@pytest.mark.parametrize("p", [1, 2, 2.5, np.inf])
def test_vmap_and_second_derivatives(p):
    x = normal(0, 2, 3, 4)

    def hessian(function):
        scalar = lambda x, m: jnp.sin(function(x, p, 0, m)).sum()
        second = jax.jacrev(jax.grad(scalar, (0, 1)), (0, 1))
        return jax.jit(jax.vmap(second))(x, np.float32([0.7, 2.0]))

    assert_close(hessian(jpd.renorm), hessian(plain), 1e-4)


def test_under_shard_map():
    x = normal(0, 8, 3)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("d",))
    split = jax.shard_map(
        lambda x, m: jpd.renorm(x, 2, 0, m),
        mesh=mesh,
        in_specs=(P("d"), P()),
        out_specs=P("d"),
    )
    grad = lambda f: jax.jit(jax.grad(lambda *a: jnp.sin(f(*a)).sum(), (0, 1)))(x, 1.0)
    assert_close(grad(split), grad(lambda x, m: plain(x, 2, 0, m)))


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_empty_arrays(shape):
    x = np.zeros(shape, np.float32)
    assert_close(both_ways(x, np.inf, 0, 1.0, x), (x, x, 0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0], 0, 0, 1.0), "p must be"),
        (([1.0], 2, 0, -1.0), "max_norm must be"),
        (([1.0], 2, 1, 1.0), "axis must be from -1 to 0, got 1"),
        (([1], 2, 0, 1.0), "floating point"),
        ((1.0, 2, 0, 1.0), "scalar"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jpd.renorm(*arguments)
