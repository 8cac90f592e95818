"""Each kernel as a JAX function. Where one does not apply, it raises `Unavailable`."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_pd import _arrays
from jaxopt_pd._kernels.compiled import choice

Shape = jax.ShapeDtypeStruct
# A piece of work is worth a thread from this many cache lines.
_LINES_IN_A_PIECE = 1024
_CACHE_BYTES = 2**18


def require(condition: bool) -> None:
    if not condition:
        raise choice.Unavailable


def is_float32(*arrays: jax.Array) -> bool:
    return all(x.dtype == jnp.float32 for x in arrays)


def is_list(*arrays: jax.Array) -> bool:
    return all(x.dtype == jnp.int32 and x.shape == (arrays[0].size,) for x in arrays)


def _has_whole_bytes(table: jax.Array) -> bool:
    return table.dtype == jnp.bfloat16 or (
        isinstance(table.dtype, np.dtype) and table.dtype.kind in "biufc"
    )


def _is_in_cache(table: jax.Array, ids: jax.Array) -> bool:
    """Then nothing needs prefetching, and XLA's own fused loop is faster."""
    return len(table) < ids.size and table.size * table.dtype.itemsize <= _CACHE_BYTES


def count_pieces(length: int, table: jax.Array | Shape) -> int:
    """How many threads could share so many rows."""
    lines = -(-_arrays.row_size(table) * table.dtype.itemsize // 64)
    return max(length * lines // _LINES_IN_A_PIECE, 1)


def call(
    name: str,
    operands: Sequence[jax.Array],
    results: Sequence[Shape],
    *settings: int,
    pieces: int = 1,
    is_shared_by_row: bool = False,
    in_place: Mapping[int, int] | None = None,
) -> Sequence[jax.Array]:
    """Runs a kernel.

    Args:
        name: Its name in `loading.KERNELS`.
        operands: Its arrays.
        results: Those that it fills.
        *settings: Its integers.
        pieces: The most pieces in which its work is worth splitting.
        is_shared_by_row: Whether each piece must scan all ids, to find those of its own
            rows. Then there is no more than one for each thread.
        in_place: From the positions of operands to the results that they become.
    """
    require(all(x.size for x in (*operands, *results)))
    number = choice.number_of(name)
    if number is None:
        raise choice.Unavailable
    call = jax.ffi.ffi_call(
        f"jaxopt_pd_{name}", results, input_output_aliases=dict(in_place or {})
    )
    for_a_thread = 1 if is_shared_by_row else 16
    numbers = np.array([number, pieces, for_a_thread, *settings], np.int64)
    return call(*operands, settings=numbers)


def read(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Rows `ids`. Padding reads as the nearest row."""
    require(_has_whole_bytes(table) and ids.dtype == jnp.int32)
    require(not _is_in_cache(table, ids))
    rows = Shape((ids.size, *table.shape[1:]), table.dtype)
    pieces = count_pieces(ids.size, table)
    (rows,) = call(
        "read", [table, ids.ravel()], [rows], table.dtype.itemsize, pieces=pieces
    )
    return rows.reshape(ids.shape + table.shape[1:])


def write(
    table: jax.Array,
    ids: jax.Array,
    rows: jax.Array,
    sources: jax.Array | None = None,
    weights: jax.Array | None = None,
    *,
    method: str,
    is_distinct: bool,
) -> jax.Array:
    """Sets or adds to rows `ids`: `rows[i]`, or `weights[i] * rows[sources[i]]`."""
    require(is_float32(table) if method == "add" else _has_whole_bytes(table))
    require(is_list(ids) and rows.shape[1:] == table.shape[1:])
    if sources is None or weights is None:
        require(rows.shape[:1] == ids.shape and not _is_in_cache(table, ids))
        operands = [table, ids, rows.astype(table.dtype)]
    else:
        require(is_list(ids, sources) and weights.shape == ids.shape)
        require(is_float32(rows, weights))
        operands = [table, ids, rows, sources, weights]
    return call(
        "write",
        operands,
        [Shape(table.shape, table.dtype)],
        table.dtype.itemsize,
        method == "set",
        is_distinct,
        pieces=count_pieces(len(ids), table),
        is_shared_by_row=not is_distinct,
        in_place={0: 0},
    )[0]


def search(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`first` and `distinct` of `Repeats`, along the last axis of `ids`."""
    require(ids.dtype == jnp.int32)
    lists = ids.reshape(math.prod(ids.shape[:-1]), ids.shape[-1])
    pieces = min(len(lists), max(ids.size // (4 * _LINES_IN_A_PIECE), 1))
    shape = Shape(lists.shape, ids.dtype)
    first, distinct = call("search", [lists], [shape, shape], pieces=pieces)
    return first.reshape(ids.shape), distinct.reshape(ids.shape)


def sum_repeats(rows: jax.Array, first: jax.Array) -> jax.Array:
    require(is_float32(rows) and is_list(first) and rows.shape[:1] == first.shape)
    sums = Shape(rows.shape, rows.dtype)
    return call("sum_repeats", [rows, first], [sums])[0]
