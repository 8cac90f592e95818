"""Reading and writing rows, with padding ignored and the table's sharding kept.

JAX would wrap a negative id onto a real row, so each operation tells it not to.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _borrowed, _checks
from jaxopt_pd._arrays import explicit_sharding, replicated
from jaxopt_pd._kernels import sorting
from jaxopt_pd._kernels.compiled import calls
from jaxopt_pd._kernels.operation import Operation

_HOST_PIECE = 2**16


def gather(table: ArrayLike, ids: jax.Array, *, fill: float | None = None) -> jax.Array:
    """Rows `ids`. Padding reads as `fill`, or without one as the nearest row."""
    # Under vmap, types do not show that a batch is split, so any explicit mesh counts.
    meshes = (jax.typeof(x).sharding.mesh for x in (table, ids))
    mesh, sharding = next((x for x in meshes if x.explicit_axes), None), None
    if mesh is not None:
        if not jnp.ndim(ids):  # JAX would slice, and ignore the sharding.
            return gather(table, jnp.expand_dims(ids, 0), fill=fill)[0]
        sharding = jax.NamedSharding(mesh, jax.typeof(ids).sharding.spec)
    at = jnp.asarray(table).at[ids]
    return at.get(
        mode="clip" if fill is None else "fill",
        fill_value=fill,
        out_sharding=sharding,
        wrap_negative_indices=False,
    )


def _scatter(
    table: jax.Array,
    ids: jax.Array,
    rows: jax.Array,
    *,
    method: str,
    is_unique: bool = False,
) -> jax.Array:
    return getattr(table.at[replicated(ids)], method)(
        replicated(rows).astype(table.dtype),
        mode="drop",
        unique_indices=is_unique,
        out_sharding=explicit_sharding(table),
        wrap_negative_indices=False,
    )


def _scatter_without_atomics(
    table: jax.Array, ids: jax.Array, rows: jax.Array, *, method: str
) -> jax.Array:
    # XLA is promised that no index repeats, so each padding gets one of its own.
    ids, spare = replicated(ids), -1 - _arrays.positions(len(ids))
    ids = jnp.where(_arrays.in_range(ids, len(table)), ids, spare)
    return _scatter(table, ids, rows, method=method, is_unique=True)


def _add_in_turn(
    table: jax.Array, ids: jax.Array, rows: jax.Array, order: jax.Array | None
) -> jax.Array:
    return _scatter(table, ids, rows, method="add")


def _add_totals(
    table: jax.Array, ids: jax.Array, rows: jax.Array, order: jax.Array | None
) -> jax.Array:
    if not len(ids) or not jnp.issubdtype(table.dtype, jnp.inexact):
        return _add_in_turn(table, ids, rows, order)  # Integers add exactly.
    given = jax.tree.map(replicated, (ids, _arrays.widen(rows), order))
    return _scatter_without_atomics(table, *sorting.totals(*given), method="add")


def _write_by_kernel(
    table: jax.Array, ids: jax.Array, rows: jax.Array, *, method: str
) -> jax.Array:
    return calls.write(table, ids, rows, method=method, is_distinct=True)


def _add_by_kernel(
    table: jax.Array, ids: jax.Array, rows: jax.Array, order: jax.Array | None
) -> jax.Array:
    return calls.write(table, ids, rows, method="add", is_distinct=False)


_gather_or_zeros = jax.jit(functools.partial(gather, fill=0))
_read = Operation(gather, compiled=calls.read)
_write_distinct = Operation(_scatter, _scatter_without_atomics, _write_by_kernel)
_put = Operation[..., jax.Array](
    _scatter, compiled=functools.partial(calls.write, is_distinct=False)
)
_add = Operation(_add_in_turn, _add_totals, _add_by_kernel)


def read(table: ArrayLike, ids: jax.Array) -> jax.Array:
    """`gather`, for a table that may be large."""
    # For a kernel, XLA would compute all of a table of which it computes a few rows.
    return (
        gather(table, ids)
        if _borrowed.may_be_computed(table)
        else _read(jnp.asarray(table), ids)
    )


def to_host(table: jax.Array, ids: np.ndarray) -> np.ndarray:
    """`gather` outside `jit`, with zeros for padding. Pieces share a few programs."""
    size = min(_checks.round_length(len(ids)), _HOST_PIECE)
    rows = np.empty((len(ids), *table.shape[1:]), table.dtype)
    for start in range(0, len(ids), size):
        piece = ids[start : start + size].astype(np.int32)
        read = _gather_or_zeros(table, _checks.padded(piece, size, -1))
        rows[start : start + size] = _arrays.on_host(read)[: len(piece)]
    return rows


def put(table: ArrayLike, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Overwrites rows `ids`. Repeats must carry equal rows."""
    return _scatter(jnp.asarray(table), ids, rows, method="set")


def put_many(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """`put`, for so many flat ids that a kernel pays."""
    return _put(table, ids, rows, method="set")


def put_distinct(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """`put` for flat ids among which only padding repeats."""
    return _write_distinct(table, ids, rows, method="set")


def add_distinct(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    return _write_distinct(table, ids, rows, method="add")


def add(
    table: jax.Array, ids: jax.Array, rows: jax.Array, order: jax.Array | None = None
) -> jax.Array:
    """Adds to the rows of flat `ids`. `order` is that of their `Repeats`, if known."""
    return _add(table, ids, rows, order)
