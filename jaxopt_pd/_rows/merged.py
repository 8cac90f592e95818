"""Entries whose repeats have been summed, and how a row takes its change."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxopt_pd import _arrays, _kernels
from jaxopt_pd._rows import half
from jaxopt_pd._rows.parts import Add, Move


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Merged:
    """One entry for each row, among padding whose values hold anything.

    Attributes:
        ids: -1 for padding.
        values: What each entry adds to its row, or how it sets it; at least float32.
        is_whole: Whether entry `i` stands for row `i`, of a table no longer than the
            batch.
    """

    ids: jax.Array
    values: jax.Array | Move
    is_whole: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def sample(self) -> jax.Array:
        """An array with the dtype and the shape of the values."""
        return self.values.new if isinstance(self.values, Move) else self.values

    def rows(self) -> jax.Array:
        """What each entry adds."""
        return (
            self.values.difference() if isinstance(self.values, Move) else self.values
        )

    def with_values(self, values: jax.Array | Move) -> "Merged":
        return dataclasses.replace(self, values=values)

    def scaled(self, scale: Callable[[jax.Array], jax.Array]) -> "Merged":
        return self.with_values(scale(self.rows()))

    def astype(self, dtype: DTypeLike) -> "Merged":
        if self.sample.dtype == dtype:
            return self
        return self.with_values(self.rows().astype(dtype))

    def flat_ids(self) -> jax.Array:
        return self.ids

    def entries(self) -> Add:
        # Adding minus zero changes no bit of any weight; plus zero would change -0.0.
        return Add(self.ids, _arrays.where_rows(self.ids >= 0, self.rows(), -0.0))

    def add_to(
        self,
        table: jax.Array,
        ids_to_write: jax.Array,
        seed: ArrayLike = 0,
        route: _kernels.Route | None = None,
    ) -> jax.Array:
        """Writes each row once. A 16-bit weight is rounded then, as `seed` decides."""
        is_plain = _arrays.has_full_precision(table.dtype) and route is None
        if is_plain and not isinstance(self.values, Move):
            return _kernels.add_distinct(table, ids_to_write, self.values)
        return _write_each(table, ids_to_write, self.values, jnp.asarray(seed), route)


@functools.partial(jax.jit, static_argnames="route")
def _write_each(
    table: jax.Array,
    ids: jax.Array,
    values: jax.Array | Move,
    seed: jax.Array,
    route: _kernels.Route | None,
) -> jax.Array:
    listed, tree = jax.tree.flatten(values)

    def formula(
        ids: jax.Array, _: None, rows: list[jax.Array], listed: list[jax.Array]
    ) -> tuple[list[_kernels.Write], None]:
        return [write_of(tree.unflatten(listed), rows[0], ids, seed)], None

    ids = jnp.where(_arrays.in_range(ids, len(table)), ids, -1)
    repeats = _kernels.Repeats.of_distinct(_arrays.replicated(ids))
    return _kernels.update_rows(
        formula,
        ids,
        None,
        [table],
        listed,
        num_rows=len(table),
        repeats=repeats,
        route=route,
    ).tables[0]


def write_of(
    change: jax.Array | Move, old: jax.Array, ids: jax.Array, seed: ArrayLike
) -> _kernels.Write:
    """What to write over the `old` rows `ids`."""
    if _arrays.has_full_precision(old.dtype) and not isinstance(change, Move):
        return _kernels.Plus(change.astype(old.dtype))
    wide = _arrays.widen(old)
    new = change.applied_to(wide) if isinstance(change, Move) else wide + change
    if half.is_half(old):
        new = half.round_by_chance(new, old.dtype, seed, ids)
    return new.astype(old.dtype)


def whole(ids: jax.Array, sums: jax.Array) -> Merged:
    """The merge of entries `ids`, whose `sums` fill a table."""
    unlisted = jnp.full(len(sums), -1, jnp.int32)
    return Merged(_kernels.put(unlisted, ids, ids), sums, is_whole=True)
