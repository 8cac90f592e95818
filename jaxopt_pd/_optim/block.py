"""The rows of one leaf that a step works on, as a dense block."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_pd import _arrays, _kernels
from jaxopt_pd._rows.sparse_rows import SparseRows, with_entries


@dataclasses.dataclass(frozen=True)
class Block:
    """Where the rows of a block come from, and go back to.

    Attributes:
        source: The gradient as it was given.
        gradient: Its rows, merged, in at least float32.
        touched: Which rows of the block are real. The others are discarded.
        ids: The table's row behind each row of the block, with -1 where there is none.
            None if the block is the whole leaf.
    """

    source: Any
    gradient: jax.Array
    touched: jax.Array
    ids: jax.Array | None = None

    @classmethod
    def of(cls, source: Any, touched: jax.Array | None = None) -> "Block":
        if not isinstance(source, SparseRows):
            source = jnp.asarray(source)
            touched = _arrays.any_in_row(source) if touched is None else touched
            return cls(source, _arrays.widen(source), touched)
        if source.shape[0] <= source.ids.size:  # Then the table is the smaller block.
            sums = _kernels.sum_by(source.values, source.ids, source.num_rows)
            return cls(source, sums, _listed(source))
        merged = source.merge()
        return cls(source, merged.values, merged.ids >= 0, merged.ids)

    def gather(self, table: Any) -> jax.Array:
        """The block's rows of `table`. Those that are not touched hold anything."""
        if self.ids is None:
            return jnp.asarray(table)
        return _kernels.take(table, self.ids, mode="clip")

    def scatter(self, table: Any, rows: jax.Array) -> jax.Array:
        """`table` with its touched rows replaced."""
        if self.ids is None:
            return _arrays.where_rows(self.touched, rows.astype(table.dtype), table)
        return _kernels.put(table, self.ids, rows)

    def align(self, other: SparseRows, default: float) -> jax.Array:
        """The sums of `other` at the block's rows, and `default` where it has none."""
        if self.ids is None:
            size, segments = other.num_rows, other.ids
        else:
            both = jnp.concatenate([self.ids, _arrays.replicated(other.ids)])
            size = self.ids.size
            segments = _kernels.first_positions(both, other.num_rows)[size:]
        listed = _kernels.sum_by(jnp.ones(segments.shape), segments, size) > 0
        return jnp.where(listed, _kernels.sum_by(other.values, segments, size), default)

    def to_update(self, rows: jax.Array) -> Any:
        """`rows` in the form, length and dtype of the gradient, as `lax.cond` needs."""
        is_float = jnp.issubdtype(self.source.dtype, jnp.inexact)
        rows = rows.astype(self.source.dtype) if is_float else rows
        # Adding minus zero changes no bit of any weight; plus zero would change -0.0.
        rows = _arrays.where_rows(self.touched, rows, -0.0)
        if not isinstance(self.source, SparseRows):
            return rows
        ids = self.ids
        if ids is None:
            spare = (0, self.source.ids.size - len(rows))
            ids = jnp.where(self.touched, jnp.arange(len(rows), dtype=jnp.int32), -1)
            ids = jnp.pad(ids, spare, constant_values=-1)
            rows = jnp.pad(
                _arrays.replicated(rows), [spare] + [(0, 0)] * (rows.ndim - 1)
            )
        return with_entries(self.source, ids, rows)


def _listed(rows: SparseRows) -> jax.Array:
    ones = jnp.ones(rows.ids.shape, bool)
    return _kernels.put(jnp.zeros(rows.num_rows, bool), rows.ids, ones)
