"""Finding repeated ids.

Each way of doing so gives every entry the first position that holds the same id. They
agree exactly, so the choice among them changes the speed alone.
"""

import collections
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_pd import _arrays, _xla
from jaxopt_pd._kernels import sorting, tables
from jaxopt_pd._kernels.compiled import calls
from jaxopt_pd._kernels.operation import Operation

_SLOTS_PER_ID = 4
_LONG = 2**14
# So many lists, each no longer than this, are searched by one piece of code.
_MANY, _SHORT = 4, 4096


def first_of_each_row(ids: jax.Array, num_rows: int) -> jax.Array:
    """The first position of each row among `ids`, or their number if it has none."""
    board, position = (
        jnp.full(num_rows, ids.size, jnp.int32),
        _arrays.positions(ids.size),
    )
    return board.at[ids].min(position, mode="drop", wrap_negative_indices=False)


def _first_in_slot(slots: jax.Array, num_slots: int) -> jax.Array:
    return tables.gather(first_of_each_row(slots, num_slots), slots)


def _slot_bits(length: int) -> int:
    return (_SLOTS_PER_ID * length - 1).bit_length()


def by_hashing(ids: jax.Array) -> jax.Array:
    """Ids hash to slots, the first in a slot wins, and losers try another hash.

    Every round settles at least one id, and as a rule all but a few percent.
    """
    bits = _slot_bits(ids.size)

    def vote(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        first, multiplier = carry
        slots = (ids.astype(jnp.uint32) * multiplier >> 32 - bits).astype(jnp.int32)
        slots = jnp.where(first < 0, slots, -1)
        winner = _first_in_slot(slots, 1 << bits)
        won = (first < 0) & (tables.gather(ids, winner) == ids)
        return jnp.where(won, winner, first), multiplier * jnp.uint32(0x2C1B3C6D)

    start = jnp.where(ids < 0, ids.size, -1).astype(jnp.int32), jnp.uint32(0x9E3779B1)
    return lax.while_loop(lambda carry: carry[0].min() < 0, vote, start)[0]


class Repeats(NamedTuple):
    """What is known of a list of ids.

    Attributes:
        first: For each id the first position that holds it, and -1 for padding.
        distinct: The ids, with -1 in place of each repeat and of padding.
        order: The positions, with those of equal ids together. Where nothing was sorted
            it is not needed, and they stay as they are.
    """

    first: jax.Array
    distinct: jax.Array
    order: jax.Array

    @classmethod
    def of(
        cls, ids: jax.Array, first: jax.Array, order: jax.Array | None = None
    ) -> "Repeats":
        position = _arrays.vary(_arrays.positions(len(ids)), _arrays.axes_of(ids))
        first = jnp.where(ids < 0, -1, first)
        distinct = jnp.where(first == position, ids, -1)
        return cls(first, distinct, position if order is None else order)

    @classmethod
    def of_distinct(cls, ids: jax.Array) -> "Repeats":
        return cls.of(ids, _arrays.positions(len(ids)))

    def without(self, is_gone: jax.Array) -> "Repeats":
        """When all entries of some ids have become padding."""
        first, distinct = (jnp.where(is_gone, -1, x) for x in self[:2])
        return Repeats(first, distinct, self.order)


def _search_on_a_cpu(ids: jax.Array, *, num_slots: int | None = None) -> Repeats:
    """There XLA sorts slowly."""
    first = by_hashing(ids) if num_slots is None else _first_in_slot(ids, num_slots)
    return Repeats.of(ids, first)


def _search_by_sorting(ids: jax.Array, *, num_slots: int | None = None) -> Repeats:
    """An accelerator would wait on the condition of a loop."""
    return Repeats.of(ids, *sorting.by_sorting(ids))


def _search_by_kernel(ids: jax.Array, *, num_slots: int | None = None) -> Repeats:
    order = lax.broadcasted_iota(jnp.int32, ids.shape, ids.ndim - 1)
    return Repeats(*calls.search(ids), order)


_search = Operation(_search_on_a_cpu, _search_by_sorting, _search_by_kernel)
_search_each = Operation(
    lambda ids: lax.map(_search_on_a_cpu, ids),
    jax.vmap(_search_by_sorting),
    _search_by_kernel,
)


@jax.jit
def _compare(ids: jax.Array) -> Repeats:
    return Repeats.of(ids, sorting.by_comparison(ids))


def find_repeats(ids: jax.Array, num_rows: int) -> Repeats:
    if not ids.size:
        return Repeats(ids, ids, ids)
    ids = _arrays.replicated(ids)
    ids = jnp.where(_arrays.in_range(ids, num_rows), ids, -1)
    if ids.size <= sorting.FEW:
        return _compare(ids)
    # A slot for every row has no collisions, which long lists are slow to settle.
    is_short = num_rows <= 1 << _slot_bits(ids.size) + (ids.size >= _LONG)
    return _search(ids, num_slots=num_rows if is_short else None)


def find_repeats_in_each(
    lists: Mapping[Hashable, tuple[jax.Array, int]],
) -> dict[Hashable, Repeats]:
    """Takes ids and a number of rows. XLA would compile a search for each table.

    It leaves out the lists of tiny tables, which are quicker to sum whole.
    """
    groups, found = collections.defaultdict(list), {}
    for key, (ids, num_rows) in lists.items():
        if 0 < len(ids) <= _SHORT and len(ids) < 16 * num_rows:
            groups[len(ids)].append(key)
    for group in (group for group in groups.values() if len(group) >= _MANY):
        together = _find_together([lists[key] for key in group])
        found.update(zip(group, together, strict=True))
    for key, (ids, num_rows) in lists.items():
        if key not in found and len(ids) < num_rows:
            found[key] = find_repeats(ids, num_rows)
    return found


def _find_together(lists: Sequence[tuple[jax.Array, int]]) -> list[Repeats]:
    """`find_repeats` for lists of one length, in one piece of code."""
    stack = jnp.stack([_arrays.replicated(ids) for ids, _ in lists])
    num_rows = np.array([[count] for _, count in lists], np.int32)
    stack = jnp.where(_arrays.in_range(stack, num_rows), stack, -1)
    search = jax.vmap(_compare) if stack.shape[1] <= sorting.FEW else _search_each
    return [
        Repeats(first, _xla.compute_ids_once(distinct, stack[0, 0]), order)
        for first, distinct, order in zip(*map(jnp.unstack, search(stack)), strict=True)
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
