"""Upper bounds on how often ids have occurred. Its layout is a stored format.

Each id has three counters, and the least of them is its estimate. An occurrence raises
a counter only as far as that estimate needs (Estan and Varghese's conservative update).
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_pd import _kernels
from jaxopt_pd._ids import buckets

_COUNTERS_PER_ROW = 16
_LONGEST = 2**30


def _length(num_rows: int) -> int:
    return min(1 << (_COUNTERS_PER_ROW * num_rows - 1).bit_length(), _LONGEST)


def empty(num_rows: int, min_count: int) -> jax.Array:
    """Orbax stores no empty array, so a sketch that is not needed has one counter."""
    length = 1 if min_count == 1 else _length(num_rows)
    return jnp.zeros(length, np.min_scalar_type(min_count))


def is_needed(sketch: jax.Array) -> bool:
    return len(sketch) > 1


def grow(sketch: jax.Array, num_rows: int) -> jax.Array:
    """Lengths are powers of two, so each id finds a copy of its old counters."""
    copies = _length(num_rows) // len(sketch)
    return jnp.tile(sketch, copies if is_needed(sketch) else 1)


def _counters(sketch: jax.Array, packed: jax.Array) -> jax.Array:
    hashes = jnp.stack([buckets.hash_of(packed, number) for number in (1, 2, 3)])
    return (hashes & np.uint32(len(sketch) - 1)).astype(jnp.int32)


def estimate(sketch: jax.Array, packed: jax.Array) -> jax.Array:
    return _kernels.take(sketch, _counters(sketch, packed)).min(0).astype(jnp.int32)


def add(
    sketch: jax.Array, packed: jax.Array, counts: jax.Array, limit: jax.Array
) -> jax.Array:
    """Repeats of an id carry the same count, which is added once."""
    new = jnp.minimum(estimate(sketch, packed) + counts, limit).astype(sketch.dtype)
    return sketch.at[_counters(sketch, packed)].max(jnp.stack([new] * 3))
