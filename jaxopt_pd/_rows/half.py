"""Rounding to the dtype of a 16-bit table.

It works on bits, since XLA may drop a cast to 16 bits and back.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_pd import _random


def is_half(x: object) -> bool:
    return getattr(x, "dtype", None) in (jnp.bfloat16, jnp.float16)


def neighbours(x: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """The nearest value of `dtype`, and the next on the other side of `x`."""

    def value_of(bits: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(bits, dtype).astype(x.dtype)

    bits = lax.bitcast_convert_type(x.astype(dtype), jnp.uint16)
    nearest = value_of(bits)
    return nearest, value_of(jnp.where(abs(x) >= abs(nearest), bits + 1, bits - 1))


def round_up(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    nearest, other = neighbours(x, dtype)
    return jnp.where(nearest < x, other, nearest)


def round_by_chance(
    x: jax.Array, dtype: DTypeLike, seed: ArrayLike, ids: jax.Array | None = None
) -> jax.Array:
    """A neighbour of `x` in `dtype`, without bias, but in the dtype of `x`.

    A draw depends on the seed, the row and the column alone, so replicas round alike.
    `ids` names the rows of `x`. A seed of 0 gives the nearest.
    """
    nearest, other = neighbours(x, dtype)
    seed = jnp.asarray(seed, jnp.uint32)
    draw = jnp.where(seed == 0, 1, _random.fraction(seed, x, ids))
    goes_on = draw * abs(other - nearest) < abs(x - nearest)
    return jnp.where(goes_on & jnp.isfinite(nearest), other, nearest)


def checksum(*arrays: jax.Array | None) -> jax.Array:
    """A uint32 that changes with any of their numbers, whatever their order."""

    def of(x: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
        return _random.scrambled(bits).sum(dtype=jnp.uint32)

    return sum((of(x) for x in arrays if x is not None), jnp.uint32(0))
