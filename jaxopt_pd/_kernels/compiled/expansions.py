"""Functions of float32 in terms of arithmetic, for formulas that become kernels.

LLVM would call the C library for each element. These are good to a few units in the
last place, and treat subnormal numbers as zeros, as XLA does.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# The first part has so few bits that its product with an exponent is exact.
_LN2_FIRST = 355 / 512
_LN2_REST = math.log(2) - _LN2_FIRST
# Added to a small float, this leaves the nearest integer in the last bits.
_ROUNDER = np.float32(1.5 * 2**23)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def _float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _polynomial(x: jax.Array, rising: Sequence[float]) -> jax.Array:
    first, *rest = rising[::-1]
    return functools.reduce(lambda a, b: a * x + b, rest, jnp.full_like(x, first))


def _exp_in_parts(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`exp(x) = (1 + small) * first * second`. Their product alone may overflow."""
    x = jnp.clip(x, -104, 89)
    shifted = x * (1 / math.log(2)) + _ROUNDER
    n = shifted - _ROUNDER
    rest = x - n * _LN2_FIRST - n * _LN2_REST
    small = rest * _polynomial(rest, [1 / math.factorial(k) for k in range(1, 8)])
    biased = _bits(shifted) - _bits(jnp.asarray(_ROUNDER)) + 2 * 127
    return small, _float(biased >> 1 << 23), _float(biased - (biased >> 1) << 23)


def _exp(x: jax.Array) -> jax.Array:
    small, first, second = _exp_in_parts(x)
    return (1 + small) * first * second


def _expm1(x: jax.Array) -> jax.Array:
    small, first, second = _exp_in_parts(x)
    return jnp.where(first * second == 1, small, (1 + small) * first * second - 1)


def _log(x: jax.Array) -> jax.Array:
    # x = m * 2**n with m near 1, and log(m) is a series in (m - 1) / (m + 1).
    least = np.float32(0.5**0.5).view(np.uint32)
    shifted = _bits(x) + (np.uint32(127 << 23) - least)
    n = (shifted >> 23).astype(jnp.int32).astype(x.dtype) - 127
    m = _float((shifted & (1 << 23) - 1) + least)
    s = (m - 1) / (m + 1)
    series = s * _polynomial(s * s, [2 / k for k in range(1, 11, 2)])
    otherwise = jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, x, jnp.nan))
    result = n * _LN2_FIRST + (n * _LN2_REST + series)
    return jnp.where((x > 0) & (x < jnp.inf), result, otherwise)


def _log1p(x: jax.Array) -> jax.Array:
    u = 1 + x
    return jnp.where((u == 1) | (u == jnp.inf), x, _log(u) * (x / (u - 1)))


def _tanh(x: jax.Array) -> jax.Array:
    e = _expm1(-2 * abs(x))
    return jnp.copysign(e / (e + 2), x)


def _integer_pow(x: jax.Array, y: int) -> jax.Array:
    if y < 2:
        return 1 / _integer_pow(x, -y) if y < 0 else x if y else jnp.ones_like(x)
    return _integer_pow(x * x, y // 2) * x if y % 2 else _integer_pow(x * x, y // 2)


EXPANSIONS: dict[str, Callable[..., jax.Array]] = {
    "exp": _exp,
    "exp2": lambda x: _exp(x * math.log(2)),
    "expm1": _expm1,
    "integer_pow": _integer_pow,
    "is_finite": lambda x: abs(x) < jnp.inf,
    "log": _log,
    "log1p": _log1p,
    "logistic": lambda x: 1 / (1 + _exp(-x)),
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -1, x)),
    "tanh": _tanh,
}
