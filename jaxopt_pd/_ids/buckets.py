"""A hash table from packed ids to rows. Its layout and hash are a stored format.

A bucket is 16 words, one cache line: five low words, five high words, five rows (plus
1, so that 0 is a free slot), and how many ids have passed it for a later bucket. A
search stops at a bucket that none has passed, so removal leaves nothing behind.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_pd import _arrays, _kernels
from jaxopt_pd._random import scrambled

FURTHER = -2  # in place of a row
_SLOTS = 5
_LOW, _HIGH, _ROW, _PASSED = range(0, 4 * _SLOTS, _SLOTS)


def shape(num_rows: int) -> tuple[int, int]:
    """It takes 30 bytes a row, and is at most 43% full."""
    return -(-15 * num_rows // 32), _PASSED + 1


def empty(num_rows: int) -> jax.Array:
    return jnp.zeros(shape(num_rows), jnp.uint32)


def hash_of(packed: jax.Array, number: int) -> jax.Array:
    """One of a family of 32-bit hashes."""
    offset = np.uint32((number + 1) * 0x9E3779B9 % 2**32)
    return scrambled(scrambled(packed[..., 1] + offset) ^ packed[..., 0])


def _home(buckets: jax.Array, packed: jax.Array) -> jax.Array:
    return lax.rem(hash_of(packed, 0), np.uint32(len(buckets))).astype(jnp.int32)


def _next(buckets: jax.Array, at: jax.Array) -> jax.Array:
    return jnp.where(at == len(buckets) - 1, 0, at + 1)


def _held(bucket: jax.Array, packed: jax.Array) -> list[jax.Array]:
    """For each slot its row plus 1, or 0 if it does not hold the id."""
    low, high = packed[:, 0], packed[:, 1]
    return [
        jnp.where(
            (bucket[:, _LOW + i] == low) & (bucket[:, _HIGH + i] == high),
            bucket[:, _ROW + i],
            0,
        )
        for i in range(_SLOTS)
    ]


def _look(buckets: jax.Array, at: jax.Array, packed: jax.Array) -> jax.Array:
    bucket = _kernels.gather(buckets, at)
    first, *others = _held(bucket, packed)
    rows = sum(others, first).astype(jnp.int32) - 1
    return jnp.where((rows < 0) & (bucket[:, _PASSED] != 0), FURTHER, rows)


def glance(buckets: jax.Array, packed: jax.Array) -> jax.Array:
    """Each id's row, or -1, or `FURTHER` if its first bucket does not tell."""
    return _look(buckets, _home(buckets, packed), packed)


class _Search(NamedTuple):
    rows: jax.Array
    at: jax.Array
    turns: jax.Array


def search_further(buckets: jax.Array, packed: jax.Array, rows: jax.Array) -> jax.Array:
    """Settles the `rows` that `glance` left open."""

    def is_open(search: _Search) -> jax.Array:
        return (search.rows.min() == FURTHER) & (search.turns < len(buckets))

    def turn(search: _Search) -> _Search:
        at = _next(buckets, search.at)
        found = _look(buckets, at, packed)
        rows = jnp.where(search.rows == FURTHER, found, search.rows)
        return _Search(rows, at, search.turns + 1)

    start = _Search(rows, _home(buckets, packed), jnp.int32(1))
    return jnp.maximum(_arrays.while_loop(is_open, turn, start).rows, -1)


def _write(
    buckets: jax.Array, at: jax.Array, slots: jax.Array, entries: jax.Array
) -> jax.Array:
    """Sets a slot of each bucket to a low word, a high word and a row. -1 skips."""
    columns = slots[:, None] + np.array([[_LOW, _HIGH, _ROW]], np.int32)
    place = buckets.at[at[:, None], columns]
    return place.set(entries, mode="drop", wrap_negative_indices=False)


def _count_passing(buckets: jax.Array, at: jax.Array, change: int) -> jax.Array:
    place = buckets.at[at, _PASSED]
    word = np.uint32(change % 2**32)
    return place.add(word, mode="drop", wrap_negative_indices=False)


_Walk = tuple[jax.Array, jax.Array]  # the buckets, and where each id is, or -1


def _is_walking(walk: _Walk) -> jax.Array:
    return walk[1].max() >= 0


def insert(buckets: jax.Array, packed: jax.Array, rows: jax.Array) -> jax.Array:
    """Adds a few distinct, absent ids. Those with the row -1 are skipped."""
    entries = jnp.column_stack([packed, (rows + 1).astype(jnp.uint32)])
    position = _arrays.positions(len(rows))
    is_earlier = position[None] < position[:, None]

    def turn(walk: _Walk) -> _Walk:
        buckets, at = walk
        rivals = ((at[None] == at[:, None]) & is_earlier).sum(1, dtype=jnp.int32)
        bucket, free, slots = _kernels.gather(buckets, at), 0, jnp.zeros_like(at)
        for i in range(_SLOTS):  # Each id leaves a free slot for every earlier rival.
            free += (bucket[:, _ROW + i] == 0).astype(jnp.int32)
            slots += (free <= rivals).astype(jnp.int32)
        passing = jnp.where(slots == _SLOTS, at, -1)
        buckets = _write(buckets, jnp.where(passing < 0, at, -1), slots, entries)
        onward = jnp.where(passing < 0, -1, _next(buckets, at))
        return _count_passing(buckets, passing, 1), onward

    start = buckets, jnp.where(rows < 0, -1, _home(buckets, packed))
    return _arrays.while_loop(_is_walking, turn, start)[0]


def delete(buckets: jax.Array, packed: jax.Array, is_chosen: jax.Array) -> jax.Array:
    """Takes out distinct ids that are present."""
    blank = jnp.zeros((len(packed), 3), jnp.uint32)

    def turn(walk: _Walk) -> _Walk:
        buckets, at = walk
        bucket = _kernels.gather(buckets, at)
        held = jnp.stack(_held(bucket, packed), -1) != 0
        passing = jnp.where(held.any(-1) | (bucket[:, _PASSED] == 0), -1, at)
        slots = held.argmax(-1).astype(jnp.int32)
        buckets = _write(buckets, jnp.where(held.any(-1), at, -1), slots, blank)
        onward = jnp.where(passing < 0, -1, _next(buckets, at))
        return _count_passing(buckets, passing, -1), onward

    start = buckets, jnp.where(is_chosen, _home(buckets, packed), -1)
    return _arrays.while_loop(_is_walking, turn, start)[0]
