"""The sparse gradient."""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks, _kernels, _types, _xla
from jaxopt_pd._kernels import Repeats, Route
from jaxopt_pd._rows import entries, guard, listing
from jaxopt_pd._rows.entries import Part
from jaxopt_pd._rows.merged import Merged
from jaxopt_pd._rows.parts import Add, Bags, Ragged


class Applied(NamedTuple):
    """A table, and what it is once some rows have been added to it."""

    old: jax.Array
    new: jax.Array
    trace: object

    @classmethod
    def of(cls, old: jax.Array, new: jax.Array) -> "Applied":
        return cls(old, new, get_opaque_trace_state())

    def serves(self, table: object) -> bool:
        """Not within a later branch, whose other side would need the old table too."""
        return table is self.old and self.trace == get_opaque_trace_state()


@dataclasses.dataclass(frozen=True)
class Shortcuts:
    """What the leaves of a `SparseRows` hold, in the forms that are quick to work on.

    They ride on the Python object, and are lost when its leaves are replaced. Those are
    computed from them at once, and JAX drops that work if nothing reads the leaves.

    Attributes:
        parts: The entries, which add up to the rows.
        repeats: Those of the ids, if they have been found.
        applied: The sum with one table, if that has been made.
        token: No row is written before it is known.
        is_written: If given and False, there is no row to write.
        seed: As in `Listing`.
        frozen_ids: As in `Listing`.
    """

    parts: tuple[Part, ...]
    repeats: Repeats | None = None
    applied: Applied | None = None
    token: ArrayLike = np.False_
    is_written: jax.Array | None = None
    seed: ArrayLike = np.uint32(0)  # noqa: RUF009
    frozen_ids: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class _Static:
    """The static part of the pytree.

    Flax NNX takes a gradient apart and puts the very same leaves together again. That
    gives back the `source` itself, with its shortcuts.
    """

    num_rows: int
    route: Route | None = None
    source: "weakref.ref[SparseRows] | None" = dataclasses.field(
        default=None, compare=False, repr=False
    )

    def __reduce__(self) -> tuple[type["_Static"], tuple[int]]:
        return _Static, (self.num_rows,)


