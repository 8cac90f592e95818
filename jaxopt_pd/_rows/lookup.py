"""Embedding lookups with padding and pooling."""

from typing import Literal

import jax
import jax.numpy as jnp

from jaxopt_pd import _arrays, _checks, _kernels, _types


def lookup(
    table: _types.Numbers,
    ids: _types.Integers,
    *,
    combiner: Literal["sum", "mean"] | None = None,
    weights: _types.Numbers | None = None,
) -> jax.Array:
    """Reads rows of `table`. An id outside the table is padding and reads as zeros.

    Unlike `table[ids]`, an id of -1 does not wrap to the last row.

    Args:
        table: An array whose leading axis is the rows.
        ids: Integers of any shape.
        combiner: `"sum"` or `"mean"` pools the last axis of `ids`. The mean divides by
            the total weight of the ids that are not padding; an empty bag gives zeros.
        weights: A factor for each id, of the shape of `ids`.

    Returns:
        An array of shape `ids.shape + table.shape[1:]`, less the pooled axis.

    Examples:
        >>> table = jnp.array([[1.0], [3.0], [8.0]])
        >>> jpd.lookup(table, [[0, 1, -1], [-1, -1, -1]], combiner="mean").tolist()
        [[2.0], [0.0]]
    """
    if combiner not in (None, "sum", "mean"):
        raise ValueError(f'combiner must be None, "sum" or "mean", got {combiner!r}.')
    table, ids = jnp.asarray(table), _checks.ids(ids)
    if table.ndim == 0:
        raise ValueError("table must have an axis of rows, got a scalar.")
    num_rows = _checks.num_rows(table.shape[0], "the number of rows of table")
    if combiner and ids.ndim == 0:
        raise ValueError("combiner pools the last axis of ids, got a single id.")
    if weights is not None:
        weights = _arrays.widen(jnp.asarray(weights))
        if weights.shape != ids.shape:
            raise ValueError(
                f"weights must have the shape of ids, {ids.shape}, got {weights.shape}."
            )
        weights = jnp.where(_arrays.in_range(ids, num_rows), weights, 0)
    if combiner:
        result = _kernels.pool(table, ids, weights)
    else:
        result = _kernels.take(table, ids, fill=0)
        if weights is None:
            return result
        result = _arrays.widen(result)
        result *= _arrays.over_rows(weights.astype(result.dtype), result)
    if combiner == "mean":
        counted = _arrays.in_range(ids, num_rows) if weights is None else weights
        total = counted.astype(result.dtype).sum(axis=-1)
        result /= _arrays.over_rows(jnp.where(total == 0, 1, total), result)
        result = _arrays.where_rows(total != 0, result)
    is_float = jnp.issubdtype(table.dtype, jnp.inexact)
    return result.astype(table.dtype) if is_float else result
