"""The two uses of a parameter whose gradient has a small form.

Each is computed with a *tap*: a zero added on the way, whose gradient is the part that
we want. Each also leaves a *record*, the other half of the gradient.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_pd import _arrays, _checks

_Mode = lax.GatherScatterMode
Record = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Lookup:
    """A gather in which each slice lies within one row.

    Its record has `ids`, the rows that get the gradient, and `read_ids` and `rows`,
    what was read. The two sets of ids differ where JAX clamps a stray id on the way
    forward and drops it on the way back.
    """

    table: jax.ShapeDtypeStruct
    batch_shape: tuple[int, ...]
    numbers: lax.GatherDimensionNumbers
    sizes: tuple[int, ...]
    mode: lax.GatherScatterMode = _Mode.CLIP
    fill: Any = None
    is_constant: bool = False

    @property
    def tap(self) -> jax.ShapeDtypeStruct:
        shape = self.batch_shape + self.table.shape[1:]
        return jax.ShapeDtypeStruct(shape, self.table.dtype)

    def blank(self, loops: tuple[int, ...]) -> Record:
        """The record of a branch that was not taken."""
        ids = jnp.full(loops + self.batch_shape, -1, jnp.int32)
        rows = jnp.zeros(loops + self.tap.shape, self.table.dtype)
        return {"ids": ids, "read_ids": ids, "rows": rows}

    def apply(
        self,
        fetch: Callable[[jax.Array], jax.Array],
        starts: jax.Array,
        tap: jax.Array,
    ) -> tuple[jax.Array, Record]:
        """The gather's result, given a function that reads whole rows."""
        starts = _checks.ids(starts)
        axes = self.numbers.start_index_map
        inside = jnp.ones(self.batch_shape, bool)
        for column, axis in enumerate(axes):
            positions = self.table.shape[axis] - self.sizes[axis] + 1
            inside &= _arrays.in_range(starts[..., column], positions)
        read_ids = jnp.clip(starts[..., axes.index(0)], 0, self.table.shape[0] - 1)
        ids = read_ids if self.mode == _Mode.CLIP else jnp.where(inside, read_ids, -1)

        rows = fetch(read_ids)
        tapped = rows + tap
        if self.mode == _Mode.FILL_OR_DROP:
            tapped = _arrays.where_rows(
                inside, tapped, jnp.asarray(self.fill, rows.dtype)
            )
        record = {"ids": ids, "read_ids": read_ids, "rows": rows}
        return self._cut(tapped, starts), record

    def _cut(self, rows: jax.Array, starts: jax.Array) -> jax.Array:
        """From whole rows to the slices and the layout that the gather asked for."""
        numbers = self.numbers
        if self.sizes[1:] == self.table.shape[1:]:
            dropped = numbers.collapsed_slice_dims
            kept = tuple(n for axis, n in enumerate(self.sizes) if axis not in dropped)
            rows = rows.reshape(self.batch_shape + kept)
            return jnp.moveaxis(rows, range(-len(kept), 0), numbers.offset_dims)
        count = math.prod(self.batch_shape)
        position = jnp.arange(count, dtype=jnp.int32).reshape(self.batch_shape)
        starts = starts.at[..., numbers.start_index_map.index(0)].set(position)
        rows = rows.reshape(count, *self.table.shape[1:])
        return lax.gather(rows, starts, numbers, self.sizes, mode=_Mode.CLIP)


@dataclasses.dataclass(frozen=True)
class Product:
    """A matrix product of a parameter with `other`.

    Its record has `inputs`, of shape (terms, contracted length). The gradient of the
    tap has shape (terms, free length), and the parameter's gradient is the sum of the
    outer products of their rows.
    """

    other: jax.ShapeDtypeStruct
    other_axis: int
    result: jax.ShapeDtypeStruct
    is_left_operand: bool
    contracts_rows: bool

    @property
    def terms(self) -> int:
        shape, axis = self.other.shape, self.other_axis
        return math.prod(shape[:axis] + shape[axis + 1 :])

    @property
    def tap(self) -> jax.ShapeDtypeStruct:
        free = self.result.shape[0 if self.is_left_operand else -1]
        return jax.ShapeDtypeStruct((self.terms, free), self.result.dtype)

    def blank(self, loops: tuple[int, ...]) -> Record:
        shape = (*loops, self.terms, self.other.shape[self.other_axis])
        return {"inputs": jnp.zeros(shape, self.other.dtype)}

    def apply(
        self, result: jax.Array, other: jax.Array, tap: jax.Array
    ) -> tuple[jax.Array, Record]:
        inputs = jnp.moveaxis(other, self.other_axis, -1)
        tap = tap.T if self.is_left_operand else tap
        record = {"inputs": inputs.reshape(self.terms, inputs.shape[-1])}
        return result + tap.reshape(result.shape), record
