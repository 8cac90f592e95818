"""Random numbers that are a function of a key, a row and a column.

So a row's draw does not depend on its batch or its device. Keys are raw data, which any
checkpoint format can hold: two words for Threefry, or eight secret ones for ChaCha20.
"""

import enum
import functools
import math
import statistics
import zlib
from collections.abc import Collection, Hashable, Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri
from jax.typing import ArrayLike
from numpy.polynomial import Chebyshev, Polynomial

from jaxopt_pd import _arrays, _chacha

SECRET_WORDS = 8
_DRAWS_A_BLOCK = 8
# A leaf up to this size draws from ChaCha20 in runs of two lengths, so that all such
# leaves share their compiled code. A larger one draws by row, as it may be sharded.
_SMALL, _SHORT_RUN, _RUN = 2**20, 64, 2048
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
    SELECTION = 10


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


def is_secret(key: jax.Array | np.ndarray) -> bool:
    return key.dtype == np.uint32 and key.ndim == 1 and len(key) >= SECRET_WORDS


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
    key: jax.Array, stream: Stream, counter: ArrayLike = 0, index: ArrayLike = 0
) -> jax.Array:
    """A key for each use, 32-bit `counter` and 24-bit `index`.

    `jax.random.split` and `fold_in` leave the first word of the counter at zero, so
    they never give one of these. A secret key only gains two words of its nonce.
    """
    use = jnp.bitwise_or(stream << 24, index)
    if not is_secret(key):
        return jnp.stack(threefry(key, use, counter))
    nonce = [jnp.asarray(x).astype(jnp.uint32) for x in (use, counter)]
    return jnp.concatenate([to_store(key), jnp.stack(nonce)])


def to_store(key: jax.Array) -> jax.Array:
    """A derived key, as long as the one that it came from."""
    if len(key) <= SECRET_WORDS:
        return key
    return _first_words(key)


@jax.jit
def _first_words(key: jax.Array) -> jax.Array:
    never_drawn = np.uint32(2**32 - 1)
    return jnp.stack(block(key, never_drawn, never_drawn)[:SECRET_WORDS])


def block(key: jax.Array | np.ndarray, a: ArrayLike, b: ArrayLike) -> _chacha.Words:
    """The sixteen words that a derived secret key has at the uint32 `(a, b)`."""
    return _chacha.block(key[:SECRET_WORDS], (a, b, *key[SECRET_WORDS:]))


@jax.jit
def two_words(key: jax.Array, a: jax.Array, b: jax.Array) -> Sequence[jax.Array]:
    """From a derived key of either kind."""
    return block(key, a, b)[:2] if is_secret(key) else threefry(key, a, b)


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


def scrambled(x: jax.Array) -> jax.Array:
    """The finalizer of MurmurHash3, on uint32. Stored vocabularies rest on it."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


@jax.jit
def fraction(seed: jax.Array, like: jax.Array, ids: jax.Array | None) -> jax.Array:
    """Float32 in the shape of `like`, in (0, 1], and in steps of 2**-31 near 0.

    Rounding needs no cipher, and one would take longer than the rest of the step.
    """
    row, column = _positions(like, ids)
    of_row = scrambled(scrambled(row.astype(jnp.uint32) ^ seed) + seed)
    word = scrambled(of_row + column * np.uint32(0x9E3779B1))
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
    if not is_secret(key):
        return normal_of(*threefry(key, *_positions(like, ids)), dtype)
    shape, sharding = jnp.shape(like), _arrays.explicit_sharding(like)
    sharding = sharding or (None if ids is None else _arrays.explicit_sharding(ids))
    if ids is None and math.prod(shape) <= _SMALL:
        draws = _in_runs(key, math.prod(shape), dtype).reshape(shape)
        return draws if sharding is None else jax.sharding.reshard(draws, sharding)
    if ids is None:
        by_row = sharding and sharding.update(spec=jax.P(sharding.spec[0]))
        ids = lax.broadcasted_iota(np.uint32, shape[:1], 0, out_sharding=by_row)
    draws = _by_row(key, ids.astype(np.uint32), math.prod(shape[ids.ndim :]), dtype)
    return jnp.reshape(draws, shape, out_sharding=sharding)


def _draws(key: jax.Array, a: jax.Array, b: jax.Array, dtype: np.dtype) -> jax.Array:
    """The eight of each block, on a first axis. Fused with the stack they are slow."""
    words = block(key, a, b)
    pairs = jnp.stack(words[::2]), jnp.stack(words[1::2])
    return lax.map(lambda pair: normal_of(*pair, dtype), pairs)


def _in_runs(key: jax.Array, size: int, dtype: np.dtype) -> jax.Array:
    length = _SHORT_RUN if size <= _SHORT_RUN * _DRAWS_A_BLOCK else _RUN
    runs = lax.iota(np.uint32, -(-size // (length * _DRAWS_A_BLOCK)))
    draws = lax.map(
        lambda run: _draws(key, run, lax.iota(np.uint32, length), dtype), runs
    )
    return draws.ravel()[:size]


def _by_row(key: jax.Array, rows: jax.Array, width: int, dtype: np.dtype) -> jax.Array:
    """Of shape `(*rows.shape, width)`."""
    counters = lax.iota(np.uint32, -(-width // _DRAWS_A_BLOCK))

    def arranged(draws: jax.Array) -> jax.Array:
        return jnp.moveaxis(lax.collapse(draws, 0, 2)[:width], 0, -1)

    def at_once(rows: jax.Array) -> jax.Array:
        draws = _draws(key, _arrays.over_rows(counters, rows[None]), rows[None], dtype)
        return arranged(draws.swapaxes(0, 1))

    def by_counter(rows: jax.Array) -> jax.Array:  # A block takes much room.
        return arranged(lax.map(lambda a: _draws(key, a, rows, dtype), counters))

    def in_the_cache(rows: jax.Array) -> jax.Array:
        length = max(2 * _RUN // len(counters), 1)
        runs = jnp.pad(rows.ravel(), (0, -rows.size % length)).reshape(-1, length)
        draws = lax.map(at_once, runs).reshape(-1, width)
        return draws[: rows.size].reshape(*rows.shape, width)

    if rows.size * width <= _SMALL:
        return at_once(rows)
    if jax.device_count() > 1:  # A loop over the rows would gather them.
        return by_counter(rows)
    return lax.platform_dependent(rows, cpu=in_the_cache, default=by_counter)
