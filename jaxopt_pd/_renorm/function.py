"""`renorm` and its hand-derived gradient."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxopt_pd import _checks
from jaxopt_pd._arrays import widen
from jaxopt_pd._kernels import RowFunction

# Sums of powers within this factor of 1 are exact enough, and safe to divide by.
_TAME = 1e15


def renorm(x: ArrayLike, p: float, axis: int, max_norm: ArrayLike) -> jax.Array:
    """Scales down each slice along `axis` whose p-norm is above `max_norm`.

    With `S = sum(|x|**p)` over a slice, `n = S**(1/p)` and `n > max_norm`:

        y  = max_norm / n * x
        dx = max_norm / n * (dy - sum(x * dy) * |x|**(p - 1) * sign(x) / S)

    At a zero entry the sign is +1 for `p = 1`, as in Paddle, and the infinite term is
    left out for `p < 1`. At `max_norm = 0` the gradient of `x` is zero. A NaN makes its
    whole slice NaN. The gradient is a `jax.custom_vjp`, so it is for reverse mode; it
    can be differentiated again.

    Args:
        x: A floating-point array with at least one axis.
        p: A Python number above 0, or infinity.
        axis: Each index along it is one slice. It may be negative.
        max_norm: At least 0. It may be traced; a negative one then gives NaN.

    Returns:
        An array of the shape and dtype of `x`.

    Examples:
        >>> jpd.renorm(jnp.array([[6.0, 8.0], [0.0, 1.0]]), 2, 0, 5.0).tolist()
        [[3.0, 4.0], [0.0, 1.0]]
    """
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"x must be floating point, got {x.dtype}. Cast it first.")
    if not x.ndim:
        raise ValueError(
            "x must have an axis to slice along, got a scalar. Pass an array of at"
            " least one axis."
        )
    axis = _checks.integer("axis", axis, -x.ndim, x.ndim - 1) % x.ndim
    check_settings(p, max_norm)
    return _jitted(x, max_norm, float(p), axis, _checks.is_tracing())


def check_settings(p: float, max_norm: ArrayLike) -> None:
    if _checks.is_traced(p):
        raise TypeError(
            "p must be a Python number, got a value that is traced. Make it static:"
            " for jax.jit with static_argnames, for optax.inject_hyperparams with"
            ' static_args=("p",).'
        )
    _checks.number("p", p, above=0, finite=False)
    _checks.number("max_norm", max_norm, at_least=0, finite=False)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _jitted(
    x: jax.Array, max_norm: ArrayLike, p: float, axis: int, is_staged: bool
) -> jax.Array:
    if not x.size:
        return x
    function = functools.partial(_in_full_precision, p=p, axis=axis)
    return RowFunction("renorm", function, axis, is_staged)(x, jnp.asarray(max_norm))


def _in_full_precision(
    x: jax.Array, max_norm: jax.Array, p: float, axis: int
) -> jax.Array:
    exact = widen(x)
    limit = jnp.asarray(max_norm, exact.dtype)
    # Made to depend on x, so that under shard_map it varies wherever x does.
    limit = jnp.where(limit < 0, jnp.nan, limit) + jnp.zeros_like(exact, shape=())
    others = tuple(i for i in range(x.ndim) if i != axis)
    return jnp.asarray(_renorm(exact, limit, p, others), x.dtype)


class _Norms(NamedTuple):
    """Per slice, `n = scale * total**(1/p)`. The scale is 1 where it safely can be."""

    scale: jax.Array
    total: jax.Array


def _power(magnitude: jax.Array, p: float) -> jax.Array:
    """`magnitude**p` in forms that vectorize. Zero gives zero, unless `p` is 0."""
    if p in (0, 1, 2, 3, 4):
        return magnitude ** int(p)
    is_zero = magnitude == 0
    return jnp.where(is_zero, 0, jnp.exp(p * jnp.log(jnp.where(is_zero, 1, magnitude))))


def _divide(x: jax.Array, scale: jax.Array) -> jax.Array:
    # XLA may multiply by 1 / scale, which for the largest floats is flushed to zero.
    quarter = jnp.where(scale > _TAME, 0.25, 1).astype(x.dtype)
    return x * quarter * (1 / (scale * quarter))


def _norms(x: jax.Array, limit: jax.Array, p: float, axes: tuple[int, ...]) -> _Norms:
    def peak() -> jax.Array:
        largest = lax.stop_gradient(abs(x)).max(axes, keepdims=True)
        return jnp.where(largest == 0, 1, largest)

    def total(u: jax.Array) -> jax.Array:
        return (u * u if p == 2 else _power(abs(u), p)).sum(axes, keepdims=True)

    if p == math.inf:
        scale = peak()
        return _Norms(scale, _divide(abs(x).max(axes, keepdims=True), scale))

    plain = total(x)
    # A sum that underflowed is harmless if the slice is within the limit anyway.
    tame = (plain < _TAME) & ((plain > 1 / _TAME) | (limit**p > 2 / _TAME))

    def rescale() -> _Norms:
        scale = jnp.where(tame, 1, peak())
        return _Norms(scale, total(_divide(x, scale)))

    return lax.cond(tame.all(), lambda: _Norms(jnp.ones_like(plain), plain), rescale)


class _Clip(NamedTuple):
    """Per slice, `y = x * first * second`: their product alone may underflow."""

    over: jax.Array
    first: jax.Array
    second: jax.Array
    total: jax.Array
    inverse_root: jax.Array


def _clip(norms: _Norms, limit: jax.Array, p: float) -> _Clip:
    def root_of(total: jax.Array) -> jax.Array:
        if p in (1, math.inf):
            return total
        return jnp.sqrt(total) if p == 2 else total ** (1 / p)

    within = lax.stop_gradient(norms.scale * root_of(norms.total)) <= limit
    over = (~within & (limit != jnp.inf)) | (limit == 0) | jnp.isnan(norms.total)
    # Slices that are left alone get harmless values, so that no derivative is NaN.
    total = jnp.where(over & (norms.total != 0), norms.total, 1)
    root = root_of(total)
    scaled_limit = jnp.where(over, limit, 1) / root
    scale = jnp.where(over, norms.scale, 1)
    factor = _divide(scaled_limit, scale)
    split = (factor < 1 / _TAME) & (scaled_limit > 0)
    half = jnp.sqrt(jnp.where(split, scaled_limit, 1)) * lax.rsqrt(scale)
    first, second = jnp.where(split, half, factor), jnp.where(split, half, 1)
    return _Clip(over, first, second, total, 1 / root)


_Saved = tuple[jax.Array, jax.Array, _Clip]  # x, its scale, and the clip


def _forward(
    x: jax.Array, limit: jax.Array, p: float, axes: tuple[int, ...]
) -> tuple[jax.Array, _Saved]:
    norms = _norms(x, limit, p, axes)
    clip = _clip(norms, limit, p)
    return x * clip.first * clip.second, (x, norms.scale, clip)


def _backward(
    p: float, axes: tuple[int, ...], saved: _Saved, dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, scale, clip = saved
    # Used twice, the rescaled x would be stored: one more pass in the common case.
    along = lax.cond(
        (scale == 1).all(),
        lambda: (x * dy).sum(axes, keepdims=True),
        lambda: (_divide(x, scale) * dy).sum(axes, keepdims=True),
    )
    along, u = jnp.where(clip.over, along, 0), _divide(x, scale)
    sign = jnp.where(x >= 0, 1, -1).astype(x.dtype)
    if p == math.inf:
        is_peak = (abs(x) == scale).astype(x.dtype)
        slope = sign * is_peak / jnp.maximum(is_peak.sum(axes, keepdims=True), 1)
    else:
        slope = u if p == 2 else sign * _power(abs(u), p - 1)
    dx = (dy - along / clip.total * slope) * clip.first * clip.second
    return dx, (along * clip.inverse_root).sum()


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _renorm(
    x: jax.Array, limit: jax.Array, p: float, axes: tuple[int, ...]
) -> jax.Array:
    return _forward(x, limit, p, axes)[0]


_renorm.defvjp(_forward, _backward)
