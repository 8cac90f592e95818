"""The uses of a parameter whose gradient has a small form.

Each is computed with a *perturbation*: a zero added on the way, whose gradient is the
part that we want. Each also leaves *residuals*, the other half of the gradient.
"""

import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_pd import _arrays, _checks, _kernels
from jaxopt_pd._autodiff.views import View
from jaxopt_pd._rows import parts

_Mode = lax.GatherScatterMode
Residuals = dict[str, jax.Array]


def _perturbed(rows: jax.Array, perturbation: jax.Array) -> jax.Array:
    """On explicit axes, the two may be split in different ways."""
    if _arrays.explicit_sharding(perturbation):
        perturbation = jax.sharding.reshard(perturbation, jax.typeof(rows).sharding)
    return rows + perturbation


@dataclasses.dataclass(frozen=True)
class Lookup:
    """A gather in which each slice lies within one row.

    Its residuals have `ids`, the rows that get the gradient, and `read_ids`, those that
    were read. They differ where JAX clamps a stray id on the way forward and drops it
    on the way back.
    """

    table: jax.ShapeDtypeStruct
    ids_shape: tuple[int, ...]
    dimensions: lax.GatherDimensionNumbers
    sizes: tuple[int, ...]
    mode: lax.GatherScatterMode = _Mode.CLIP
    fill: float | None = None
    is_constant: bool = False

    @property
    def perturbation(self) -> jax.ShapeDtypeStruct:
        shape = self.ids_shape + self.table.shape[1:]
        return jax.ShapeDtypeStruct(shape, self.table.dtype)

    @property
    def terms(self) -> int:
        return math.prod(self.ids_shape)

    @property
    def may_be_pooled(self) -> bool:
        """Whether it gives whole real rows, of some width, after the axes of ids."""
        return (
            self.sizes[1:] == self.table.shape[1:]
            and min(self.dimensions.offset_dims, default=-1) == len(self.ids_shape)
            and _arrays.row_size(self.table) >= parts.LEAST_WIDTH
            and jnp.issubdtype(self.table.dtype, jnp.floating)
        )

    def blank(self, loops: tuple[int, ...]) -> Residuals:
        """The residuals of a branch that was not taken."""
        ids = jnp.full(loops + self.ids_shape, -1, jnp.int32)
        return {"ids": ids, "read_ids": ids}

    def as_part(
        self, gradient: jax.Array, residuals: Mapping[str, jax.Array]
    ) -> parts.Add | parts.Bags | parts.Ragged:
        """The table's gradient, from that of the perturbation."""
        ids = residuals["ids"].ravel()
        return parts.Add(ids, gradient.reshape(len(ids), *self.table.shape[1:]))

    def apply(
        self, view: View, starts: jax.Array, perturbation: jax.Array
    ) -> tuple[jax.Array, Residuals]:
        """The gather's result."""
        starts = _checks.ids(starts)
        residuals = self.residuals(starts)
        rows = _perturbed(view.read(residuals["read_ids"]), perturbation)
        if self.mode == _Mode.FILL_OR_DROP:
            fill = np.asarray(self.fill, rows.dtype)
            rows = _arrays.where_rows(residuals["ids"] >= 0, rows, fill)
        return view.cast(self._cut(rows, starts)), residuals

    def residuals(self, starts: jax.Array) -> Residuals:
        axes = self.dimensions.start_index_map
        inside = jnp.ones(self.ids_shape, bool)
        for column, axis in enumerate(axes):
            positions = self.table.shape[axis] - self.sizes[axis] + 1
            inside &= _arrays.in_range(starts[..., column], positions)
        nearest = jnp.clip(starts[..., axes.index(0)], 0, self.table.shape[0] - 1)
        ids = nearest if self.mode == _Mode.CLIP else jnp.where(inside, nearest, -1)
        return {
            "ids": ids,
            "read_ids": ids if self.mode == _Mode.FILL_OR_DROP else nearest,
        }

    def _cut(self, rows: jax.Array, starts: jax.Array) -> jax.Array:
        """From whole rows to the slices and the layout that the gather asked for."""
        dimensions = self.dimensions
        if self.sizes[1:] == self.table.shape[1:]:
            dropped = dimensions.collapsed_slice_dims
            kept = tuple(n for axis, n in enumerate(self.sizes) if axis not in dropped)
            rows = rows.reshape(self.ids_shape + kept)
            return jnp.moveaxis(rows, range(-len(kept), 0), dimensions.offset_dims)
        count = math.prod(self.ids_shape)
        position = jnp.arange(count, dtype=jnp.int32).reshape(self.ids_shape)
        starts = starts.at[..., dimensions.start_index_map.index(0)].set(position)
        rows = rows.reshape(count, *self.table.shape[1:])
        return lax.gather(rows, starts, dimensions, self.sizes, mode=_Mode.CLIP)