@jax.tree_util.register_pytree_with_keys_class
class SparseRows(guard.Refusing):
    """A table that is zero but for some rows: `values[i]` adds to row `ids[i]`.

    Ids may repeat. An id outside `[0, num_rows)` is padding and changes nothing.
    `a + b` joins two, `a * scalar` scales, and `array + a` is a scatter-add, which is
    how `optax.apply_updates` applies one.

    It is a pytree of two leaves, the ids and the values. A gradient and its update have
    the same shapes and dtypes, and zeros in place of the leaves list no row. Arithmetic
    on the leaves raises, since it would reach the ids too.

    Args:
        ids: Integers of any shape. They are stored flat.
        values: One row for each id, of shape `ids.shape + row_shape`. They are stored
            in at least float32.
        num_rows: Rows of the table, at most `2**31 - 2`.

    Notes:
        An optimizer's update is a `SparseRows` too, with one entry for each touched
        row, in no set order. It is float32 until it is applied, so a 16-bit weight is
        rounded once.

        FTRL, bounds and `renorm_rows` set rows to exact values. Their update gives
        exactly those values when it is applied to the params that it was made for. On
        another table, or after scaling, a loop or `lax.cond`, it adds the difference
        that `values` shows, and bounds still hold.

        Within one trace, the gradient of a bag is held as one row. Reading `values`, or
        passing the gradient through `lax.cond`, a loop or out of `jit`, builds a row
        for each id. That costs time, and changes no result beyond rounding.

    Examples:
        >>> rows = jpd.SparseRows([2, 0, 2, -1], jnp.array([1.0, 2.0, 3.0, 4.0]), 4)
        >>> rows.to_dense().tolist()
        [2.0, 0.0, 4.0, 0.0]
    """

    advice = listing.ADVICE
    _listing: jax.Array
    _values: jax.Array
    _shortcuts: Shortcuts | None = None
    _route: Route | None = None
    num_rows: int

    def __init__(
        self, ids: _types.Integers, values: _types.Numbers, num_rows: int
    ) -> None:
        num_rows = _checks.num_rows(num_rows)
        ids, values = _checks.ids(ids), _arrays.widen(jnp.asarray(values))
        if values.shape[: ids.ndim] != ids.shape:
            raise ValueError(
                "values must have one row per id, so a shape that starts with"
                f" {ids.shape}, got {values.shape}. Call SparseRows(ids, values,"
                " num_rows), with values[i] for ids[i]."
            )
        values = values.reshape(ids.size, *values.shape[ids.ndim :])
        vars(self).update(vars(from_parts([Add(ids.reshape(-1), values)], num_rows)))

    def tree_flatten(self) -> tuple[tuple[jax.Array, jax.Array], _Static]:
        static = _Static(self.num_rows, self._route, weakref.ref(self))
        return (self._listing, self._values), static

    def tree_flatten_with_keys(
        self,
    ) -> tuple[list[tuple[Hashable, jax.Array]], _Static]:
        (ids, values), static = self.tree_flatten()
        return [(GetAttrKey("ids"), ids), (GetAttrKey("values"), values)], static

    @classmethod
    def tree_unflatten(cls, static: _Static, leaves: Sequence[Any]) -> "SparseRows":
        rows = static.source and static.source()
        if rows and rows._listing is leaves[0] and rows._values is leaves[1]:
            return rows
        rows = object.__new__(cls)
        rows._listing, rows._values = leaves
        rows.num_rows, rows._route = static.num_rows, static.route
        return rows

    @property
    def values(self) -> jax.Array:
        """What each entry adds."""
        return self._values

    @property
    def ids(self) -> jax.Array:
        """The row of each entry, as int32."""
        if isinstance(self._listing, jax.ShapeDtypeStruct):  # from jax.eval_shape
            return jax.eval_shape(listing.from_leaf, self._listing).ids
        return listing.from_leaf(self._listing).ids

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the table."""
        if self._listing.ndim != 1:
            raise ValueError(
                f"These SparseRows are a stack, with ids of shape {self.ids.shape}. Use"
                " them under jax.vmap, or sum the stack with SparseRows(rows.ids,"
                " rows.values, rows.num_rows)."
            )
        return self.num_rows, *self.values.shape[1:]

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of the values."""
        return self.values.dtype

    def merge(self) -> "SparseRows":
        """Sums repeats into the first entry of each id.

        The length stays, as `jit` requires: freed entries become zeros with id -1.
        """
        found = _kernels.find_repeats(self.ids, self.shape[0])
        return with_parts(self, [entries.merge_in_place(self.values, found)])

    def to_dense(self) -> jax.Array:
        """The whole table."""
        return entries.add_to(
            jnp.zeros(self.shape, self.dtype), parts_of(self), route=self._route
        )

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int) and other == 0:  # how the built-in sum starts
            return self
        shape = other.shape if isinstance(other, SparseRows) else jnp.shape(other)
        if shape != self.shape:
            raise ValueError(
                f"SparseRows of shape {self.shape} add only to the same shape, got"
                f" {shape}. Put optax transformations inside jaxopt_pd.sparse(...)."
            )
        if isinstance(other, SparseRows):
            return _joined(self, other)
        applied = self._shortcuts and self._shortcuts.applied
        if applied and applied.serves(other):
            return applied.new
        table = jnp.asarray(other)
        if not jnp.issubdtype(table.dtype, jnp.inexact):
            table = table.astype(self.dtype)
        return _added_to(table, self)

    __radd__ = __add__

    def __mul__(self, factor: ArrayLike) -> "SparseRows":
        return _scaled(self, factor, jnp.multiply)

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> "SparseRows":
        return _scaled(self, divisor, jnp.true_divide)

    def __neg__(self) -> "SparseRows":
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __repr__(self) -> str:
        # In the trees that JAX's errors print, the leaves may be anything.
        ids = self.ids if isinstance(self._listing, jax.Array) else self._listing
        fields = f"ids={ids!r}, values={self.values!r}, num_rows={self.num_rows}"
        return f"SparseRows({fields})"


