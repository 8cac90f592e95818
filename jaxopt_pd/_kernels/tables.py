"""Reading and writing rows, with padding ignored and the table's sharding kept.

JAX would wrap a negative id onto a real row, so each operation tells it not to.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxopt_pd._arrays import explicit_sharding, replicated


def take(table: ArrayLike, ids: jax.Array, *, fill: float | None = None) -> jax.Array:
    """Rows `ids`. Padding reads as `fill`, or without one as the nearest row."""
    sharding = explicit_sharding(table) or explicit_sharding(ids)
    if sharding is not None:
        sharding = sharding.update(spec=jax.typeof(ids).sharding.spec)
    at = jnp.asarray(table).at[ids]
    return at.get(
        mode="clip" if fill is None else "fill",
        fill_value=fill,
        out_sharding=sharding,
        wrap_negative_indices=False,
    )


def _scatter(
    method: str, table: ArrayLike, ids: jax.Array, rows: jax.Array
) -> jax.Array:
    table = jnp.asarray(table)
    return getattr(table.at[replicated(ids)], method)(
        replicated(rows).astype(table.dtype),
        mode="drop",
        out_sharding=explicit_sharding(table),
        wrap_negative_indices=False,
    )


def put(table: ArrayLike, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Overwrites rows `ids`. Repeats must carry equal rows."""
    return _scatter("set", table, ids, rows)


def add(table: ArrayLike, ids: jax.Array, rows: jax.Array) -> jax.Array:
    return _scatter("add", table, ids, rows)
