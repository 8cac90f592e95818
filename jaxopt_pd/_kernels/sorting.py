"""How accelerators find and sum repeated ids.

A GPU adds into one row from many threads, in any order, so the last bits would differ
between runs and between replicas. Here each sum has an order that the ids decide.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_pd import _arrays

# Among so few ids, comparing all pairs is quicker than sorting.
FEW = 64
_BLOCK = 32


def _sort(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The ids in order, and the position that each came from."""
    ordered, order = lax.sort((ids, _arrays.positions(len(ids))), num_keys=1)
    return ordered, order


def by_comparison(ids: jax.Array) -> jax.Array:
    """For each id, the first position that holds it."""
    position = _arrays.positions(len(ids))
    return jnp.where(ids[:, None] == ids[None], position[:, None], len(ids)).min(axis=0)


def by_sorting(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """What `by_comparison` gives, and an order that brings equal ids together."""
    (ordered, order), position = _sort(ids), _arrays.positions(len(ids))
    run_start = lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1), position, 0))
    first = jnp.zeros_like(ids).at[order].set(order[run_start], unique_indices=True)
    return first, order


def totals(
    ids: jax.Array, rows: jax.Array, order: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Each id once, among -1, and the sum of its rows. `order` saves a sort."""
    if len(ids) <= FEW:
        is_last = by_comparison(ids[::-1])[::-1] == _arrays.positions(len(ids))[::-1]
        return jnp.where(is_last, ids, -1), _within(ids, rows)
    ids, order = _sort(ids) if order is None else (ids[order], order)
    is_last = ids != _arrays.resize(ids[1:], len(ids))
    return jnp.where(is_last, ids, -1), _running_sums(ids, rows[order])


def _within(ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Each row plus the earlier ones of its id. A product would spread a NaN."""
    is_term = jnp.tril(ids[:, None] == ids[None])
    return _arrays.where_rows(is_term, rows[None]).sum(axis=1)


def _running_sums(ids: jax.Array, rows: jax.Array) -> jax.Array:
    """`_within`, a block at a time, for a list in which equal ids are together."""
    length = len(ids)
    if length <= _BLOCK:
        return _within(ids, rows)
    blocks = -(-length // _BLOCK)
    ids, rows = (
        _arrays.resize(x, blocks * _BLOCK).reshape(blocks, _BLOCK, *x.shape[1:])
        for x in (ids, rows)
    )
    sums = jax.vmap(_within)(ids, rows)
    # A run that crosses into a block brings along its sum so far.
    last = ids[:, -1]
    brought = jnp.roll(_running_sums(last, sums[:, -1]), 1, axis=0)
    goes_on = ids == jnp.pad(last[:-1], (1, 0), constant_values=-1)[:, None]
    sums += _arrays.where_rows(goes_on, brought[:, None])
    return lax.collapse(sums, 0, 2)[:length]