@dataclasses.dataclass(frozen=True)
class DenseLookup(Lookup):
    """A lookup that JAX differentiates itself, so that it needs no perturbation."""

    @property
    def perturbation(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((0,), self.table.dtype)


@dataclasses.dataclass(frozen=True)
class BagLookup(Lookup):
    """A lookup of whole rows, which are then weighted and summed over some axes of ids.

    Its perturbation is on the sums. Its residuals also have `weights`, one for each id.
    """

    summed: range = range(0)
    is_weighted: bool = False

    @classmethod
    def of_last_axis(
        cls,
        table: jax.ShapeDtypeStruct,
        ids_shape: tuple[int, ...],
        fill: float | None,
        is_weighted: bool,
    ) -> "BagLookup":
        rank = len(ids_shape)
        offsets = tuple(range(rank, rank + table.ndim - 1))
        dimensions = lax.GatherDimensionNumbers(offsets, (0,), (0,))
        mode = _Mode.CLIP if fill is None else _Mode.FILL_OR_DROP
        sizes = (1, *table.shape[1:])
        return cls(
            table,
            ids_shape,
            dimensions,
            sizes,
            mode,
            fill,
            summed=range(rank - 1, rank),
            is_weighted=is_weighted,
        )

    @property
    def _axes(self) -> tuple[tuple[int, ...], ...]:
        """The shape of ids, before, along and after a bag."""
        shape, start, stop = self.ids_shape, self.summed.start, self.summed.stop
        return shape[:start], shape[start:stop], shape[stop:]

    @property
    def perturbation(self) -> jax.ShapeDtypeStruct:
        before, _, after = self._axes
        return jax.ShapeDtypeStruct(
            before + after + self.table.shape[1:], self.table.dtype
        )

    @property
    def _weight_type(self) -> jnp.dtype:
        return jnp.promote_types(self.table.dtype, jnp.float32)

    def blank(self, loops: tuple[int, ...]) -> Residuals:
        weights = jnp.zeros(loops + self.ids_shape, self._weight_type)
        return super().blank(loops) | {"weights": weights}

    def as_part(
        self, gradient: jax.Array, residuals: Mapping[str, jax.Array]
    ) -> parts.Add | parts.Bags | parts.Ragged:
        before, length, after = map(math.prod, self._axes)
        before *= math.prod(gradient.shape[: gradient.ndim - self.perturbation.ndim])
        ids, weights = (
            _arrays.split_only_first(residuals[name]).reshape(before, length, after)
            for name in ("ids", "weights")
        )
        is_read = (
            _arrays.split_only_first(residuals["read_ids"]).reshape(ids.shape) >= 0
        )
        vectors = gradient.reshape(before, after, *self.table.shape[1:])
        bags = parts.Bags(ids, weights if self.is_weighted else is_read, vectors)
        return bags if parts.shares_vectors([bags]) else bags.entries()

    def pool(
        self,
        view: View,
        starts: jax.Array,
        weights: jax.Array | None,
        perturbation: jax.Array,
        *offsets: jax.Array,
    ) -> tuple[jax.Array, Residuals]:
        """The sums, in at least float32."""
        residuals = self.residuals(_checks.ids(starts))
        fill = self.fill if self.mode == _Mode.FILL_OR_DROP else None

        def bags_last(x: jax.Array) -> jax.Array:
            x = jnp.moveaxis(x, self.summed, range(-len(self.summed), 0))
            return lax.collapse(x, x.ndim - len(self.summed))

        ids, factors = jax.tree.map(bags_last, (residuals["read_ids"], weights))
        if view.fetch is None and view.route is None:
            sums = _kernels.pool(
                view.array, ids, factors, *offsets, fill=fill, casts=view.casts
            )
        else:

            def read(ids: jax.Array) -> jax.Array:
                return view.cast(_arrays.where_rows(ids >= 0, view.read(ids), fill))

            # This is one example's bag, of a batch whose size is not known here.
            is_long = view.route is None and _kernels.is_worth_chunks(
                64 * ids.size, _arrays.row_size(self.table)
            )
            sums = _kernels.pool_from(read, ids, factors, *offsets, by_column=is_long)
        weights = jnp.asarray(1 if weights is None else weights, self._weight_type)
        residuals["weights"] = jnp.where(residuals["read_ids"] >= 0, weights, 0)
        return _perturbed(sums, view.cast(perturbation).astype(sums.dtype)), residuals


@dataclasses.dataclass(frozen=True)
class RaggedLookup(BagLookup):
    """Bags by offsets into flat ids. The residual `sources` has the bag of each."""

    num_bags: int = 0

    @property
    def perturbation(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (self.num_bags, *self.table.shape[1:]), self.table.dtype
        )

    def blank(self, loops: tuple[int, ...]) -> Residuals:
        return super().blank(loops) | {
            "sources": jnp.zeros(loops + self.ids_shape, jnp.int32)
        }

    def as_part(
        self, gradient: jax.Array, residuals: Mapping[str, jax.Array]
    ) -> parts.Add | parts.Ragged:
        turns = math.prod(gradient.shape[: gradient.ndim - self.perturbation.ndim])
        starts = self.num_bags * _arrays.positions(turns)[:, None]
        sources = starts + residuals["sources"].reshape(turns, self.terms)
        vectors = gradient.reshape(turns * self.num_bags, *self.table.shape[1:])
        ids, weights = residuals["ids"].ravel(), residuals["weights"].ravel()
        bags = parts.Ragged(ids, sources.ravel(), weights, vectors)
        return bags if parts.shares_vectors([bags]) else bags.entries()

    def pool(
        self,
        view: View,
        starts: jax.Array,
        weights: jax.Array | None,
        perturbation: jax.Array,
        *offsets: jax.Array,
    ) -> tuple[jax.Array, Residuals]:
        sums, residuals = super().pool(view, starts, weights, perturbation, *offsets)
        return sums, residuals | {
            "sources": _kernels.bag_of_each(offsets[0], self.terms)
        }


@dataclasses.dataclass(frozen=True)
class Product:
    """A matrix product of a parameter with `other`.

    Its residuals have `inputs`, of shape (terms, contracted length). The gradient of
    the perturbation has shape (terms, free length), and the parameter's gradient is the
    sum of the outer products of their rows.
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
    def perturbation(self) -> jax.ShapeDtypeStruct:
        free = self.result.shape[0 if self.is_left_operand else -1]
        return jax.ShapeDtypeStruct((self.terms, free), self.result.dtype)

    def blank(self, loops: tuple[int, ...]) -> Residuals:
        shape = (*loops, self.terms, self.other.shape[self.other_axis])
        return {"inputs": jnp.zeros(shape, self.other.dtype)}

    def apply(
        self, result: jax.Array, other: jax.Array, perturbation: jax.Array
    ) -> tuple[jax.Array, Residuals]:
        inputs = jnp.moveaxis(other, self.other_axis, -1)
        perturbation = perturbation.T if self.is_left_operand else perturbation
        residuals = {"inputs": inputs.reshape(self.terms, inputs.shape[-1])}
        return result + perturbation.reshape(result.shape), residuals
