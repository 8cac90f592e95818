"""Finding repeated ids.

Each way of doing so gives every entry its *owner*: the first position that holds the
same id. They agree exactly, so the choice among them changes the speed alone.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_pd import _arrays
from jaxopt_pd._kernels import tables

_FEW = 64
_SLOTS_PER_ID = 4


def by_comparison(ids: jax.Array) -> jax.Array:
    position = jnp.arange(ids.size, dtype=jnp.int32)
    return jnp.where(ids[:, None] == ids[None], position[:, None], ids.size).min(axis=0)


def by_sorting(ids: jax.Array) -> jax.Array:
    position = jnp.arange(ids.size, dtype=jnp.int32)
    ordered, order = lax.sort((ids, position), num_keys=1, is_stable=True)
    run_start = lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1), position, 0))
    return jnp.zeros_like(ids).at[order].set(order[run_start], unique_indices=True)


def _first_in_slot(slots: jax.Array, num_slots: int) -> jax.Array:
    position = jnp.arange(slots.size, dtype=jnp.int32)
    board = jnp.full(num_slots, slots.size, jnp.int32)
    board = board.at[slots].min(position, mode="drop", wrap_negative_indices=False)
    return tables.take(board, slots, mode="clip")


def by_election(ids: jax.Array, num_rows: int) -> jax.Array:
    """Ids hash to slots, the first in a slot wins, and losers try another hash.

    Every round settles at least one id, and as a rule all but a few percent.
    """
    bits = (_SLOTS_PER_ID * ids.size - 1).bit_length()
    if num_rows <= 1 << bits:
        return _first_in_slot(ids, num_rows)

    def vote(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        owner, multiplier = carry
        slots = (ids.astype(jnp.uint32) * multiplier >> 32 - bits).astype(jnp.int32)
        slots = jnp.where(owner < 0, slots, -1)
        winner = _first_in_slot(slots, 1 << bits)
        won = (owner < 0) & (tables.take(ids, winner, mode="clip") == ids)
        return jnp.where(won, winner, owner), multiplier * jnp.uint32(0x2C1B3C6D)

    start = jnp.where(ids < 0, ids.size, -1).astype(jnp.int32), jnp.uint32(0x9E3779B1)
    return lax.while_loop(lambda carry: carry[0].min() < 0, vote, start)[0]


@functools.partial(jax.jit, static_argnames="num_rows")
def first_positions(ids: jax.Array, num_rows: int) -> jax.Array:
    """For each id the first position that holds it, and -1 for padding."""
    if not ids.size:
        return ids
    ids = _arrays.replicated(ids)
    ids = jnp.where(_arrays.in_range(ids, num_rows), ids, -1)
    if ids.size <= _FEW:
        owner = by_comparison(ids)
    else:
        # XLA sorts slowly on a CPU; an accelerator would wait on the loop's condition.
        elect = functools.partial(by_election, num_rows=num_rows)
        owner = lax.platform_dependent(ids, cpu=elect, default=by_sorting)
    return jnp.where(ids < 0, -1, owner)


def distinct(ids: jax.Array, owner: jax.Array) -> jax.Array:
    """`ids` with -1 in place of each repeat and of padding."""
    is_owner = owner == jnp.arange(ids.size, dtype=jnp.int32)
    return jnp.where(is_owner, _arrays.replicated(ids), -1)
