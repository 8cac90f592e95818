"""Adding rows that share a few vectors, as in the gradient of bags."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_pd import _arrays, _xla
from jaxopt_pd._kernels import chunks, repeats, tables
from jaxopt_pd._kernels.compiled import calls
from jaxopt_pd._kernels.operation import Operation


class Pooled(NamedTuple):
    """Rows that share a few vectors: row `i` is `weights[i] * vectors[sources[i]]`."""

    sources: jax.Array
    weights: jax.Array | None
    vectors: jax.Array

    def rows(self) -> jax.Array:
        rows = tables.gather(self.vectors, self.sources)
        if self.weights is None:
            return rows
        return rows * _arrays.over_rows(self.weights, rows)

    def at(self, places: jax.Array) -> "Pooled":
        sources, weights = jax.tree.map(lambda x: tables.gather(x, places), self[:2])
        return Pooled(sources, weights, self.vectors)


def vectors_of(terms: jax.Array | Pooled) -> jax.Array:
    return terms.vectors if isinstance(terms, Pooled) else terms


def _add_in_chunks(
    table: jax.Array, ids: jax.Array, terms: jax.Array | Pooled
) -> jax.Array:
    """Visits only the entries that are no padding."""
    room, size = chunks.in_chunks(len(ids), _arrays.row_size(table))
    order, count = repeats.compact(_arrays.in_range(ids, len(table)), room)

    def turn(start: jax.Array, table: jax.Array) -> jax.Array:
        at = lax.dynamic_slice_in_dim(order, start, size)
        rows = (
            terms.at(at).rows()
            if isinstance(terms, Pooled)
            else tables.gather(terms, at)
        )
        return tables.add(table, tables.gather(ids, at, fill=-1), rows)

    return _xla.in_steps(count, size, turn, table)


def _add_at_once(table: jax.Array, ids: jax.Array, terms: Pooled) -> jax.Array:
    return tables.add(table, ids, terms.rows())


def _add_on_a_cpu(table: jax.Array, ids: jax.Array, terms: Pooled) -> jax.Array:
    if chunks.is_worth_chunks(len(ids), _arrays.row_size(table)):
        return _add_in_chunks(table, _arrays.replicated(ids), terms)
    return _add_at_once(table, ids, terms)


def _add_by_kernel(table: jax.Array, ids: jax.Array, terms: Pooled) -> jax.Array:
    sources, weights, vectors = terms
    weights = jnp.ones_like(ids, vectors.dtype) if weights is None else weights
    return calls.write(
        table, ids, vectors, sources, weights, method="add", is_distinct=False
    )


_add_pooled = Operation(
    _add_at_once, _add_at_once, compiled=_add_by_kernel, on_a_cpu=_add_on_a_cpu
)


def add_terms(table: jax.Array, ids: jax.Array, terms: jax.Array | Pooled) -> jax.Array:
    """`add`, for rows that may be pooled."""
    add = _add_pooled if isinstance(terms, Pooled) else tables.add
    return add(table, ids, terms)  # pyright: ignore[reportArgumentType]


def sum_some(terms: jax.Array | Pooled, segments: jax.Array, size: int) -> jax.Array:
    """`sum_by`, for a CPU, where most of the segments are to be dropped."""
    vectors = vectors_of(terms)
    zeros = jnp.zeros((size, *vectors.shape[1:]), vectors.dtype)
    return _add_in_chunks(zeros, segments, terms)