def _build(shortcuts: Shortcuts, static: _Static, length: int | None) -> SparseRows:
    if static.route is None:
        parts = entries.join_neighbours(shortcuts.parts)
    else:
        parts = entries.split(shortcuts.parts, static.route)
    ids, values = entries.as_one_list(parts, length, static.route)
    frozen = -1 if shortcuts.frozen_ids is None else shortcuts.frozen_ids
    leaf = _listing_leaf(ids, shortcuts.token, shortcuts.seed, frozen)
    rows = SparseRows.tree_unflatten(static, (leaf, values))
    rows._shortcuts = dataclasses.replace(shortcuts, parts=parts)
    return rows


@jax.jit
def _listing_leaf(
    ids: jax.Array, token: jax.Array, seed: jax.Array, frozen_ids: jax.Array
) -> jax.Array:
    frozen_ids = (
        _arrays.resize(frozen_ids, len(ids)) if jnp.ndim(frozen_ids) else frozen_ids
    )
    # JAX's zeros_like loses the split of keys, so cond could not match a split leaf.
    ids = _arrays.replicated(_xla.depend_on(token, ids))
    return listing.Listing(ids, seed, frozen_ids).to_leaf()


def from_parts(
    parts: Sequence[Part],
    num_rows: int,
    token: ArrayLike = np.False_,
    route: Route | None = None,
) -> SparseRows:
    """The sum of some parts."""
    return _build(Shortcuts(tuple(parts), token=token), _Static(num_rows, route), None)


def with_parts(
    rows: SparseRows,
    parts: Sequence[Part],
    *,
    length: int | None = None,
    **changes: Any,
) -> SparseRows:
    """Other entries for the same table and step, and other `Shortcuts`, if given.

    The leaves keep their length, unless one is given.
    """
    changes = {"parts": tuple(parts), "repeats": None, "applied": None} | changes
    shortcuts = dataclasses.replace(shortcuts_of(rows), **changes)
    return _build(
        shortcuts, _Static(rows.num_rows, rows._route), length or len(rows.values)
    )


def shortcuts_of(rows: SparseRows) -> Shortcuts:
    """Those that it was made with, or what its leaves give."""
    if rows._shortcuts is not None:
        return rows._shortcuts
    ids, seed, frozen = listing.from_leaf(rows._listing)
    # The ids wait for the token, unless they have been replaced by zeros.
    is_written = _xla.any_in_batch(ids >= 0)
    part = Add(ids, jnp.asarray(rows.values))
    return Shortcuts(
        (part,), is_written=is_written, seed=seed, frozen_ids=jnp.asarray(frozen)
    )


def route_of(gradient: object) -> Route | None:
    """How its entries reach their rows, if the table is split."""
    return gradient._route if isinstance(gradient, SparseRows) else None


def parts_of(rows: SparseRows) -> tuple[Part, ...]:
    return shortcuts_of(rows).parts


def is_merged(rows: SparseRows) -> bool:
    return rows._shortcuts is not None and entries.is_merged(rows._shortcuts.parts)


def merge(rows: SparseRows) -> Merged:
    """The sum for each row, in whichever order and form is quickest."""
    shortcuts = shortcuts_of(rows)
    return entries.merge(shortcuts.parts, rows.shape, shortcuts.repeats, rows._route)


def terms_of(rows: SparseRows) -> entries.Terms:
    shortcuts = shortcuts_of(rows)
    if rows._route is not None:
        return entries.Terms.to_send(shortcuts.parts, rows._route, rows.num_rows)
    return entries.Terms.of(shortcuts.parts, shortcuts.repeats)


