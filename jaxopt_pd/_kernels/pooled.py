"""Merging and adding rows that share a few vectors, as in the gradient of bags."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_pd import _arrays
from jaxopt_pd._kernels import chunks, repeats, tables
from jaxopt_pd._kernels.compiled import calls
from jaxopt_pd._kernels.operation import Operation


class Pooled(NamedTuple):
    """Rows that share a few vectors: row `i` is `weights[i] * vectors[sources[i]]`."""

    sources: jax.Array
    weights: jax.Array
    vectors: jax.Array

    def rows(self) -> jax.Array:
        rows = tables.take(self.vectors, self.sources)
        return rows * _arrays.over_rows(self.weights, rows)

    def root_mean_squares(self) -> jax.Array:
        """Of each row, at the cost of the vectors in use. They come from a merge."""
        squares = _mean_squares(self.vectors, self.sources.max() + 1)
        squares = tables.take(squares, self.sources)
        # The root has no derivative at 0.
        roots = jnp.where(
            squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares))
        )
        return abs(self.weights) * roots


def _mean_squares_in_chunks(vectors: jax.Array, count: jax.Array) -> jax.Array:
    def step(_: None, vectors: jax.Array) -> tuple[None, jax.Array]:
        return None, (vectors * vectors).mean(axis=tuple(range(1, vectors.ndim)))

    return chunks.in_chunks(step, None, vectors, count, _arrays.row_size(vectors))[1]


_mean_squares = Operation(_mean_squares_in_chunks, compiled=calls.mean_squares)


def _add_in_chunks(
    table: jax.Array,
    ids: jax.Array,
    values: jax.Array | Pooled,
    count: jax.Array | int | None,
    add: Callable[[jax.Array, jax.Array, jax.Array], jax.Array] = tables.add_distinct,
) -> jax.Array:
    def step(table: jax.Array, chunk: Sequence[jax.Array]) -> tuple[jax.Array, None]:
        ids, rows, *weights = chunk
        if isinstance(values, Pooled):
            rows = Pooled(rows, weights[0], values.vectors).rows()
        return add(table, ids, rows), None

    entries = [ids, *values[:2]] if isinstance(values, Pooled) else [ids, values]
    return chunks.in_chunks(step, table, entries, count, _arrays.row_size(table))[0]


def _add_in_turn(
    table: jax.Array, ids: jax.Array, pooled: Pooled, order: jax.Array | None
) -> jax.Array:
    row_size = _arrays.row_size(table)
    length = chunks.in_whole_chunks(len(ids), row_size)
    ids, sources, weights = (_arrays.resize(x, length) for x in (ids, *pooled[:2]))
    count = length if chunks.is_worth_chunks(length, row_size) else None
    pooled = Pooled(sources, weights, pooled.vectors)
    return _add_in_chunks(table, ids, pooled, count, tables.add)


def _add_at_once(
    table: jax.Array, ids: jax.Array, pooled: Pooled, order: jax.Array | None
) -> jax.Array:
    return tables.add(table, ids, pooled.rows(), order)


def _add_by_kernel(
    table: jax.Array, ids: jax.Array, values: jax.Array | Pooled, *, is_distinct: bool
) -> jax.Array:
    given = [values.vectors, *values[:2]] if isinstance(values, Pooled) else [values]
    return calls.write(table, ids, *given, method="add", is_distinct=is_distinct)


_add_pooled = Operation[..., jax.Array](
    _add_in_turn,
    _add_at_once,
    lambda table, ids, pooled, _: _add_by_kernel(table, ids, pooled, is_distinct=False),
)
_add_merged = Operation[..., jax.Array](
    _add_in_chunks,
    compiled=lambda table, ids, rows, _: _add_by_kernel(
        table, ids, rows, is_distinct=True
    ),
)


def add_pooled(
    table: jax.Array, ids: jax.Array, pooled: Pooled, order: jax.Array | None = None
) -> jax.Array:
    """`add` for the rows of `pooled`."""
    return _add_pooled(table, ids, pooled, order)


def add_merged(
    table: jax.Array,
    ids: jax.Array,
    values: jax.Array | Pooled,
    count: jax.Array | None,
) -> jax.Array:
    """`add_distinct`, with `count` as for `in_chunks`."""
    return _add_merged(table, ids, values, count)


def _sizes_of_a_merge(pooled: Pooled) -> tuple[int, int]:
    """The entries and the vectors that it may need."""
    length, row_size = len(pooled.sources), _arrays.row_size(pooled.vectors)
    room = chunks.in_whole_chunks(len(pooled.vectors) + length // 2, row_size)
    return chunks.in_whole_chunks(length, row_size), room


def _merge(
    ids: jax.Array, found: repeats.Repeats, pooled: Pooled
) -> tuple[jax.Array, Pooled, jax.Array]:
    length, room = _sizes_of_a_merge(pooled)
    first = found.first
    is_first = first == _arrays.positions(len(ids))
    repeats_of = jnp.where(is_first, -1, first)
    is_repeated = tables.put(
        jnp.zeros_like(is_first), repeats_of, jnp.ones_like(is_first)
    )
    own_vector = len(pooled.vectors) - 1 + repeats.running_count(is_repeated)

    places = _arrays.positions(room)
    vectors = tables.take(pooled.vectors, places, fill=0)  # quicker than a pad
    targets = tables.take(jnp.where(is_repeated, own_vector, -1), first, fill=-1)
    vectors = add_pooled(vectors, targets, pooled, found.order)

    order, count = repeats.compact(is_first, length)
    sources = jnp.where(is_repeated, own_vector, pooled.sources)
    weights = jnp.where(is_repeated, 1, pooled.weights)
    merged = Pooled(tables.take(sources, order), tables.take(weights, order), vectors)
    return tables.take(ids, order, fill=-1), merged, count


def _merge_by_kernel(
    ids: jax.Array, found: repeats.Repeats, pooled: Pooled
) -> tuple[jax.Array, Pooled, jax.Array]:
    length, room = _sizes_of_a_merge(pooled)
    ids, merged, count = calls.merge(
        ids, found.first, *pooled, length=length, room=room
    )
    return ids, Pooled(*merged), count


_merge_pooled = Operation(_merge, compiled=_merge_by_kernel)


def merge_pooled(
    ids: jax.Array, found: repeats.Repeats, pooled: Pooled
) -> tuple[jax.Array, Pooled, jax.Array]:
    """The distinct ids, in front of padding; the sum for each; and their count.

    An id that occurs once keeps its bag's vector. Only repeated ids, at most one for
    two entries, get a vector of their own. Vectors that no entry names hold anything.
    """
    return _merge_pooled(ids, found, pooled)
