"""A row of its own for each raw id."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks, _kernels, _xla
from jaxopt_pd._ids import buckets, devices, packing, sketch
from jaxopt_pd._rows import collectives
from jaxopt_pd._types import Integers

# Ids that need more than a glance go so many at a time, each compared with all others.
CHUNK = 128
_LARGEST = 2**31 - 1
# Batches may be assigned so far ahead of their steps, even across evictions.
PREFETCHED = 16
_Carry = TypeVar("_Carry")


class Vocabulary(NamedTuple):
    """Gives each raw 64-bit id a row of its own, inside `jit`. Make one with `empty`.

    It is a pytree of arrays: save it, and donate it, with the params and the state.
    Methods return a new vocabulary. It takes 46 bytes a row, besides the sketch of
    `min_count`.

    The last row is given to no id. An id without a row gets -1, which Flax's `Embed`
    and `table[rows]` read as that row, so they train it as the shared "unknown" row.
    `lookup` reads zeros.

    Attributes:
        ids: Each row's packed id, or padding if the row is free.
        size: How many ids it holds.
        refused: Occurrences that found no free row. It stops at `2**31 - 1`.
        sketch: The recent counts of ids that have no row, for `min_count`.

    Notes:
        `jax.export` accepts `find` with a symbolic batch size. The hash is public, and
        ids that are made to collide get the right rows, but slowly. `jit` cuts raw
        uint64 ids to uint32, so if their last axis has length 2, they look packed and
        are not refused.

    Examples:
        >>> vocab = jpd.Vocabulary.empty(3)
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
    last_seen: jax.Array  # for each row, the value of `calls` then; see _after_shrink
    free_rows: jax.Array  # from position `size` on; see free_rows
    buckets: jax.Array

    @classmethod
    def empty(cls, num_rows: int, *, min_count: int = 1) -> "Vocabulary":
        """A vocabulary of `num_rows` rows, with room for `num_rows - 1` ids.

        Args:
            num_rows: The rows of the table, at most `2**31 - 2`.
            min_count: An id gets a row in the call in which it has occurred so often,
                at most 65,535, and must do so again once it is removed. A sketch counts
                the ids that have no row, and admits about 1% of them early. When about
                `num_rows` of them are waiting, it starts to forget: an id then loses
                about one count for every `num_rows` occurrences of the others, so one
                that recurs more often than that is admitted. It takes 16 to 32 bytes a
                row, and twice that from 256 up.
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
        return jnp.where(self.is_held, since, -1)

    @property
    def is_held(self) -> jax.Array:
        """For each row, whether an id has it. Mask scores with it before `top_k`."""
        return packing.is_real(jnp.asarray(self.ids))

    def sample(self, key: chex.PRNGKey, shape: int | Sequence[int] = ()) -> jax.Array:
        """Rows drawn evenly, and with replacement, from those that hold an id.

        It costs the rows drawn. They are -1 if the vocabulary is empty.

        Examples:
            >>> _, vocab = jpd.Vocabulary.empty(100).assign(jpd.pack_ids(["JFK"]))
            >>> vocab.sample(jax.random.key(0), (3,)).tolist()
            [0, 0, 0]
        """
        ranks = draw_ranks(key, shape, checked(self).size)
        return held_rows(self.free_rows, self.size, ranks)

    def assign(
        self,
        packed: ArrayLike,
        *,
        axis_name: Hashable | None = None,
        local_axes: Hashable | None = None,
    ) -> tuple[jax.Array, "Vocabulary"]:
        """The rows of some ids, after giving one to each that is new.

        New ids take the lowest free rows, in the order in which they are admitted. In a
        jitted step that donates the vocabulary, it costs the batch. Devices that split
        a batch all end with the vocabulary that one would on the whole of it.

        Args:
            packed: From `pack_ids`, of any shape.
            axis_name: The axis of devices that splits the batch, or a tuple of them.
                `shard_map` shows these by itself. Under `pmap` or `check_vma=False`, or
                where each device is given a vocabulary, an axis that is named neither
                here nor in `local_axes` is an error.
            local_axes: An axis, or a tuple of them, along which ids are not exchanged,
                since those devices hold the same batch, or a vocabulary each.

        Returns:
            `(rows, vocabulary)`. The row is -1 for padding, an id not yet admitted, and
            one that finds no room.
        """
        vocab, packed = checked(self), packing.checked(packed)
        axes = devices.batch_axes(vocab, packed, axis_name, local_axes)
        if not _is_for_the_host(vocab, packed):
            return _assign(vocab, packed, axes)
        rows, vocab = _assign(vocab, padded(packed), axes)
        return unpadded(rows, packed), vocab

    def find(self, packed: ArrayLike) -> jax.Array:
        """The rows of some ids, or -1. It changes nothing, as serving needs."""
        vocab, packed = checked(self), packing.checked(packed)
        if not _is_for_the_host(vocab, packed):
            return _find(vocab.buckets, packed)
        return unpadded(_find(vocab.buckets, padded(packed)), packed)

    def remove(self, rows: Integers) -> "Vocabulary":
        """Frees some rows. It costs a pass over all rows.

        It sees no table: `reset_rows` gives the same rows a fresh start there.

        Args:
            rows: Indices, of which those outside the table are padding, or one boolean
                for each row.
        """
        return _remove(self, _whole(_checks.rows(rows, len(checked(self).ids))))

    def grow(self, num_rows: int) -> "Vocabulary":
        """A vocabulary of `num_rows` rows, in which each id keeps its row.

        The old last row is then free for an id. `grow_state(..., vocabulary=)` calls
        this, and also moves what that row has learned to the new last row.
        """
        check_growth(len(checked(self).ids), num_rows)
        return _grow(self, int(num_rows))

    def _remove_for_later(self, is_gone: jax.Array, wait: jax.Array) -> "Vocabulary":
        """`remove`, after which the rows go to no id for `wait` calls.

        Their `last_seen` lies so far ahead, which is at most `PREFETCHED`.
        """
        waits = (is_gone & self.is_held) | _waits(self, self.last_seen)
        until = self.calls + wait.astype(jnp.uint32)
        vocab = self._replace(last_seen=jnp.where(waits, until, self.last_seen))
        return _remove(vocab, is_gone)

    def _after_shrink(
        self, is_evicted: jax.Array, is_shown: jax.Array, steps: ArrayLike
    ) -> "Vocabulary":
        """Frees the evicted rows, but for those that a coming step may still train.

        A free last row has no use for `last_seen`, so that keeps the time of this call.

        Args:
            is_evicted: For each row.
            is_shown: For each row, whether a step has trained it since the last shrink.
            steps: How many steps the optimizer has taken.
        """
        return _after_shrink(checked(self), *map(_whole, (is_evicted, is_shown)), steps)


jax.export.register_namedtuple_serialization(
    Vocabulary, serialized_name="jaxopt_pd.Vocabulary"
)


def checked(vocab: Vocabulary) -> Vocabulary:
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


def check_growth(present: int, num_rows: int) -> None:
    if _checks.num_rows(num_rows) < present:
        raise ValueError(
            f"num_rows must be at least the present {present}, got {num_rows}."
            " To make room in a vocabulary of this size, evict ids."
        )


def _whole(rows: jax.Array) -> jax.Array:
    """Or the vocabulary would come to be split over devices as `rows` are."""
    if not _checks.is_traced(rows) and isinstance(rows.sharding, jax.NamedSharding):
        return jax.device_put(rows, rows.sharding.update(spec=jax.P()))
    return rows


def _is_for_the_host(vocab: Vocabulary, packed: jax.Array | np.ndarray) -> bool:
    """A batch that is laid out on a mesh is left there."""
    if any(map(_checks.is_traced, vocab)) or not _checks.is_for_the_host(packed):
        return False
    return isinstance(packed, np.ndarray) or len(packed.devices()) == 1


def padded(packed: jax.Array | np.ndarray) -> np.ndarray:
    flat = np.asarray(packed).reshape(-1, 2)
    return _checks.padded(flat, _checks.round_length(len(flat)), packing.PADDING)


def unpadded(rows: jax.Array | np.ndarray, packed: jax.Array | np.ndarray) -> jax.Array:
    return jax.device_put(
        np.asarray(rows)[: packed.size // 2].reshape(packed.shape[:-1])
    )


def for_chosen(
    is_chosen: jax.Array, step: Callable[[_Carry, jax.Array], _Carry], carry: _Carry
) -> _Carry:
    """Runs `step` on the chosen positions in order, in chunks padded with -1."""
    size = min(CHUNK, len(is_chosen))
    order, count = _kernels.compact(is_chosen, -(-len(is_chosen) // size) * size)

    def turn(start: jax.Array, carry: _Carry) -> _Carry:
        return step(carry, lax.dynamic_slice_in_dim(order, start, size))

    return _xla.in_steps(count, size, turn, carry)


def _flat(packed: jax.Array) -> jax.Array:
    return _arrays.replicated(packed).reshape(-1, 2)


def _shaped_like(packed: jax.Array, rows: jax.Array) -> jax.Array:
    rows = rows.reshape(packed.shape[:-1])
    if (sharding := _arrays.explicit_sharding(packed)) is None:
        return rows
    return jax.sharding.reshard(rows, sharding.update(spec=jax.P(*sharding.spec[:-1])))


def _settle(
    table: jax.Array, flat: jax.Array, rows: jax.Array, is_open: jax.Array
) -> jax.Array:
    """`rows`, with those that are open searched for in full."""

    def settle(rows: jax.Array, places: jax.Array) -> jax.Array:
        found = _search_chunk(table, _kernels.gather(flat, places), places >= 0)
        return _kernels.put(rows, places, found)

    return for_chosen(is_open, settle, rows)


def _search_chunk(
    table: jax.Array, packed: jax.Array, is_given: jax.Array
) -> jax.Array:
    rows = jnp.where(is_given, buckets.glance(table, packed), -1)
    return buckets.search_further(table, packed, rows)


def _glance(table: jax.Array, flat: jax.Array) -> jax.Array:
    return jnp.where(packing.is_real(flat), buckets.glance(table, flat), -1)


@jax.jit
def _find(table: jax.Array, packed: jax.Array) -> jax.Array:
    if not packed.size:
        return jnp.zeros(packed.shape[:-1], jnp.int32)
    flat = _flat(packed)
    rows = _glance(table, flat)
    if jax.export.is_symbolic_dim(packed.size):  # Chunks need a known length.
        return _shaped_like(packed, buckets.search_further(table, flat, rows))
    return _shaped_like(packed, _settle(table, flat, rows, rows == buckets.FURTHER))


def draw_ranks(
    key: chex.PRNGKey, shape: int | Sequence[int], size: jax.Array
) -> jax.Array:
    shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    return jax.random.randint(key, shape, 0, size, jnp.int32)


@jax.jit
def held_rows(free_rows: jax.Array, size: jax.Array, ranks: jax.Array) -> jax.Array:
    """A different held row for each rank below `size`, and -1 for other ranks.

    In rising order, that is the rank plus the number of free rows below it.
    """

    def halve(search: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        stride, below = search
        more = below + stride
        held_below = _kernels.gather(free_rows, size + more - 1) - (more - 1)
        fits = (more <= len(free_rows) - size) & (held_below <= ranks)
        return stride // 2, jnp.where(fits, more, below)

    start = jnp.int32(1 << len(free_rows).bit_length() - 1), jnp.zeros_like(ranks)
    _, below = _arrays.while_loop(lambda search: search[0] > 0, halve, start)
    listed = _kernels.gather(free_rows, ranks)
    rows = jnp.where(listed < 0, ~listed, ranks + below)
    return jnp.where(_arrays.in_range(ranks, size), rows, -1)


def _are_equal(packed: jax.Array) -> jax.Array:
    low, high = packed[:, 0], packed[:, 1]
    return (low[None] == low[:, None]) & (high[None] == high[:, None])


def _admit(
    vocab: Vocabulary, packed: jax.Array, places: jax.Array, times: jax.Array
) -> tuple[jax.Array, Vocabulary]:
    """The rows of a chunk of ids, of which earlier chunks may have admitted some."""
    rows = _search_chunk(vocab.buckets, packed, places >= 0)
    position, are_equal = _arrays.positions(len(packed)), _are_equal(packed)
    first = jnp.where(are_equal, position[None], len(packed)).min(1)
    is_due = is_absent = (places >= 0) & (rows < 0)
    earlier = sketch.estimate(vocab.sketch, packed)
    counts = jnp.where(are_equal, times[None], 0).sum(1, dtype=jnp.int32)
    if sketch.is_needed(vocab.sketch):
        is_due &= earlier + counts >= vocab.min_count

    is_new = is_due & (first == position)
    rank = vocab.size + _kernels.running_count(is_new) - 1
    # The free rows end with those that must not be given out.
    new = _free_row(vocab, rank)
    is_new &= (rank < len(vocab.ids)) & (new != len(vocab.ids) - 1)
    some_wait = _kernels.gather(vocab.free_rows, rank) < 0
    is_new &= ~(some_wait & _waits(vocab, _kernels.gather(vocab.last_seen, new)))
    new = jnp.where(is_new, new, -1)
    rows = jnp.maximum(rows, _kernels.gather(new, first))

    if sketch.is_needed(vocab.sketch):
        # An id that gets a row takes its counts out, and so will have to earn it again.
        raised = jnp.clip(vocab.min_count - earlier, 0, counts)
        changes = jnp.where(is_absent & (first == position), raised, 0)
        counters = sketch.add(
            vocab.sketch, packed, jnp.where(is_new, -earlier, changes)
        )
        vocab = vocab._replace(sketch=sketch.age(counters, vocab.calls, places[0]))
    refused = jnp.where(is_due & (rows < 0), times, 0).sum(dtype=jnp.int32)
    return rows, vocab._replace(
        ids=_kernels.put(vocab.ids, new, packed),
        size=vocab.size + is_new.sum(dtype=jnp.int32),
        refused=vocab.refused + jnp.minimum(refused, _LARGEST - vocab.refused),
        buckets=buckets.insert(vocab.buckets, packed, new),
    )


def assign_flat(
    vocab: Vocabulary, flat: jax.Array, times: jax.Array | None = None
) -> tuple[jax.Array, Vocabulary]:
    """Each entry stands for one occurrence, or for so many `times`."""

    def admit(
        carry: tuple[jax.Array, Vocabulary], places: jax.Array
    ) -> tuple[jax.Array, Vocabulary]:
        packed = _arrays.where_rows(
            places >= 0, _kernels.gather(flat, places), packing.PADDING
        )
        own = jnp.ones_like(places) if times is None else _kernels.gather(times, places)
        found, vocab = _admit(carry[1], packed, places, own)
        return _kernels.put(carry[0], places, found), vocab

    rows, is_real = _glance(vocab.buckets, flat), packing.is_real(flat)
    rows, vocab = for_chosen(is_real & (rows < 0), admit, (rows, vocab))
    if sketch.is_needed(vocab.sketch):  # A later chunk may have admitted an id.
        rows = _settle(vocab.buckets, flat, rows, is_real & (rows < 0))
        # The next call must not write the buckets before that search has read them.
        vocab = vocab._replace(size=_xla.depend_on((rows < 0).any(), vocab.size))
    now = jnp.broadcast_to(vocab.calls, rows.shape)
    return rows, vocab._replace(last_seen=_kernels.put_many(vocab.last_seen, rows, now))


@functools.partial(jax.jit, static_argnames="axes")
def _assign(
    vocab: Vocabulary, packed: jax.Array, axes: tuple[Hashable, ...]
) -> tuple[jax.Array, Vocabulary]:
    vocab = vocab._replace(calls=vocab.calls + 1)
    if not packed.size:
        return jnp.zeros(packed.shape[:-1], jnp.int32), vocab
    flat = _flat(packed)
    if not axes:
        rows, vocab = assign_flat(vocab, flat)
    else:
        rows, vocab = assign_flat(vocab, collectives.all_gather(flat, axes))
        rows = rows.reshape(-1, len(flat))[lax.axis_index(axes)]
    return _shaped_like(packed, rows), vocab


def _waits(vocab: Vocabulary, last_seen: jax.Array) -> jax.Array:
    return last_seen - vocab.calls - 1 < PREFETCHED


def free_rows(vocab: Vocabulary) -> jax.Array:
    """The held rows, and then the free ones in the order in which they are given out.

    That order rises, which `sample` relies on, unless some rows wait. Then those go
    last, and all entries are complemented to say so.
    """
    every = _arrays.positions(len(vocab.ids))
    is_free, waits = ~vocab.is_held, _waits(vocab, vocab.last_seen)
    is_late = is_free & (waits | (every == len(every) - 1))
    free, late = map(_kernels.running_count, (is_free, is_late))
    places = jnp.where(is_free, vocab.size + free - late - 1, every - free)
    places = jnp.where(is_late, len(every) - late[-1] + late - 1, places)
    return _kernels.put(every, places, jnp.where(waits.any(), ~every, every))


def _free_row(vocab: Vocabulary, places: jax.Array) -> jax.Array:
    rows = _kernels.gather(vocab.free_rows, places)
    return jnp.maximum(rows, ~rows)


def new_rows(vocab: Vocabulary, place: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A chunk of the rows given out since `size` was `place`, and their ids."""
    places = place + _arrays.positions(CHUNK)
    rows = jnp.where(places < vocab.size, _free_row(vocab, places), -1)
    return rows, _kernels.gather(vocab.ids, rows)


