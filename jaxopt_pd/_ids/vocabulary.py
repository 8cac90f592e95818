"""A row of its own for each raw id."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks, _kernels
from jaxopt_pd._ids import buckets, packing, sketch
from jaxopt_pd._rows import collectives
from jaxopt_pd._types import Integers

# Ids that need more than a glance go so many at a time, each compared with all others.
_CHUNK = 128
_LARGEST = 2**31 - 1
_Carry = TypeVar("_Carry")


class Vocabulary(NamedTuple):
    """Gives each raw 64-bit id a row of its own, inside `jit`. Make one with `empty`.

    It is a pytree of arrays: save it, and donate it, with the params and the state.
    Methods return a new vocabulary. It takes 46 bytes a row, besides the sketch of
    `min_count`.

    Attributes:
        ids: Each row's packed id, or padding if the row is free.
        size: How many ids it holds.
        refused: Occurrences that found no free row. It stops at `2**31 - 1`.
        sketch: The counts for `min_count`. Replace it with zeros to count afresh.

    Examples:
        >>> vocab = jpd.Vocabulary.empty(2)
        >>> rows, vocab = vocab.assign(jpd.pack_ids([2**40, "JFK", 2**40, 7, None]))
        >>> rows.tolist(), int(vocab.refused)
        ([0, 1, 0, -1, -1], 1)
    """

    ids: jax.Array
    size: jax.Array
    refused: jax.Array
    sketch: jax.Array
    min_count: jax.Array
    calls: jax.Array  # of assign, modulo 2**32
    last_seen: jax.Array  # for each row, the value of `calls` then
    free_rows: jax.Array  # in rising order, from position `size` on
    buckets: jax.Array

    @classmethod
    def empty(cls, num_rows: int, *, min_count: int = 1) -> "Vocabulary":
        """A vocabulary with room for exactly `num_rows` ids.

        Args:
            num_rows: The rows of the table, at most `2**31 - 2`.
            min_count: An id gets a row in the call in which it has occurred so often,
                at most 65,535. A sketch counts them, and may admit an id early, but
                never late. It takes 16 to 32 bytes a row, and twice that from 256 up.
        """
        num_rows = _checks.num_rows(num_rows)
        min_count = _checks.integer("min_count", min_count, 1, 2**16 - 1)
        return cls(
            ids=jnp.full((num_rows, 2), packing.PADDING),
            size=jnp.zeros((), jnp.int32),
            refused=jnp.zeros((), jnp.int32),
            sketch=sketch.empty(num_rows, min_count),
            min_count=jnp.array(min_count, jnp.int32),
            calls=jnp.zeros((), jnp.uint32),
            last_seen=jnp.zeros(num_rows, jnp.uint32),
            free_rows=_arrays.positions(num_rows),
            buckets=buckets.empty(num_rows),
        )

    @property
    def idle(self) -> jax.Array:
        """For each row, the calls of `assign` since it was last seen, or -1 if free."""
        calls = jnp.expand_dims(self.calls, -1)
        since = jnp.minimum(calls - self.last_seen, _LARGEST).astype(jnp.int32)
        return jnp.where(packing.is_real(self.ids), since, -1)

    def assign(
        self, packed: ArrayLike, *, axis_name: Hashable | None = None
    ) -> tuple[jax.Array, "Vocabulary"]:
        """The rows of some ids, after giving one to each that is new.

        A new id takes the lowest free row, in order of first occurrence. In a jitted
        step that donates the vocabulary, it costs the batch.

        Args:
            packed: From `pack_ids`, of any shape.
            axis_name: The axis of `pmap` or `shard_map` that splits the batch. All
                devices then end with the vocabulary that one would on the whole batch.

        Returns:
            `(rows, vocabulary)`. The row is -1 for padding, an id not yet admitted, and
            one that finds no room, so read the table with `lookup`.
        """
        return _assign(_checked(self), packing.checked(packed), axis_name)

    def find(self, packed: ArrayLike) -> jax.Array:
        """The rows of some ids, or -1. It changes nothing, as serving needs."""
        return _find(_checked(self).buckets, packing.checked(packed))

    def remove(self, rows: Integers) -> "Vocabulary":
        """Frees some rows. It costs a pass over all rows.

        Call `reset_rows` on them too, or their next ids inherit what they learned.

        Args:
            rows: Indices, of which those outside the table are padding, or one boolean
                for each row.
        """
        rows = _checks.rows(rows, len(_checked(self).ids))
        if not _checks.is_traced(rows) and isinstance(rows.sharding, jax.NamedSharding):
            # Or the vocabulary would come to be split over devices as they are.
            rows = jax.device_put(rows, rows.sharding.update(spec=jax.P()))
        return _remove(self, rows)

    def grow(self, num_rows: int) -> "Vocabulary":
        """A vocabulary with room for `num_rows` ids, in which each keeps its row.

        The sketch of `min_count` stays as full as it was, however much it grows.
        """
        if _checks.num_rows(num_rows) < len(_checked(self).ids):
            raise ValueError(
                f"num_rows must be at least the present {len(self.ids)}, got"
                f" {num_rows}. To make room in a vocabulary of this size, remove rows."
            )
        return _grow(self, int(num_rows))


def _checked(vocab: Vocabulary) -> Vocabulary:
    """Restoring into a target of another size, or stacking replicas, gives no error."""
    num_rows = np.shape(vocab.ids)[0]
    shapes = [np.shape(x) for x in (vocab.ids, vocab.last_seen, vocab.buckets)]
    if shapes != [(num_rows, 2), (num_rows,), buckets.shape(num_rows)]:
        raise ValueError(
            f"The vocabulary's ids, last_seen and buckets have shapes {shapes}, which"
            " do not belong together. Change its size with grow alone, and outside pmap"
            " take one replica: jax.tree.map(lambda x: x[0], vocab)."
        )
    return vocab


def _for_chosen(
    is_chosen: jax.Array, step: Callable[[_Carry, jax.Array], _Carry], carry: _Carry
) -> _Carry:
    """Runs `step` on the chosen positions in order, in chunks padded with -1."""
    size = min(_CHUNK, len(is_chosen))
    order, count = _kernels.compact(is_chosen, -(-len(is_chosen) // size) * size)

    def turn(state: tuple[jax.Array, _Carry]) -> tuple[jax.Array, _Carry]:
        start, carry = state
        return start + size, step(carry, lax.dynamic_slice_in_dim(order, start, size))

    return _arrays.while_loop(lambda x: x[0] < count, turn, (jnp.int32(0), carry))[1]


def _flat(packed: jax.Array) -> jax.Array:
    return _arrays.replicated(packed).reshape(-1, 2)


def _shaped_like(packed: jax.Array, rows: jax.Array) -> jax.Array:
    rows = rows.reshape(packed.shape[:-1])
    if (sharding := _arrays.explicit_sharding(packed)) is None:
        return rows
    return jax.sharding.reshard(rows, sharding.update(spec=jax.P(*sharding.spec[:-1])))


def _search(table: jax.Array, flat: jax.Array) -> jax.Array:
    def settle(rows: jax.Array, places: jax.Array) -> jax.Array:
        open_rows = jnp.where(places < 0, -1, buckets.FURTHER).astype(jnp.int32)
        found = buckets.search_further(table, _kernels.take(flat, places), open_rows)
        return _kernels.put(rows, places, found)

    rows = jnp.where(packing.is_real(flat), buckets.glance(table, flat), -1)
    return _for_chosen(rows == buckets.FURTHER, settle, rows)


@jax.jit
def _find(table: jax.Array, packed: jax.Array) -> jax.Array:
    if not packed.size:
        return jnp.zeros(packed.shape[:-1], jnp.int32)
    return _shaped_like(packed, _search(table, _flat(packed)))


def _are_equal(packed: jax.Array) -> jax.Array:
    low, high = packed[:, 0], packed[:, 1]
    return (low[None] == low[:, None]) & (high[None] == high[:, None])


def _count(vocab: Vocabulary, flat: jax.Array, is_absent: jax.Array) -> Vocabulary:
    def add(counters: jax.Array, places: jax.Array) -> jax.Array:
        packed = _kernels.take(flat, places)
        counts = (_are_equal(packed) & (places >= 0)[None]).sum(1, dtype=jnp.int32)
        return sketch.add(counters, packed, counts, vocab.min_count)

    return vocab._replace(sketch=_for_chosen(is_absent, add, vocab.sketch))


def _admit(
    vocab: Vocabulary, packed: jax.Array, is_given: jax.Array
) -> tuple[jax.Array, Vocabulary]:
    """The rows of a chunk of ids, of which earlier chunks may have admitted some."""
    rows = jnp.where(is_given, buckets.glance(vocab.buckets, packed), -1)
    rows = buckets.search_further(vocab.buckets, packed, rows)
    position = _arrays.positions(len(packed))
    first = jnp.where(_are_equal(packed), position[None], len(packed)).min(1)
    is_new = is_given & (rows < 0) & (first == position)
    rank = _kernels.running_count(is_new) - 1
    is_new &= rank < len(vocab.ids) - vocab.size
    new = jnp.where(is_new, _kernels.take(vocab.free_rows, vocab.size + rank), -1)
    return jnp.maximum(rows, _kernels.take(new, first)), vocab._replace(
        ids=_kernels.put(vocab.ids, new, packed),
        size=vocab.size + is_new.sum(dtype=jnp.int32),
        buckets=buckets.insert(vocab.buckets, packed, new),
    )


def _assign_flat(vocab: Vocabulary, flat: jax.Array) -> tuple[jax.Array, Vocabulary]:
    if sketch.is_needed(vocab.sketch):
        rows = _search(vocab.buckets, flat)
        is_due = packing.is_real(flat) & (rows < 0)
        vocab = _count(vocab, flat, is_due)
        is_due &= sketch.estimate(vocab.sketch, flat) >= vocab.min_count
    else:
        rows = jnp.where(packing.is_real(flat), buckets.glance(vocab.buckets, flat), -1)
        is_due = packing.is_real(flat) & (rows < 0)

    def admit(
        carry: tuple[jax.Array, Vocabulary], places: jax.Array
    ) -> tuple[jax.Array, Vocabulary]:
        packed = _arrays.where_rows(
            places >= 0, _kernels.take(flat, places), packing.PADDING
        )
        found, vocab = _admit(carry[1], packed, places >= 0)
        refused = ((places >= 0) & (found < 0)).sum(dtype=jnp.int32)
        refused = vocab.refused + jnp.minimum(refused, _LARGEST - vocab.refused)
        return _kernels.put(carry[0], places, found), vocab._replace(refused=refused)

    rows, vocab = _for_chosen(is_due, admit, (rows, vocab))
    now = jnp.broadcast_to(vocab.calls, rows.shape)
    return rows, vocab._replace(last_seen=_kernels.put(vocab.last_seen, rows, now))


@functools.partial(jax.jit, static_argnames="axis_name")
def _assign(
    vocab: Vocabulary, packed: jax.Array, axis_name: Hashable | None
) -> tuple[jax.Array, Vocabulary]:
    vocab = vocab._replace(calls=vocab.calls + 1)
    if not packed.size:
        return jnp.zeros(packed.shape[:-1], jnp.int32), vocab
    flat = _flat(packed)
    if axis_name is None:
        rows, vocab = _assign_flat(vocab, flat)
    else:
        rows, vocab = _assign_flat(vocab, collectives.all_gather(flat, axis_name))
        rows = rows.reshape(-1, len(flat))[lax.axis_index(axis_name)]
    return _shaped_like(packed, rows), vocab


def _free_rows(ids: jax.Array, size: jax.Array) -> jax.Array:
    is_free = ~packing.is_real(ids)
    places = jnp.where(is_free, size + _kernels.running_count(is_free) - 1, -1)
    every = _arrays.positions(len(ids))
    return _kernels.put(every, places, every)


@jax.jit
def _remove(vocab: Vocabulary, rows: jax.Array) -> Vocabulary:
    if rows.dtype != bool:
        blank = jnp.zeros(len(vocab.ids), bool)
        rows = _kernels.put(blank, rows, jnp.ones_like(rows, bool))
    is_gone = _arrays.replicated(rows) & packing.is_real(vocab.ids)

    def delete(table: jax.Array, rows: jax.Array) -> jax.Array:
        return buckets.delete(table, _kernels.take(vocab.ids, rows), rows >= 0)

    ids = _arrays.where_rows(~is_gone, vocab.ids, packing.PADDING)
    size = vocab.size - is_gone.sum(dtype=jnp.int32)
    return vocab._replace(
        ids=ids,
        size=size,
        free_rows=_free_rows(ids, size),
        buckets=_for_chosen(is_gone, delete, vocab.buckets),
    )


@functools.partial(jax.jit, static_argnames="num_rows")
def _grow(vocab: Vocabulary, num_rows: int) -> Vocabulary:
    def insert(table: jax.Array, rows: jax.Array) -> jax.Array:
        return buckets.insert(table, _kernels.take(vocab.ids, rows), rows)

    added = 0, num_rows - len(vocab.ids)
    ids = jnp.pad(vocab.ids, (added, (0, 0)), constant_values=packing.PADDING)
    return vocab._replace(
        ids=ids,
        sketch=sketch.grow(vocab.sketch, num_rows),
        last_seen=jnp.pad(vocab.last_seen, added),
        free_rows=_free_rows(ids, vocab.size),
        buckets=_for_chosen(
            packing.is_real(vocab.ids), insert, buckets.empty(num_rows)
        ),
    )
