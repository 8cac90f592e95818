"""Reading and writing rows, with padding ignored and the table's sharding kept."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_pd import _arrays

# JAX wraps a negative id onto a real row unless it is told not to.
_NO_WRAP: dict[str, Any] = {"wrap_negative_indices": False}


def take(table: Any, ids: jax.Array, *, mode: str = "fill") -> jax.Array:
    """Rows `ids`. Padding reads zeros, or with `mode="clip"` the nearest row."""
    sharding = _arrays.explicit_sharding(table) or _arrays.explicit_sharding(ids)
    if sharding is not None:
        sharding = sharding.update(spec=jax.typeof(ids).sharding.spec)
    at = jnp.asarray(table).at[ids]
    return at.get(mode=mode, fill_value=0, out_sharding=sharding, **_NO_WRAP)


def _scatter(method: str, table: Any, ids: jax.Array, rows: jax.Array) -> jax.Array:
    table = jnp.asarray(table)
    return getattr(table.at[_arrays.replicated(ids)], method)(
        _arrays.replicated(rows).astype(table.dtype),
        mode="drop",
        out_sharding=_arrays.explicit_sharding(table),
        **_NO_WRAP,
    )


def put(table: Any, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Overwrites rows `ids`. Repeats must carry equal rows."""
    return _scatter("set", table, ids, rows)


def add(table: Any, ids: jax.Array, rows: jax.Array) -> jax.Array:
    return _scatter("add", table, ids, rows)