@jax.jit
def _remove(vocab: Vocabulary, rows: jax.Array) -> Vocabulary:
    if rows.dtype != bool:
        blank = jnp.zeros(len(vocab.ids), bool)
        rows = _kernels.put(blank, rows, jnp.ones_like(rows, bool))
    is_gone = _arrays.replicated(rows) & packing.is_real(vocab.ids)

    def delete(table: jax.Array, rows: jax.Array) -> jax.Array:
        return buckets.delete(table, _kernels.gather(vocab.ids, rows), rows >= 0)

    def forget(counters: jax.Array, rows: jax.Array) -> jax.Array:
        packed = _kernels.gather(vocab.ids, rows)
        changes = jnp.where(rows >= 0, -sketch.estimate(counters, packed), 0)
        return sketch.add(counters, packed, changes)

    if sketch.is_needed(vocab.sketch):  # A stored or grown one may count held ids.
        vocab = vocab._replace(sketch=for_chosen(is_gone, forget, vocab.sketch))
    vocab = vocab._replace(
        ids=_arrays.where_rows(~is_gone, vocab.ids, packing.PADDING),
        size=vocab.size - is_gone.sum(dtype=jnp.int32),
        buckets=for_chosen(is_gone, delete, vocab.buckets),
    )
    return vocab._replace(free_rows=free_rows(vocab))


