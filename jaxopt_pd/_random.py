"""Random numbers that are a function of a key, a row and a column.

So a row's draw does not depend on its batch or its device. Keys are raw data, which any
checkpoint format can hold.
"""

import enum
import functools
import math
import statistics
import zlib
from collections.abc import Collection, Hashable

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri
from jax.typing import ArrayLike
from numpy.polynomial import Chebyshev, Polynomial

_ROTATIONS = (17, 29, 16, 24), (13, 15, 26, 6)


class Stream(enum.IntEnum):
    """What a draw is for, so that one key used in two places repeats nothing."""

    NOISE = 1
    SAMPLING = 2
    TABLES = 3
    READ = 4
    RELEASE = 5
    VECTORS = 6
    REKEY = 7
    SHARDS = 8
    ROUNDING = 9


def check_key(key: chex.PRNGKey) -> jax.Array:
    """Returns a typed or legacy key as a typed one."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        if shape == ():
            return key
    elif dtype == jnp.uint32 and shape in ((2,), (4,)):
        return jax.random.wrap_key_data(key)
    raise TypeError(
        f"key must be one JAX random key, got {key!r}. Make it with"
        " jax.random.key(number)."
    )


def key_data(key: chex.PRNGKey) -> jax.Array:
    """Two words in a buffer of their own: donating the state spares the key."""
    key = check_key(key)
    if jax.random.key_impl(key) == "threefry2x32":
        return jnp.array(jax.random.key_data(key), copy=True)
    return jax.random.bits(key, (2,), jnp.uint32)


def threefry(key: jax.Array, a: ArrayLike, b: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Threefry-2x32, JAX's own generator, on the counter `(a, b)`.

    JAX runs its rounds as a loop on a CPU, with a pass over memory for each. Written
    out they fuse with what uses them, and take under half the time.
    """
    words = key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)
    a, b = (jnp.asarray(x).astype(jnp.uint32) for x in (a, b))
    a, b = a + words[0], b + words[1]
    for group in range(1, 6):
        for places in _ROTATIONS[group % 2]:
            a = a + b
            b = (b << places | b >> 32 - places) ^ a
        a, b = a + words[group % 3], b + (words[(group + 1) % 3] + group)
    return a, b


@jax.jit
def derive(
    key: jax.Array, stream: Stream, counter: ArrayLike = 0, index: int = 0
) -> jax.Array:
    """A key for each use, 32-bit `counter` and 24-bit `index`.

    `jax.random.split` and `fold_in` leave the first word of the counter at zero, so
    they never give one of these.
    """
    return jnp.stack(threefry(key, stream << 24 | index, counter))


def for_shard(key: jax.Array, axes: Collection[Hashable]) -> jax.Array:
    """Another key on each device along these axes of `shard_map`."""
    if not axes:
        return key
    return derive(key, Stream.SHARDS, lax.axis_index(tuple(sorted(axes, key=str))))


def _positions(like: ArrayLike, ids: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """The row and the column of each element. `ids` names the leading axes' rows."""
    shape, sharding = jnp.shape(like), jax.typeof(like).sharding
    sharding = sharding if any(sharding.spec) else None

    def along(axis: int) -> jax.Array:
        return lax.broadcasted_iota(jnp.uint32, shape, axis, out_sharding=sharding)

    column = jnp.zeros((), jnp.uint32)
    for axis in range(1 if ids is None else ids.ndim, len(shape)):
        column = column * np.uint32(shape[axis]) + along(axis)
    if ids is None:
        return along(0) if shape else column, column
    return jnp.expand_dims(ids, range(ids.ndim, len(shape))), column


def for_leaf(key: jax.Array, stream: Stream, name: str) -> jax.Array:
    """By name, not position: each group of `optax.partition` counts from zero."""
    return derive(key, stream, jnp.uint32(zlib.crc32(name.encode())))


@jax.jit
def fraction(key: jax.Array, like: jax.Array, ids: jax.Array | None) -> jax.Array:
    """Float32 in the shape of `like`, in (0, 1], and in steps of 2**-31 near 0."""
    word, _ = threefry(key, *_positions(like, ids))
    return ((word >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31


@jax.jit
def uniform(key: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
    """Strictly between -1 and 1."""
    word, _ = threefry(key, row, column)
    return ((word >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-22 - 1


def _quantile_polynomial() -> Polynomial:
    """`z / (1 - p)` where `P(|Z| > z) = p`, in `(9 - log(p * (2 - p))) ** -0.5`.

    That variable makes one polynomial good to 4e-7 for all `p` above 2**-64.
    """

    def ratio(variable: float) -> float:
        product = math.exp(9 - variable**-2)
        inside = math.sqrt(1 - product)
        return -statistics.NormalDist().inv_cdf(product / (1 + inside) / 2) / inside

    domain = 53**-0.5, 1 / 3
    series = Chebyshev.interpolate(np.vectorize(ratio), 16, domain)
    return series.convert(domain, Polynomial)


_QUANTILE = _quantile_polynomial()


@functools.partial(jax.jit, static_argnames="dtype")
def normal_of(high: jax.Array, low: jax.Array, dtype: np.dtype) -> jax.Array:
    """A sign, and the quantile of a 62-bit chance, which reaches 9.08 deviations.

    Where draws end, an update beyond their end would prove that an example was there.
    """
    top, rest = ((word >> 1).astype(jnp.int32).astype(dtype) for word in (high, low))
    chance = (top + (rest + 0.5) * 2.0**-31) * 2.0**-31
    if dtype == jnp.float64:
        size = -ndtri(chance / 2)
    else:  # ndtri makes the whole draw 1.4 times as slow.
        offset, scale = map(float, _QUANTILE.mapparms())
        t = offset + scale * lax.rsqrt(9 - jnp.log(chance * (2 - chance)))
        terms = _QUANTILE.coef[::-1].tolist()
        size = (1 - chance) * functools.reduce(lambda a, b: a * t + b, terms)
    return jnp.where(high & 1, size, -size)


@jax.jit
def normal(key: jax.Array, like: ArrayLike, ids: jax.Array | None = None) -> jax.Array:
    """In the shape of `like`, and at least float32: a bfloat16 draw has 128 values."""
    dtype = np.dtype("f8" if jnp.result_type(like) == jnp.float64 else "f4")
    return normal_of(*threefry(key, *_positions(like, ids)), dtype)
