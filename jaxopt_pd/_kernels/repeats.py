"""Finding repeated ids.

Each way of doing so gives every entry the first position that holds the same id. They
agree exactly, so the choice among them changes the speed alone.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_pd import _arrays, _xla
from jaxopt_pd._kernels import tables

_FEW = 64
_SLOTS_PER_ID = 4
_LONG = 2**14


def by_comparison(ids: jax.Array) -> jax.Array:
    position = _arrays.positions(ids.size)
    return jnp.where(ids[:, None] == ids[None], position[:, None], ids.size).min(axis=0)


def by_sorting(ids: jax.Array) -> jax.Array:
    position = _arrays.positions(ids.size)
    ordered, order = lax.sort((ids, position), num_keys=1, is_stable=True)
    run_start = lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1), position, 0))
    return jnp.zeros_like(ids).at[order].set(order[run_start], unique_indices=True)


def _first_in_slot(slots: jax.Array, num_slots: int) -> jax.Array:
    position = _arrays.positions(slots.size)
    board = jnp.full(num_slots, slots.size, jnp.int32)
    board = board.at[slots].min(position, mode="drop", wrap_negative_indices=False)
    return tables.take(board, slots)


def _slot_bits(length: int) -> int:
    return (_SLOTS_PER_ID * length - 1).bit_length()


def by_election(ids: jax.Array) -> jax.Array:
    """Ids hash to slots, the first in a slot wins, and losers try another hash.

    Every round settles at least one id, and as a rule all but a few percent.
    """
    bits = _slot_bits(ids.size)

    def vote(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        first, multiplier = carry
        slots = (ids.astype(jnp.uint32) * multiplier >> 32 - bits).astype(jnp.int32)
        slots = jnp.where(first < 0, slots, -1)
        winner = _first_in_slot(slots, 1 << bits)
        won = (first < 0) & (tables.take(ids, winner) == ids)
        return jnp.where(won, winner, first), multiplier * jnp.uint32(0x2C1B3C6D)

    start = jnp.where(ids < 0, ids.size, -1).astype(jnp.int32), jnp.uint32(0x9E3779B1)
    return lax.while_loop(lambda carry: carry[0].min() < 0, vote, start)[0]


def _on_a_cpu(ids: jax.Array, num_slots: int | None) -> jax.Array:
    return by_election(ids) if num_slots is None else _first_in_slot(ids, num_slots)


@functools.partial(jax.jit, static_argnames="num_slots")
def _first_positions(ids: jax.Array, num_slots: int | None) -> jax.Array:
    if ids.size <= _FEW:
        first = by_comparison(ids)
    else:
        # XLA sorts slowly on a CPU; an accelerator would wait on the loop's condition.
        cpu = functools.partial(_on_a_cpu, num_slots=num_slots)
        first = lax.platform_dependent(ids, cpu=cpu, default=by_sorting)
    return jnp.where(ids < 0, -1, first)


def first_positions(ids: jax.Array, num_rows: int) -> jax.Array:
    """For each id the first position that holds it, and -1 for padding."""
    if not ids.size:
        return ids
    ids = _arrays.replicated(ids)
    ids = jnp.where(_arrays.in_range(ids, num_rows), ids, -1)
    # A slot for every row has no collisions, which long lists are slow to settle.
    is_short = num_rows <= 1 << _slot_bits(ids.size) + (ids.size >= _LONG)
    return _first_positions(ids, num_rows if is_short else None)


class Repeats(NamedTuple):
    """`first_positions`, and the ids with -1 in place of each repeat and of padding."""

    first: jax.Array
    distinct: jax.Array

    @classmethod
    def of(cls, ids: jax.Array, first: jax.Array) -> "Repeats":
        is_first = first == _arrays.positions(ids.size)
        return cls(first, jnp.where(is_first, _arrays.replicated(ids), -1))


def find_repeats(ids: jax.Array, num_rows: int) -> Repeats:
    return Repeats.of(ids, first_positions(ids, num_rows))


def find_repeats_in_each(lists: Sequence[tuple[jax.Array, int]]) -> list[Repeats]:
    """`find_repeats` for lists of one length, in one loop."""
    stack = jnp.stack([_arrays.replicated(ids) for ids, _ in lists])
    num_rows = np.array([[count] for _, count in lists], np.int32)
    stack = jnp.where(_arrays.in_range(stack, num_rows), stack, -1)
    found = lax.map(lambda ids: Repeats.of(ids, _first_positions(ids, None)), stack)
    return [
        Repeats(first, _xla.compute_ids_once(distinct, stack[0, 0]))
        for first, distinct in zip(*map(jnp.unstack, found), strict=True)
    ]


def if_aligned(
    ids: jax.Array,
    known_ids: jax.Array,
    known: jax.Array,
    otherwise: Callable[[], jax.Array],
) -> jax.Array:
    """`known`, a value for each of `known_ids`, if `ids` are those or padding."""
    if ids.shape != known_ids.shape:
        return otherwise()
    is_aligned = ((ids == known_ids) | (ids < 0)).all()
    axes = _arrays.axes_of((is_aligned, known))
    return lax.cond(
        is_aligned,
        lambda: _arrays.vary(known, axes),
        lambda: _arrays.vary(otherwise(), axes),
    )


def running_count(flags: jax.Array) -> jax.Array:
    return jnp.cumsum(flags, dtype=jnp.int32)


def compact(flags: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """The positions that are flagged, in order and then padded with -1; their count."""
    counts = running_count(flags)
    places = jnp.where(flags, counts - 1, -1)
    blank = jnp.full(length, -1, jnp.int32)
    return tables.put(blank, places, _arrays.positions(len(flags))), counts[-1]
