"""Random numbers that are a function of a key, a row and a column.

So a row's draw does not depend on its batch or its device. Keys are raw data, which any
checkpoint format can hold: two words for Threefry, or eight secret ones for ChaCha20.
"""

import enum
import math
import zlib
from collections.abc import Collection, Hashable, Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl
from jax.typing import ArrayLike

from jaxopt_pd import _chacha

SECRET_WORDS = 8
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
    NEW_ROWS = 11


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


def positions(like: ArrayLike, ids: jax.Array | None) -> tuple[jax.Array, jax.Array]:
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


def for_ids(key: jax.Array, packed: jax.Array) -> jax.Array:
    """A key for each packed id, with its two words along the first axis."""
    return jnp.stack(threefry(key, packed[..., 0], packed[..., 1]))


def _words(key: jax.Array, use: int, shape: Sequence[int]) -> tuple[jax.Array, ...]:
    return threefry(key, use, lax.iota(np.uint32, math.prod(shape)).reshape(shape))


def _bits(key: jax.Array, width: int, shape: Sequence[int]) -> jax.Array:
    low, high = (x.astype(f"uint{width}") for x in _words(key, 2, shape))
    return high << 32 | low if width == 64 else low


# For `jax.random`, with the rounds written out, and draws that no flag of JAX changes.
GENERATOR = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jnp.stack([0, seed]).astype(jnp.uint32),
    split=lambda key, shape: jnp.stack(_words(key, 1, shape), -1),
    random_bits=_bits,
    fold_in=lambda key, data: jnp.stack(threefry(key, 0, data)),
    name="jaxopt_pd",
)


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
    row, column = positions(like, ids)
    of_row = scrambled(scrambled(row.astype(jnp.uint32) ^ seed) + seed)
    word = scrambled(of_row + column * np.uint32(0x9E3779B1))
    return ((word >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31


@jax.jit
def uniform(key: jax.Array, row: ArrayLike, column: jax.Array) -> jax.Array:
    """Strictly between -1 and 1."""
    word, _ = threefry(key, row, column)
    return ((word >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-22 - 1
