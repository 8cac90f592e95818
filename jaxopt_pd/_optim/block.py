"""The rows of each leaf that a step works on, as a dense block."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _kernels, _random, _trees, _xla
from jaxopt_pd._optim import layout
from jaxopt_pd._rows import entries, half, sparse_rows
from jaxopt_pd._rows.guard import is_guarded
from jaxopt_pd._rows.merged import Merged
from jaxopt_pd._rows.parts import Move
from jaxopt_pd._rows.sparse_rows import SparseRows
from jaxopt_pd._types import TreeDef


class Block(NamedTuple):
    """Where the rows of a block come from, and go back to.

    Attributes:
        touched: Which rows of the block are real. The others are discarded.
        ids: The table's row behind each row of the block. None if they are the same.
        route: That of the table.
    """

    touched: jax.Array
    ids: jax.Array | None = None
    route: _kernels.Route | None = None

    @classmethod
    def of(cls, merged: Merged, route: _kernels.Route | None) -> "Block":
        return cls(merged.ids >= 0, None if merged.is_whole else merged.ids, route)

    def _ids_in(self, table: jax.Array) -> jax.Array | None:
        """A whole block still needs ids, if only the table is split by rows."""
        ours, theirs = (jax.typeof(x).sharding.spec[:1] for x in (self.touched, table))
        only_the_table_is_split = any(theirs) and not any(ours)
        if self.ids is not None or not (only_the_table_is_split and self.touched.ndim):
            return self.ids
        return jnp.where(self.touched, _arrays.positions(len(table)), -1)

    def gather(self, table: jax.Array) -> jax.Array:
        """The block's rows of `table`. Those that are not touched hold anything."""
        if (ids := self._ids_in(table)) is None:
            return jnp.asarray(table)
        return _kernels.routed.read(table, ids, self.route)

    def scatter(self, table: jax.Array, rows: jax.Array) -> jax.Array:
        """`table` with its touched rows replaced."""
        if (ids := self._ids_in(table)) is None:
            return _arrays.where_rows(self.touched, rows.astype(table.dtype), table)
        return _kernels.routed.put(table, ids, rows, self.route, is_distinct=True)


class BlockInfo(NamedTuple):
    """What `sparse` tells our transformations inside it about one leaf's block."""

    touched: jax.Array
    divisor: jax.Array | None


