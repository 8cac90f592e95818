"""Summing the entries that have the same id."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_pd import _arrays
from jaxopt_pd._kernels import chunks, repeats, tables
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

        def step(_: None, vectors: jax.Array) -> tuple[None, jax.Array]:
            return None, (vectors * vectors).mean(axis=tuple(range(1, vectors.ndim)))

        in_use, row_size = self.sources.max() + 1, _arrays.row_size(self.vectors)
        _, squares = chunks.in_chunks(step, None, self.vectors, in_use, row_size)
        squares = tables.take(squares, self.sources)
        # The root has no derivative at 0.
        roots = jnp.where(
            squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares))
        )
        return abs(self.weights) * roots


def sum_by(
    values: jax.Array, segments: jax.Array, size: int, order: jax.Array | None = None
) -> jax.Array:
    """Sums `values` by segment in at least float32; other segments are dropped."""
    values = _arrays.widen(values)
    zeros = jnp.zeros((size, *values.shape[1:]), values.dtype)
    return tables.add(zeros, segments, values, order)


def sum_repeats(values: jax.Array, found: repeats.Repeats) -> jax.Array:
    """The sum for each id at its first position, and zeros elsewhere."""
    return sum_by(values, found.first, len(found.first), found.order)


def max_by(values: jax.Array, segments: jax.Array, size: int) -> jax.Array:
    return jax.ops.segment_max(
        _arrays.replicated(values), _arrays.replicated(segments), size
    )


def _add_in_chunks(
    table: jax.Array, ids: jax.Array, pooled: Pooled, order: jax.Array | None
) -> jax.Array:
    def step(table: jax.Array, chunk: list[jax.Array]) -> tuple[jax.Array, None]:
        ids, sources, weights = chunk
        rows = Pooled(sources, weights, pooled.vectors).rows()
        return tables.add(table, ids, rows), None

    row_size = _arrays.row_size(table)
    length = chunks.in_whole_chunks(len(ids), row_size)
    entries = [_arrays.resize(x, length) for x in (ids, pooled.sources, pooled.weights)]
    count = length if chunks.is_worth_chunks(length, row_size) else None
    return chunks.in_chunks(step, table, entries, count, row_size)[0]


def _add_at_once(
    table: jax.Array, ids: jax.Array, pooled: Pooled, order: jax.Array | None
) -> jax.Array:
    return tables.add(table, ids, pooled.rows(), order)


_add_pooled = Operation(_add_in_chunks, _add_at_once)


def add_pooled(
    table: jax.Array, ids: jax.Array, pooled: Pooled, order: jax.Array | None = None
) -> jax.Array:
    """`add` for the rows of `pooled`."""
    return _add_pooled(table, ids, pooled, order)


def merge_pooled(
    ids: jax.Array, found: repeats.Repeats, pooled: Pooled
) -> tuple[jax.Array, Pooled, jax.Array]:
    """The distinct ids, in front of padding; the sum for each; and their count.

    An id that occurs once keeps its bag's vector. Only repeated ids, at most one for
    two entries, get a vector of their own.
    """
    num_vectors, row_size = len(pooled.vectors), _arrays.row_size(pooled.vectors)
    first = found.first
    is_first = first == _arrays.positions(len(ids))
    repeats_of = jnp.where(is_first, -1, first)
    is_repeated = tables.put(
        jnp.zeros_like(is_first), repeats_of, jnp.ones_like(is_first)
    )
    own_vector = num_vectors - 1 + repeats.running_count(is_repeated)

    places = _arrays.positions(
        chunks.in_whole_chunks(num_vectors + len(ids) // 2, row_size)
    )
    vectors = tables.take(pooled.vectors, places, fill=0)  # quicker than a pad
    targets = tables.take(jnp.where(is_repeated, own_vector, -1), first, fill=-1)
    vectors = add_pooled(vectors, targets, pooled, found.order)

    order, count = repeats.compact(is_first, chunks.in_whole_chunks(len(ids), row_size))
    sources = jnp.where(is_repeated, own_vector, pooled.sources)
    weights = jnp.where(is_repeated, 1, pooled.weights)
    merged = Pooled(tables.take(sources, order), tables.take(weights, order), vectors)
    return tables.take(ids, order, fill=-1), merged, count
