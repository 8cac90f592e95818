"""How often ids have occurred of late. Its layout is a stored format.

Each id has three counters, and the least of them is its estimate (Cormode and
Muthukrishnan's count-min sketch). A new id looks known only if all three are in use.
So no more than a fifth are kept in use, and that happens to about 1 id in 125.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_pd import _arrays, _kernels
from jaxopt_pd._ids import buckets

_COUNTERS_PER_ROW = 16
_LONGEST = 2**30
# A chunk of ids ages one run of counters, which is ten times as many as it can raise.
_RUN = 4096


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


def counters(sketch: jax.Array, packed: jax.Array) -> jax.Array:
    hashes = jnp.stack([buckets.hash_of(packed, number) for number in (1, 2, 3)])
    return (hashes & np.uint32(len(sketch) - 1)).astype(jnp.int32)


def estimate(sketch: jax.Array, packed: jax.Array) -> jax.Array:
    return _kernels.gather(sketch, counters(sketch, packed)).min(0).astype(jnp.int32)


def add(sketch: jax.Array, packed: jax.Array, changes: jax.Array) -> jax.Array:
    """Raises or lowers the counts of a few ids. Counters stop at their limits."""
    for at in counters(sketch, packed):
        totals = jnp.where(at[None] == at[:, None], changes[None], 0)
        new = _kernels.gather(sketch, at).astype(jnp.int32)
        new += totals.sum(1, dtype=jnp.int32)
        sketch = _kernels.put(sketch, at, new.clip(0, np.iinfo(sketch.dtype).max))
    return sketch


def age(sketch: jax.Array, call: jax.Array, position: jax.Array) -> jax.Array:
    """Lowers a run of counters, chosen by a hash, until at most a fifth are in use.

    Nothing is forgotten while there is room, and a sketch that is full recovers.
    """
    size = min(_RUN, len(sketch))
    chosen = buckets.hash_of(jnp.stack([call, position.astype(jnp.uint32)]), 4)
    start = (chosen & np.uint32(len(sketch) - size)).astype(jnp.int32)
    run = _arrays.while_loop(
        lambda run: (run != 0).sum(dtype=jnp.int32) > size // 5,
        lambda run: jnp.maximum(run, 1) - 1,
        lax.dynamic_slice_in_dim(sketch, start, size),
    )
    return lax.dynamic_update_slice_in_dim(sketch, run, start, 0)