Infos = Mapping[str, BlockInfo]  # by the path of the leaf, which optax.masked keeps


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One leaf of the gradients, ready for a step.

    Attributes:
        source: The gradient as it was given.
        divisor: From `grad_divisor`: a scalar, or a number for each row.
        touched: The real rows, if it is the block of an enclosing `sparse`.
        zeros_are_touched: Whether any other dense gradient touches all its rows.
    """

    name: str
    source: jax.Array | SparseRows
    param: jax.Array | None
    divisor: jax.Array | SparseRows | None
    touched: jax.Array | None
    zeros_are_touched: bool = False

    @property
    def is_inner(self) -> bool:
        return self.touched is not None

    @functools.cached_property
    def gradient(self) -> jax.Array | Merged:
        """With repeats summed, in at least float32."""
        if isinstance(self.source, SparseRows):
            return sparse_rows.merge(self.source)
        return _arrays.widen(self.source)

    @functools.cached_property
    def block(self) -> Block:
        if isinstance(self.gradient, Merged):
            return Block.of(self.gradient, sparse_rows.route_of(self.source))
        if self.touched is None:
            return Block(_arrays.any_in_row(self.gradient) | self.zeros_are_touched)
        return Block(self.touched)

    def divisor_of_block(self) -> jax.Array | None:
        divisor, block = self.divisor, self.block
        if isinstance(divisor, SparseRows):
            ids = (
                _arrays.positions(len(block.touched))
                if block.ids is None
                else block.ids
            )
            return sums_at(ids, divisor, block.route)
        if divisor is None or divisor.ndim:
            return divisor if divisor is None else block.gather(divisor)
        return jnp.full(block.touched.shape, divisor)

    @property
    def shape(self) -> jax.ShapeDtypeStruct:
        return layout.shape_of(self.source if self.param is None else self.param)

    def seed(self, counter: ArrayLike) -> jax.Array | None:
        """For rounding its weights at this step, unless they need no rounding here."""
        if self.is_inner:
            return None
        if self.param is None and half.is_half(self.source):
            raise ValueError(
                f"Rounding the step of grads{self.name}, which is {self.source.dtype},"
                " needs params, got None. Call tx.update(grads, state, params)."
            )
        if self.param is not None and not half.is_half(self.param):
            return None
        key = jnp.full(2, counter).astype(jnp.uint32)
        return _random.for_leaf(key, _random.Stream.ROUNDING, self.name)[0] | 1

    def to_update(
        self, step: jax.Array | Move, seed: ArrayLike | None = None
    ) -> jax.Array | SparseRows:
        """A step on the block, in the form and the dtype of the gradient.

        With a seed, 16-bit weights are rounded by chance. A `SparseRows` carries the
        seed to where it is written. An array cannot, so it is rounded now.
        """
        if isinstance(self.source, SparseRows):
            assert isinstance(self.gradient, Merged)
            merged = self.gradient.with_values(step).astype(self.source.dtype)
            changes: dict[str, Any] = {} if seed is None else {"seed": seed}
            return sparse_rows.with_parts(self.source, [merged], **changes)
        # An array keeps the gradient's dtype, or p + u would change that of p.
        is_float = jnp.issubdtype(self.source.dtype, jnp.inexact)
        dtype = self.source.dtype if is_float else jnp.dtype(jnp.float32)
        if seed is not None and self.param is not None:
            step = _rounded(step, self.param, seed, dtype)
        if self.is_inner and isinstance(step, Move) and step.low is not None:
            # `sparse` may round it to the dtype of the weights, and so past a bound.
            step = step.difference(self.shape.dtype)
        step = step.difference(dtype) if isinstance(step, Move) else step.astype(dtype)
        return _xla.rows_or_minus_zero(self.block.touched, step)


@functools.partial(jax.jit, static_argnames="dtype")
def _rounded(
    step: jax.Array | Move, w: jax.Array, seed: jax.Array, dtype: jnp.dtype
) -> jax.Array:
    """The step from `w` to a neighbour of where it leads."""
    old = _arrays.widen(w)
    move = step if isinstance(step, Move) else Move(old, old + step)
    new = half.round_by_chance(move.new, w.dtype, seed)
    if dtype.itemsize == 2:  # A step as large as its weight may have too few digits.
        new = jnp.where(
            half.neighbours(new - old, dtype)[0] == new - old, new, move.new
        )
    return jnp.where(jnp.isinf(old), 0, move._replace(new=new).difference(dtype))


def leaves_of(
    grads: optax.Updates,
    params: optax.Params | None,
    grad_divisor: object = None,
    blocks: Infos | None = None,
) -> tuple[list[Leaf], TreeDef]:
    named, tree = jax.tree.flatten_with_path(grads, is_leaf=is_guarded)
    tables = [None] * len(named) if params is None else tree.flatten_up_to(params)
    for (path, source), table in zip(named, tables, strict=True):
        check_gradient(path, source, table)
    paths, sources = [path for path, _ in named], [source for _, source in named]
    divisors = _trees.Prefixes(grad_divisor, is_guarded)

    def leaf(
        path: KeyPath, source: jax.Array | SparseRows, table: jax.Array | None
    ) -> Leaf:
        source = source if isinstance(source, SparseRows) else jnp.asarray(source)
        if blocks is None:
            return Leaf(
                keystr(path), source, table, _divisor(divisors, path, source), None
            )
        outer = blocks[keystr(path)]
        return Leaf(keystr(path), source, table, outer.divisor, outer.touched)

    return list(map(leaf, paths, sparse_rows.with_repeats(sources), tables)), tree


def check_gradient(path: KeyPath, gradient: object, param: jax.Array | None) -> None:
    if is_guarded(gradient) and not isinstance(gradient, SparseRows):
        raise TypeError(
            f"grads{keystr(path)} must be an array or a SparseRows, got"
            f" {type(gradient)}."
        )
    if param is not None and layout.shape_of(gradient).shape != jnp.shape(param):
        raise ValueError(
            f"grads{keystr(path)} must have the shape of its parameter,"
            f" {jnp.shape(param)}, got {layout.shape_of(gradient).shape}. Take the"
            " gradient at the params that you pass to update."
        )


def _divisor(
    given: _trees.Prefixes, path: KeyPath, source: jax.Array | SparseRows
) -> jax.Array | SparseRows | None:
    """One leaf's part of `grad_divisor`."""
    if not given.covers(path):
        raise ValueError(
            f"grad_divisor has no entry for params{keystr(path)}. Give a number, an"
            " array, a SparseRows, or a tree of them (or of None) shaped like params."
        )
    divisor, rows = given.at(path), source.shape[:1]
    if divisor is None:
        return None
    shape = layout.shape_of(divisor).shape
    if shape not in ((), rows):
        raise ValueError(
            f"grad_divisor must be a scalar or have one number per row of"
            f" params{keystr(path)}, shape {rows}, got {shape}. For leaves of different"
            " lengths, give a tree shaped like params."
        )
    return divisor if isinstance(divisor, SparseRows) else jnp.asarray(divisor)


def sums_at(
    ids: jax.Array, divisor: SparseRows, route: _kernels.Route | None
) -> jax.Array:
    """The sum of `divisor` at each id's first position, and 1 where it has none."""
    (listed, values), size = (
        entries.as_one_list(sparse_rows.parts_of(divisor), None),
        len(ids),
    )
    if route is not None:
        return _routed_sums_at(ids, listed, values, divisor.num_rows, route)

    def by_search() -> jax.Array:
        both = _arrays.concatenate([ids, listed])
        places = _kernels.find_repeats(both, divisor.num_rows).first[size:]
        is_listed = _kernels.sum_by(jnp.ones(places.shape), places, size) > 0
        return jnp.where(is_listed, _kernels.sum_by(values, places, size), 1)

    if not sparse_rows.is_merged(divisor):
        return by_search()
    # The show/click table merges its shows just as the gradient is merged.
    return _kernels.if_aligned(ids, listed, values, by_search)


def _routed_sums_at(
    ids: jax.Array,
    listed: jax.Array,
    values: jax.Array,
    num_rows: int,
    route: _kernels.Route,
) -> jax.Array:
    def joined(own: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        counted = jnp.stack([own[2], jnp.ones_like(own[2])], 1)
        return jnp.concatenate(own[:2]), jnp.pad(counted, ((len(own[0]), 0), (0, 0)))

    both = route.locally(joined, [ids, listed, values])
    _, sums, _ = _kernels.routed.by_id(*both, None, num_rows, route)
    sums = route.locally(lambda x: x[: len(ids) // route.mesh.size], sums)
    return jnp.where(sums[:, 1] > 0, sums[:, 0], 1)
