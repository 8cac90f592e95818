"""Each kernel as a JAX function. Where one does not apply, it raises `Unavailable`."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_pd import _arrays
from jaxopt_pd._kernels.compiled import choice

Shape = jax.ShapeDtypeStruct
# A piece of work is worth a thread from this many cache lines.
_LINES_IN_A_PIECE = 1024
_CACHE_BYTES = 2**18


def _require(condition: bool) -> None:
    if not condition:
        raise choice.Unavailable


def _is_float32(*arrays: jax.Array) -> bool:
    return all(x.dtype == jnp.float32 for x in arrays)


def _is_list(*arrays: jax.Array) -> bool:
    return all(x.dtype == jnp.int32 and x.shape == (arrays[0].size,) for x in arrays)


def _has_whole_bytes(table: jax.Array) -> bool:
    return table.dtype == jnp.bfloat16 or (
        isinstance(table.dtype, np.dtype) and table.dtype.kind in "biufc"
    )


def _is_in_cache(table: jax.Array, ids: jax.Array) -> bool:
    """Then nothing needs prefetching, and XLA's own fused loop is faster."""
    return len(table) < ids.size and table.size * table.dtype.itemsize <= _CACHE_BYTES


def _pieces(length: int, table: jax.Array) -> int:
    """How many threads could share so many rows."""
    lines = -(-_arrays.row_size(table) * table.dtype.itemsize // 64)
    return max(length * lines // _LINES_IN_A_PIECE, 1)


def _call(
    name: str,
    operands: Sequence[jax.Array],
    results: Sequence[Shape],
    *settings: int,
    pieces: int = 1,
    is_shared_by_row: bool = False,
    in_place: bool = False,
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
        in_place: Whether the first result is the first operand.
    """
    _require(all(x.size for x in (*operands, *results)))
    number = choice.number_of(name)
    if number is None:
        raise choice.Unavailable
    call = jax.ffi.ffi_call(
        f"jaxopt_pd_{name}", results, input_output_aliases={0: 0} if in_place else {}
    )
    for_a_thread = 1 if is_shared_by_row else 16
    numbers = np.array([number, pieces, for_a_thread, *settings], np.int64)
    return call(*operands, settings=numbers)


def blank(after: Sequence[jax.Array], *, shapes: Sequence[Shape]) -> list[jax.Array]:
    """Floats that hold anything. Memory that is never written is never mapped.

    XLA would make equal calls once, and then copy. They differ by `after`.
    """
    _require(all(jnp.issubdtype(x.dtype, jnp.floating) for x in shapes))
    return list(_call("blank", after, shapes))


def read(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Rows `ids`. Padding reads as the nearest row."""
    _require(_has_whole_bytes(table) and ids.dtype == jnp.int32)
    _require(not _is_in_cache(table, ids))
    rows = Shape((ids.size, *table.shape[1:]), table.dtype)
    pieces = _pieces(ids.size, table)
    (rows,) = _call(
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
    _require(_is_float32(table) if method == "add" else _has_whole_bytes(table))
    _require(_is_list(ids) and rows.shape[1:] == table.shape[1:])
    if sources is None or weights is None:
        _require(rows.shape[:1] == ids.shape and not _is_in_cache(table, ids))
        operands = [table, ids, rows.astype(table.dtype)]
    else:
        _require(_is_list(ids, sources) and weights.shape == ids.shape)
        _require(_is_float32(rows, weights))
        operands = [table, ids, rows, sources, weights]
    return _call(
        "write",
        operands,
        [Shape(table.shape, table.dtype)],
        table.dtype.itemsize,
        method == "set",
        is_distinct,
        pieces=_pieces(len(ids), table),
        is_shared_by_row=not is_distinct,
        in_place=True,
    )[0]


def pool(
    table: jax.Array,
    ids: jax.Array,
    weights: jax.Array | None = None,
    *,
    fill: float | None,
) -> jax.Array:
    """The weighted sums of rows over the last axis of `ids`."""
    _require(_is_float32(table) and ids.dtype == jnp.int32)
    _require(ids.size < 2**31 and (weights is None or weights.shape == ids.shape))
    bags = math.prod(ids.shape[:-1])
    filler = jnp.full(table.shape[1:], 0 if fill is None else fill, table.dtype)
    operands = [table, ids.reshape(bags, ids.shape[-1]), filler]
    if weights is not None:
        operands.append(weights.astype(table.dtype).ravel())
    sums = Shape((bags, *table.shape[1:]), table.dtype)
    pieces = _pieces(ids.size, table)
    (sums,) = _call("pool", operands, [sums], fill is None, pieces=pieces)
    return sums.reshape(ids.shape[:-1] + table.shape[1:])


def mean_squares(vectors: jax.Array, count: jax.Array) -> jax.Array:
    """Of each of the first `count` vectors, and 0 for the others."""
    _require(_is_float32(vectors) and count.dtype == jnp.int32)
    squares = Shape(vectors.shape[:1], vectors.dtype)
    return _call("mean_squares", [vectors, count], [squares])[0]


def search(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`first` and `distinct` of `Repeats`, along the last axis of `ids`."""
    _require(ids.dtype == jnp.int32)
    lists = ids.reshape(math.prod(ids.shape[:-1]), ids.shape[-1])
    pieces = min(len(lists), max(ids.size // (4 * _LINES_IN_A_PIECE), 1))
    shape = Shape(lists.shape, ids.dtype)
    first, distinct = _call("search", [lists], [shape, shape], pieces=pieces)
    return first.reshape(ids.shape), distinct.reshape(ids.shape)


def sum_repeats(rows: jax.Array, first: jax.Array) -> jax.Array:
    _require(_is_float32(rows) and _is_list(first) and rows.shape[:1] == first.shape)
    sums = Shape(rows.shape, rows.dtype)
    return _call("sum_repeats", [rows, first], [sums])[0]


def merge(
    ids: jax.Array,
    first: jax.Array,
    sources: jax.Array,
    weights: jax.Array,
    vectors: jax.Array,
    *,
    length: int,
    room: int,
) -> tuple[jax.Array, list[jax.Array], jax.Array]:
    """`merge_pooled`, into `length` entries and `room` vectors.

    The vectors past those in use are never written, so their memory is never mapped.
    """
    _require(_is_list(ids, first, sources) and _is_float32(weights, vectors))
    _require(weights.shape == ids.shape and len(ids) <= length and len(vectors) <= room)
    results = [
        Shape((length,), jnp.int32),
        Shape((length,), jnp.int32),
        Shape((length,), jnp.float32),
        Shape((room, *vectors.shape[1:]), jnp.float32),
        Shape(ids.shape, jnp.int32),
        Shape((), jnp.int32),
    ]
    operands = [ids, first, sources, weights, vectors]
    distinct, *merged, sums, targets, count = _call("plan_merge", operands, results)
    sums = write(
        sums, targets, vectors, sources, weights, method="add", is_distinct=False
    )
    return distinct, [*merged, sums], count