@jax.jit
def _after_shrink(
    vocab: Vocabulary, is_evicted: jax.Array, is_shown: jax.Array, steps: ArrayLike
) -> Vocabulary:
    idle, last = vocab.idle, len(vocab.ids) - 1
    since = jnp.minimum(vocab.calls - vocab.last_seen[last], _LARGEST).astype(jnp.int32)
    is_awaited = _arrays.in_range(idle, since) & ~_arrays.replicated(is_shown)
    # The latest calls are ahead of their steps. If the steps are as many or more, one
    # call may serve several of them, and only the rows that await one can tell.
    ahead = (vocab.calls - jnp.asarray(steps).astype(jnp.uint32)).astype(jnp.int32)
    ahead = jnp.where(
        ahead > 0,
        jnp.minimum(ahead, jnp.maximum(since, PREFETCHED)),  # A step may call twice.
        jnp.where(is_awaited, idle + 1, 0).max(),
    )
    is_settled = ~is_awaited & (idle >= ahead)
    vocab = _remove(vocab, _arrays.replicated(is_evicted) & is_settled)
    is_unknown = (_arrays.positions(len(idle)) == last) & ~vocab.is_held
    return vocab._replace(last_seen=jnp.where(is_unknown, vocab.calls, vocab.last_seen))


@functools.partial(jax.jit, static_argnames="num_rows")
def _grow(vocab: Vocabulary, num_rows: int) -> Vocabulary:
    def insert(table: jax.Array, rows: jax.Array) -> jax.Array:
        return buckets.insert(table, _kernels.gather(vocab.ids, rows), rows)

    added = 0, num_rows - len(vocab.ids)
    grown = vocab._replace(
        ids=jnp.pad(vocab.ids, (added, (0, 0)), constant_values=packing.PADDING),
        sketch=sketch.grow(vocab.sketch, num_rows),
        last_seen=jnp.pad(vocab.last_seen, added, "edge"),  # for _after_shrink
        buckets=for_chosen(vocab.is_held, insert, buckets.empty(num_rows)),
    )
    return grown._replace(free_rows=free_rows(grown))
