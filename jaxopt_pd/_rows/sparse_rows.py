"""The sparse gradient."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _borrowed, _checks, _kernels, _types
from jaxopt_pd._kernels import Repeats
from jaxopt_pd._rows import entries, merged
from jaxopt_pd._rows.entries import Part
from jaxopt_pd._rows.guard import Guarded
from jaxopt_pd._rows.index import Index, fill_together
from jaxopt_pd._rows.merged import Merged
from jaxopt_pd._rows.parts import Add, Bags, Set

Token = jax.Array | np.ndarray | np.bool_


class SparseRows(
    Guarded,
    static=("num_rows",),
    advice="put stock optax transformations inside jaxopt_pd.sparse(...), and use"
    " jaxopt_pd.global_norm for a norm, jaxopt_pd.grad(microbatches=) to accumulate,"
    " jaxopt_pd.partition for a function of labels, jaxopt_pd.pmean over devices,"
    " optax.apply_updates to apply them, or .to_dense()",
):
    """A table that is zero but for some rows: `values[i]` adds to row `ids[i]`.

    Ids may repeat. An id outside `[0, num_rows)` is padding and changes nothing.
    `a + b` joins two, `a * scalar` scales, and `array + a` is a scatter-add, which is
    how `optax.apply_updates` applies one. It is a pytree, but arithmetic on its leaves
    raises, since that would reach the ids too.

    Args:
        ids: Integers of any shape. They are stored flat, as int32.
        values: One row for each id, of shape `ids.shape + row_shape`.
        num_rows: Rows of the table, at most `2**31 - 2`.

    Examples:
        >>> rows = jpd.SparseRows([2, 0, 2, -1], jnp.array([1.0, 2.0, 3.0, 4.0]), 4)
        >>> rows.to_dense().tolist()
        [2.0, 0.0, 4.0, 0.0]
    """

    _parts: tuple[Part, ...]
    _loss_token: Token  # No row is written before it is known.
    num_rows: int

    def __init__(
        self, ids: _types.Integers, values: _types.Numbers, num_rows: int
    ) -> None:
        num_rows = _checks.num_rows(num_rows)
        ids, values = _checks.ids(ids), jnp.asarray(values)
        if values.shape[: ids.ndim] != ids.shape:
            raise ValueError(
                f"values must have one row per id, so a shape that starts with"
                f" {ids.shape}, got {values.shape}."
            )
        values = values.reshape(ids.size, *values.shape[ids.ndim :])
        vars(self).update(vars(from_parts([Add(ids.reshape(-1), values)], num_rows)))

    @property
    def ids(self) -> jax.Array:
        """The row of each entry, as int32."""
        return _for_display(entries.flat_ids, self._parts)

    @property
    def values(self) -> jax.Array:
        """What each entry adds. For the gradient of a bag it is formed on demand."""
        return _for_display(entries.flat_values, self._parts)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the table."""
        if entries.stack_rank(self._parts[0]):
            raise ValueError(
                f"These SparseRows are a stack, with ids of shape {self.ids.shape}. Use"
                " them under jax.vmap, or sum the stack with SparseRows(rows.ids,"
                " rows.values, rows.num_rows)."
            )
        part = self._parts[0]
        return (
            self.num_rows,
            *entries.sample(part).shape[2 if isinstance(part, Bags) else 1 :],
        )

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of the values."""
        return jnp.result_type(*(entries.sample(part).dtype for part in self._parts))

    def merge(self) -> "SparseRows":
        """Sums repeats, in at least float32, into the first entry of each id.

        The length stays, as `jit` requires: freed entries become zeros with id -1.
        """
        return with_parts(self, [_merge_in_place(self)])

    def to_dense(self) -> jax.Array:
        """The whole table, summed in at least float32 and rounded once."""
        is_float = jnp.issubdtype(self.dtype, jnp.inexact)
        dtype = jnp.promote_types(self.dtype, jnp.float32) if is_float else self.dtype
        sums = entries.add_to(jnp.zeros(self.shape, dtype), self._parts)
        return sums.astype(self.dtype)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int) and other == 0:  # how the built-in sum starts
            return self
        shape = other.shape if isinstance(other, SparseRows) else jnp.shape(other)
        if shape != self.shape:
            raise ValueError(
                f"SparseRows of shape {self.shape} add only to the same shape, got"
                f" {shape}. Stock transformations go inside jaxopt_pd.sparse(...)."
            )
        if isinstance(other, SparseRows):
            token = loss_token(self) | loss_token(other)
            return from_parts([*self._parts, *other._parts], self.num_rows, token)
        table, written = jnp.asarray(other), self._parts
        if not jnp.issubdtype(table.dtype, jnp.inexact):
            table = table.astype(jnp.result_type(table, self.dtype))
        elif not _arrays.has_full_precision(table.dtype) and not any(
            map(entries.sets_rows, written)
        ):
            written = [merge(self)]
        return entries.add_to(table, written, loss_token(self))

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
        first = self._parts[0]
        if not hasattr(first.ids, "shape"):  # as in the trees that JAX's errors print
            return f"SparseRows({self._parts}, num_rows={self.num_rows})"
        fields = f"ids={self.ids!r}, values={self.values!r}, num_rows={self.num_rows}"
        return f"SparseRows({fields})"

    def _in_place_of_a_map(self) -> "SparseRows | None":
        # Zeros for ids would touch row 0, and a zero token would have the table copied.
        if not _borrowed.is_zeroing_updates():
            return None
        if _borrowed.is_in_control_flow():  # The other branch keeps the length.
            empty = Add(jnp.full_like(self.ids, -1), jnp.zeros_like(self.values))
            return with_parts(self, [empty])
        return with_parts(self, [entries.no_rows(self.shape, self.dtype)])

    def _children(self) -> dict[str, object]:
        if _borrowed.is_in_a_sum_over_devices():
            raise TypeError(
                "lax.psum and lax.pmean would add up the ids of a SparseRows. Use"
                " jaxopt_pd.pmean or, in a private run, the optimizer's axis_name=."
            )
        token, stored = self._loss_token, stored_parts(self)
        if not isinstance(stored[0].ids, jax.Array):
            return {"_parts": stored, "_loss_token": token}
        # A list of rows is the one form that all can take. optax.apply_if_finite needs
        # that of an update and a zeroed gradient, and a map would scale weights too.
        is_list = len(stored) == 1 and isinstance(stored[0], Add)
        if not is_list and (
            _borrowed.is_in_control_flow() or _borrowed.is_in_a_users_map()
        ):
            stored = (Add(entries.flat_ids(stored), entries.flat_values(stored)),)
        if (
            not _arrays.has_full_precision(self.dtype)
            and _borrowed.is_in_control_flow()
        ):
            ids, values = stored[0].entries()
            stored = (Add(ids, _arrays.widen(values)),)
        room = _room(self)[0]
        if room > stored[0].ids.size and _borrowed.is_in_control_flow():
            stored = (Add(*(_arrays.resize(x, room) for x in stored[0].entries())),)
            token = loss_token(self)
        if not np.ndim(token):
            lengths = (np.prod(p.ids.shape, dtype=int) for p in stored)
            spread = (
                np.broadcast_to
                if isinstance(token, np.ndarray | np.bool_)
                else jnp.broadcast_to
            )
            token = spread(token.astype(np.int32), (sum(lengths),))
        return {"_parts": stored, "_loss_token": token}


def from_parts(
    given: Sequence[Part],
    num_rows: int,
    token: Token | None = None,
    index: Index | None = None,
) -> SparseRows:
    """The sum of some parts. `index` is shared with others that have the same ids."""
    rows = object.__new__(SparseRows)
    rows._parts, rows.num_rows = entries.join_neighbours(given), num_rows
    rows._loss_token = np.zeros((), bool) if token is None else token
    vars(rows)["_index"] = index or Index()
    rows.__post_init__()
    return rows


def with_parts(
    rows: SparseRows,
    given: Sequence[Part],
    index: Index | None = None,
    token: Token | None = None,
) -> SparseRows:
    """Other entries, for the same table and step. They also wait for `token`."""
    token = loss_token(rows) if token is None else loss_token(rows) | token
    result = from_parts(given, rows.num_rows, token, index)
    vars(result)["_room"] = _room(rows)
    return result


def _room(rows: SparseRows) -> list[int]:
    """One number, which all that were made from one gradient share."""
    return vars(rows).setdefault("_room", [0])


def make_room(gradient: SparseRows, more: int) -> None:
    """Notes that the update of `gradient` has `more` entries than it.

    The branch of a `cond` that skips the step gives the gradient back, zeroed or not.
    It is traced second, and then pads it to the same length.
    """
    if _borrowed.is_in_control_flow():
        _room(gradient)[0] = len(gradient.ids) + more


def parts_of(rows: SparseRows) -> tuple[Part, ...]:
    return rows._parts


def index_of(rows: SparseRows) -> Index:
    # It is not a leaf, so rows that have crossed into jit start without one.
    return vars(rows).setdefault("_index", Index())


def loss_token(rows: SparseRows) -> Token:
    token = rows._loss_token
    return token.any(axis=-1) if token.ndim else token


def stored_parts(rows: SparseRows) -> tuple[Add | Bags | Set, ...]:
    return tuple(p.stored() if isinstance(p, Merged) else p for p in rows._parts)


def repeats_of(rows: SparseRows) -> Repeats:
    return index_of(rows).repeats(rows.ids, rows.shape[0])


def index_together(leaves: Sequence[SparseRows]) -> None:
    """Fills the indexes of many tables at once. Tiny ones are quicker without."""
    lists = {
        index_of(rows): (rows.ids, rows.num_rows)
        for rows in leaves
        if not is_merged(rows)
    }
    fill_together({i: x for i, x in lists.items() if len(x[0]) < 16 * x[1]})


def repeats_like(rows: object, ids: jax.Array, num_rows: int) -> Repeats:
    """Those of `ids`, from the index of `rows` if they turn out to list the same."""
    ids = _arrays.replicated(ids)
    if (
        not isinstance(rows, SparseRows)
        or is_merged(rows)
        or not 0 < len(ids) == len(rows.ids) < num_rows
    ):
        return _kernels.find_repeats(ids, num_rows)
    listed, known = _arrays.replicated(rows.ids), repeats_of(rows)
    is_same = jnp.where(
        known.first < 0, ~_arrays.in_range(ids, num_rows), listed == ids
    ).all()
    ids, known = jax.tree.map(
        lambda x: _arrays.vary(x, _arrays.axes_of(is_same)), (ids, known)
    )
    return lax.cond(
        is_same, lambda: known, lambda: _kernels.find_repeats(ids, num_rows)
    )


def is_merged(rows: SparseRows) -> bool:
    return len(rows._parts) == 1 and isinstance(rows._parts[0], Merged)


def merge(rows: SparseRows) -> Merged:
    """The sum for each row, in whichever order and form is quickest."""
    given, (num_rows, *row_shape) = rows._parts, rows.shape
    if len(given) == 1 and isinstance(given[0], Merged):
        return given[0]
    ids = _arrays.replicated(entries.flat_ids(given))
    # The table may be the smaller block. But blocks of one shape share their code.
    if num_rows <= len(ids) and index_of(rows).known() is None:
        dtype = _arrays.widen(jnp.zeros((), rows.dtype)).dtype
        return merged.whole(ids, entries.add_to(jnp.zeros(rows.shape, dtype), given))
    pooled = entries.as_pooled(given)
    if pooled is None or not _kernels.is_worth_chunks(len(ids), math.prod(row_shape)):
        return _merge_in_place(rows)
    distinct, sums, count = _kernels.merge_pooled(ids, repeats_of(rows), pooled)
    return Merged(distinct, sums, count, len(ids))


def _merge_in_place(rows: SparseRows) -> Merged:
    found = repeats_of(rows)
    sums = _kernels.sum_repeats(rows.values, found)
    return Merged(found.distinct, sums, None, len(sums))


def _scaled(
    rows: SparseRows,
    factor: ArrayLike,
    operation: Callable[[jax.Array, ArrayLike], jax.Array],
) -> SparseRows:
    if isinstance(factor, SparseRows) or jnp.ndim(factor):
        raise TypeError(
            f"SparseRows scale by a scalar only, got shape {np.shape(factor)}. Stock"
            " transformations go inside jaxopt_pd.sparse(...)."
        )

    def scale(part: Part) -> Part:
        if isinstance(part, Bags):
            return part._replace(vectors=operation(part.vectors, factor))
        if isinstance(part, Merged):
            return part.scaled(lambda x: operation(x, factor))
        ids, values = part.entries()
        return Add(ids, operation(values, factor))

    _ = rows.shape  # It refuses a stack.
    return with_parts(rows, list(map(scale, rows._parts)), index_of(rows))


def _for_display(
    function: Callable[[Sequence[Part]], jax.Array], given: Sequence[Part]
) -> jax.Array:
    """Also for what `jax.eval_shape` returns."""
    if isinstance(given[0].ids, jax.ShapeDtypeStruct):
        return jax.eval_shape(function, given)
    return function(given)
