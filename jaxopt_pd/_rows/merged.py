"""Entries whose repeats have been summed."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxopt_pd import _arrays, _kernels
from jaxopt_pd._kernels import Pooled
from jaxopt_pd._rows import half
from jaxopt_pd._rows.parts import Add, Move

Carry = TypeVar("Carry")
Extra = TypeVar("Extra")
Results = TypeVar("Results")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Merged:
    """One entry for each row, among padding whose values hold anything.

    Attributes:
        ids: -1 for padding.
        values: What each entry adds to its row, or how it sets it; at least float32.
        count: If given, all entries from this one on are padding, and are not visited.
        length: The number of entries before the merge, which `entries` gives back.
        is_whole: Whether entry `i` stands for row `i`, of a table no longer than that.
    """

    ids: jax.Array
    values: jax.Array | Pooled | Move
    count: jax.Array | None
    length: int = dataclasses.field(metadata={"static": True})
    is_whole: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def sample(self) -> jax.Array:
        """An array with the dtype and the shape of row of the values."""
        if isinstance(self.values, Pooled):
            return self.values.vectors
        return self.values.new if isinstance(self.values, Move) else self.values

    def rows(self) -> jax.Array:
        """What each entry adds."""
        if isinstance(self.values, Pooled):
            return self.values.rows()
        return (
            self.values.difference() if isinstance(self.values, Move) else self.values
        )

    def with_values(self, values: jax.Array | Pooled | Move) -> "Merged":
        return dataclasses.replace(self, values=values)

    def scaled(self, scale: Callable[[jax.Array], jax.Array]) -> "Merged":
        """Applies `scale`, a product or a quotient, to the rows or to their weights."""
        if isinstance(self.values, Pooled):
            return self.with_values(
                self.values._replace(weights=scale(self.values.weights))
            )
        return self.with_values(scale(self.rows()))

    def astype(self, dtype: DTypeLike) -> "Merged":
        if self.sample.dtype == dtype:
            return self
        return self.with_values(self.rows().astype(dtype))

    def flat_ids(self) -> jax.Array:
        return _arrays.resize(self.ids, self.length)

    def entries(self) -> Add:
        # Adding minus zero changes no bit of any weight; plus zero would change -0.0.
        rows = _arrays.where_rows(self.ids >= 0, self.rows(), -0.0)
        return Add(self.flat_ids(), _arrays.resize(rows, self.length))

    def in_chunks(
        self,
        step: Callable[[Carry, "Merged", Extra], tuple[Carry, Results]],
        carry: Carry,
        extra: Extra = None,
    ) -> tuple[Carry, Results]:
        """Runs `step` on the entries in use, and on their rows of `extra`."""
        shared = self.values.vectors if isinstance(self.values, Pooled) else None

        def on_chunk(carry: Carry, chunk: tuple) -> tuple[Carry, Results]:
            ids, values, extra = chunk
            values = values if shared is None else Pooled(values[0], values[1], shared)
            return step(
                carry, Merged(ids, values, None, len(ids), self.is_whole), extra
            )

        values = self.values[:2] if isinstance(self.values, Pooled) else self.values
        entries, row_size = (self.ids, values, extra), _arrays.row_size(self.sample)
        return _kernels.in_chunks(on_chunk, carry, entries, self.count, row_size)

    def add_to(
        self, table: jax.Array, ids_to_write: jax.Array, seed: ArrayLike = 0
    ) -> jax.Array:
        """Writes each row once. A 16-bit weight is rounded then, as `seed` decides."""
        is_wide = _arrays.has_full_precision(table.dtype)
        if is_wide and not isinstance(self.values, Move):
            return _kernels.add_merged(table, ids_to_write, self.values, self.count)

        def write(
            table: jax.Array, chunk: Merged, ids: jax.Array
        ) -> tuple[jax.Array, None]:
            old = _arrays.widen(_kernels.fetch(table, chunk.ids))
            if isinstance(chunk.values, Move):
                new = chunk.values.applied_to(old)
            else:
                new = old + chunk.rows()
            if half.is_half(table):
                new = half.round_by_chance(new, table.dtype, seed, chunk.ids)
            return _kernels.put_distinct(table, ids, new), None

        return self.in_chunks(write, table, ids_to_write)[0]


def whole(ids: jax.Array, sums: jax.Array) -> Merged:
    """The merge of entries `ids`, whose `sums` fill a table."""
    unlisted = jnp.full(len(sums), -1, jnp.int32)
    return Merged(_kernels.put(unlisted, ids, ids), sums, None, len(ids), is_whole=True)
