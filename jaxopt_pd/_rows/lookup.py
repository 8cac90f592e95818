"""Embedding lookups with padding and pooling."""

from typing import Literal

import jax
import jax.numpy as jnp

from jaxopt_pd import _arrays, _checks, _kernels, _types
from jaxopt_pd._rows.bags import ByOffsets, OnLastAxis

_COMBINERS = "sum", "mean", "sqrtn", "max"


def lookup(
    table: _types.Numbers,
    ids: _types.Integers,
    *,
    combiner: Literal["sum", "mean", "sqrtn", "max"] | None = None,
    weights: _types.Numbers | None = None,
    offsets: _types.Integers | None = None,
) -> jax.Array:
    """Reads rows of `table`. An id outside the table is padding and reads as zeros.

    Unlike `table[ids]`, an id of -1 does not wrap to the last row.

    Args:
        table: An array whose leading axis is the rows.
        ids: Integers of any shape.
        combiner: Pools the last axis of `ids`, without its padding; an empty bag gives
            zeros. `"mean"` divides the `"sum"` by the total weight, and `"sqrtn"` by
            the root of the total of squared weights. `"max"` takes no weights, and
            gives the gradient to the first id that reaches it.
        weights: A factor for each id, of the shape of `ids`.
        offsets: Where each bag starts in flat `ids`, as in PyTorch: they rise from 0,
            and the last bag runs to the end. Under `jit`, where others cannot be
            refused, they give NaN.

    Returns:
        An array of shape `ids.shape + table.shape[1:]`, less the pooled axis; or with
        `offsets`, a row for each.

    Notes:
        Pooling builds no row for each id, except with `"max"`, with `offsets` in a
        private run, and where that would save nothing: for bags of fewer than 3 ids,
        rows of fewer than 4 numbers, and small batches. With `offsets`, pad the end of
        `ids` with -1 to keep one shape. `jax.export` accepts a symbolic batch size
        here, while a whole step needs static shapes.

    Examples:
        >>> table = jnp.array([[1.0], [3.0], [8.0]])
        >>> jpd.lookup(table, [[0, 1, -1], [-1, -1, -1]], combiner="mean").tolist()
        [[2.0], [0.0]]
        >>> jpd.lookup(table, [0, 1, 2], combiner="max", offsets=[0, 2]).tolist()
        [[3.0], [8.0]]
    """
    if combiner not in _COMBINERS and (combiner is not None or offsets is not None):
        wanted = "None or one" if offsets is None else "given with offsets, and be one"
        raise ValueError(
            f"combiner must be {wanted} of {_COMBINERS}, got {combiner!r}."
        )
    if callable(table):
        raise TypeError(
            f"table must be an array, got the layer {type(table).__name__}. Pass its"
            " weights, such as the embedding of Flax's Embed."
        )
    table, ids = jnp.asarray(table), _checks.ids(ids)
    if table.ndim == 0:
        raise ValueError(
            "table must have an axis of rows, got a scalar. Call lookup(table, ids),"
            " with the table first."
        )
    num_rows = _checks.num_rows(table.shape[0], "the number of rows of table")
    if combiner and ids.ndim == 0:
        raise ValueError(
            "combiner pools the last axis of ids, got a single id. Pass a list of"
            " ids, or leave combiner out."
        )
    if weights is not None:
        if combiner == "max":
            raise ValueError(
                'combiner="max" takes no weights, got some. Leave them out.'
            )
        weights = _arrays.widen(jnp.asarray(weights))
        if weights.shape != ids.shape:
            raise ValueError(
                f"weights must have the shape of ids, {ids.shape}, got"
                f" {weights.shape}. Give one weight for each id, as with"
                " jnp.broadcast_to."
            )
        weights = jnp.where(_arrays.in_range(ids, num_rows), weights, 0)
    if combiner:
        bags = OnLastAxis(ids) if offsets is None else ByOffsets.of(ids, offsets)
        result = _pooled(table, bags, combiner, weights)
    else:
        result = _read(table, ids)
        if weights is None:
            return result
        result = _arrays.widen(result)
        result *= _arrays.over_rows(weights.astype(result.dtype), result)
    is_float = jnp.issubdtype(table.dtype, jnp.inexact)
    return result.astype(table.dtype) if is_float else result


def _read(table: jax.Array, ids: jax.Array) -> jax.Array:
    return _kernels.routed.fetch(table, ids, _kernels.Route.of(table), fill=0)


def _pooled(
    table: jax.Array,
    bags: OnLastAxis | ByOffsets,
    combiner: str,
    weights: jax.Array | None,
) -> jax.Array:
    is_real = _arrays.in_range(bags.ids, len(table))
    if combiner == "max":
        rows = _read(table, bags.ids)
        return bags.checked(_largest(rows, is_real, bags))
    result = bags.pool(table, weights)
    if combiner != "sum":
        counted = (is_real if weights is None else weights).astype(result.dtype)
        total = bags.sum(counted if combiner == "mean" else counted * counted)
        divisor = jnp.where(total == 0, 1, total)
        divisor = divisor if combiner == "mean" else jnp.sqrt(divisor)
        result = _arrays.where_rows(
            total != 0, result / _arrays.over_rows(divisor, result)
        )
    return bags.checked(result)


def _largest(
    rows: jax.Array, is_real: jax.Array, bags: OnLastAxis | ByOffsets
) -> jax.Array:
    """A NaN wins. JAX's own maximum would share the gradient among equals."""
    is_real, values = _arrays.over_rows(is_real, rows), jax.lax.stop_gradient(rows)
    largest = bags.max_of_each(jnp.where(is_real, values, _arrays.lowest(rows.dtype)))
    is_largest = is_real & ((values == largest) | jnp.isnan(values))
    earliness = -_arrays.positions(bags.ids.shape[-1])
    earliness = jnp.expand_dims(earliness, range(bags.ids.ndim - 1))
    earliness = _arrays.over_rows(earliness, rows)
    first = bags.max_of_each(
        jnp.where(is_largest, earliness, _arrays.lowest(jnp.int32))
    )
    return bags.sum(jnp.where(earliness == first, rows, 0))