def lists_any(
    rows: SparseRows, is_wanted: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    return jnp.stack([is_wanted(part.ids).any() for part in parts_of(rows)]).any()


def without(
    rows: SparseRows, is_dropped: Callable[[jax.Array], jax.Array], **changes: Any
) -> SparseRows:
    """Turns all entries of some ids into padding."""

    def unlisted(part: Part) -> Part:
        ids = jnp.where(is_dropped(part.ids), -1, part.ids)
        if isinstance(part, Merged):
            return dataclasses.replace(part, ids=ids)
        return part._replace(ids=ids)

    before = shortcuts_of(rows)
    parts = list(map(unlisted, before.parts))
    repeats = before.repeats and before.repeats.without(entries.flat_ids(parts) < 0)
    return with_parts(rows, parts, repeats=repeats, **changes)


def with_repeats(
    leaves: Sequence[Any], keys: Sequence[Hashable] | None = None
) -> list[Any]:
    """The leaves, each `SparseRows` with its repeats found, once for all who merge it.

    Those with equal `keys` are known to list the same ids, and share one search.
    """
    keys = range(len(leaves)) if keys is None else keys
    open_ones = {
        i: shortcuts
        for i, x in enumerate(leaves)
        if isinstance(x, SparseRows) and not is_merged(x) and x._route is None
        if (shortcuts := shortcuts_of(x)).repeats is None
    }
    lists = {
        keys[i]: (entries.flat_ids(shortcuts.parts), leaves[i].shape[0])
        for i, shortcuts in open_ones.items()
    }
    found, result = _kernels.find_repeats_in_each(lists), list(leaves)
    for i, shortcuts in open_ones.items():
        result[i] = copy.copy(leaves[i])
        result[i]._shortcuts = dataclasses.replace(
            shortcuts, repeats=found.get(keys[i])
        )
    return result


def key_of_ids(leaf: object) -> Hashable:
    """Equal for those that share their repeats, to give to `with_repeats` again."""
    shortcuts = leaf._shortcuts if isinstance(leaf, SparseRows) else None
    return id(shortcuts.repeats) if shortcuts and shortcuts.repeats else object()


def _joined(first: SparseRows, second: SparseRows) -> SparseRows:
    a, b = shortcuts_of(first), shortcuts_of(second)
    is_written = None
    if a.is_written is not None and b.is_written is not None:
        is_written = a.is_written | b.is_written
    return with_parts(
        first,
        a.parts + b.parts,
        length=len(first.values) + len(second.values),
        token=jnp.logical_or(a.token, b.token),
        is_written=is_written,
        seed=jnp.add(a.seed, b.seed),
    )


def _added_to(table: jax.Array, rows: SparseRows) -> jax.Array:
    shortcuts = shortcuts_of(rows)
    parts = shortcuts.parts
    if not _arrays.has_full_precision(table.dtype) and not entries.set_rows(parts):
        parts = [merge(rows)]  # so that each weight is rounded once
    add = functools.partial(
        entries.add_to,
        given=parts,
        token=shortcuts.token,
        seed=shortcuts.seed,
        route=rows._route,
    )
    if shortcuts.is_written is None or not _checks.is_tracing():
        return add(table)
    table = _arrays.vary(table, _arrays.axes_of(rows))
    return _xla.only_if(shortcuts.is_written, add, table)


def _scaled(
    rows: SparseRows,
    factor: ArrayLike,
    operation: Callable[[jax.Array, ArrayLike], jax.Array],
) -> SparseRows:
    if isinstance(factor, SparseRows) or jnp.ndim(factor):
        raise TypeError(
            f"SparseRows scale by a scalar only, got shape {np.shape(factor)}. Put"
            " optax transformations inside jaxopt_pd.sparse(...)."
        )

    def scale(x: jax.Array) -> jax.Array:
        return operation(_arrays.widen(x), factor)

    def scaled(part: Part) -> Part:
        if isinstance(part, Bags | Ragged):
            return part._replace(vectors=scale(part.vectors))
        if isinstance(part, Merged):
            return part.scaled(scale)
        return part._replace(values=scale(part.values))

    _ = rows.shape  # It refuses a stack.
    shortcuts = shortcuts_of(rows)
    parts = list(map(scaled, shortcuts.parts))
    return with_parts(rows, parts, repeats=shortcuts.repeats)
