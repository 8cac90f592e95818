"""The sparse gradient."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks, _kernels, _xla
from jaxopt_pd._rows.guard import Opaque


class SparseRows(
    Opaque,
    static=("num_rows",),
    advice="put stock optax transformations inside jaxopt_pd.sparse(...), average over"
    " devices with jaxopt_pd.pmean, apply with optax.apply_updates, or call"
    " .to_dense()",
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

    ids: jax.Array
    values: jax.Array
    num_rows: int
    _loss_done: jax.Array  # per entry; see `ids_to_write`

    def __init__(self, ids: Any, values: Any, num_rows: int) -> None:
        self.num_rows = _checks.num_rows(num_rows)
        ids, values = _checks.ids(ids), jnp.asarray(values)
        if values.shape[: ids.ndim] != ids.shape:
            raise ValueError(
                f"values must have one row per id, so a shape that starts with"
                f" {ids.shape}, got {values.shape}."
            )
        self.ids = ids.reshape(-1)
        self.values = values.reshape(ids.size, *values.shape[ids.ndim :])
        self._loss_done = jnp.zeros(ids.size, jnp.int32)
        self.__post_init__()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the table."""
        if self.ids.ndim != 1:
            raise ValueError(
                f"These SparseRows are a stack, with ids of shape {self.ids.shape}. Use"
                " them under jax.vmap, or sum the stack with SparseRows(rows.ids,"
                " rows.values, rows.num_rows)."
            )
        return (self.num_rows, *self.values.shape[1:])

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of the values."""
        return self.values.dtype

    def merge(self) -> "SparseRows":
        """Sums repeats, in at least float32, into the first entry of each id.

        The length stays, as `jit` requires: freed entries become zeros with id -1.
        """
        owner = _kernels.first_positions(self.ids, self.shape[0])
        values = _kernels.sum_by(self.values, owner, owner.size)
        return with_entries(self, _kernels.distinct(self.ids, owner), values)

    def to_dense(self) -> jax.Array:
        """The whole table, summed in at least float32 and rounded once."""
        if not jnp.issubdtype(self.dtype, jnp.inexact):
            return jnp.zeros(self.shape, self.dtype) + self
        return _kernels.sum_by(self.values, self.ids, self.shape[0]).astype(self.dtype)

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
            return join([self, other])
        table = jnp.asarray(other)
        if not jnp.issubdtype(table.dtype, jnp.inexact):
            table = table.astype(jnp.result_type(table, self.values))
        elif not _arrays.is_wide(table.dtype):
            rows = self.merge()
            old = _kernels.take(table, rows.ids).astype(rows.dtype)
            return _kernels.put(table, ids_to_write(rows), old + rows.values)
        return _kernels.add(table, ids_to_write(self), self.values)

    __radd__ = __add__

    def __mul__(self, factor: ArrayLike) -> "SparseRows":
        return with_entries(self, self.ids, self.values * _scalar(factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> "SparseRows":
        return with_entries(self, self.ids, self.values / _scalar(divisor))

    def __neg__(self) -> "SparseRows":
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other


def _scalar(factor: Any) -> Any:
    if isinstance(factor, SparseRows) or jnp.ndim(factor):
        raise TypeError(
            f"SparseRows scale by a scalar only, got shape {factor.shape}. Stock"
            " transformations go inside jaxopt_pd.sparse(...)."
        )
    return factor


def after_loss(rows: SparseRows, done: jax.Array) -> SparseRows:
    """Marks new `rows` as not to be written before `done` is computed."""
    rows._loss_done = jnp.broadcast_to(done.astype(jnp.int32), rows.ids.shape)
    return rows


def ids_to_write(rows: SparseRows) -> jax.Array:
    """The ids, once the loss has read the table. Merging need not wait for that."""
    return _xla.depend_on(*map(_arrays.replicated, (rows._loss_done, rows.ids)))


def with_entries(rows: SparseRows, ids: jax.Array, values: jax.Array) -> SparseRows:
    """As many other entries, for the same table and step."""
    return after_loss(SparseRows(ids, values, rows.shape[0]), rows._loss_done)


def join(parts: list[SparseRows]) -> SparseRows:
    """The sum of `parts`, as one list of entries."""
    if len(parts) == 1:
        return parts[0]
    fields = zip(*((p.ids, p.values, p._loss_done) for p in parts), strict=True)
    ids, values, done = (jnp.concatenate([*map(_arrays.replicated, f)]) for f in fields)
    return after_loss(SparseRows(ids, values, parts[0].num_rows), done)


def no_rows(shape: tuple[int, ...], dtype: Any) -> SparseRows:
    return SparseRows([], jnp.zeros((0, *shape[1:]), dtype), shape[0])


def is_large(shape: tuple[int, ...]) -> bool:
    """Whether a dense gradient of this shape is worth a warning."""
    return math.prod(shape) >= 2**18
