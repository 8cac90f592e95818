"""What each owner does on its device, to its own rows of one vocabulary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_pd import _arrays, _kernels
from jaxopt_pd._ids import buckets, packing, sketch, vocabulary
from jaxopt_pd._ids.vocabulary import Vocabulary
from jaxopt_pd._random import scrambled


class Resident(NamedTuple):
    """A vocabulary, or its parts, with all that has a row for each of its rows."""

    vocabulary: Vocabulary
    is_written: jax.Array
    arrays: list[jax.Array]

    @property
    def columns(self) -> list[jax.Array]:
        vocab = self.vocabulary
        return [vocab.ids, vocab.last_seen, self.is_written, *self.arrays]


def read(own: Resident, rows: jax.Array) -> list[jax.Array]:
    return [_kernels.gather(x, rows) for x in own.columns]


def write(own: Resident, rows: jax.Array, blocks: list[jax.Array]) -> Resident:
    """Gives rows to other ids, or frees them. `recount` must follow if it frees any."""
    vocab, new = own.vocabulary, blocks[0]
    old = _kernels.gather(vocab.ids, rows)

    def delete(table: jax.Array, places: jax.Array) -> jax.Array:
        return buckets.delete(table, _kernels.gather(old, places), places >= 0)

    def insert(table: jax.Array, places: jax.Array) -> jax.Array:
        own_rows = _kernels.gather(rows, places, fill=-1)
        return buckets.insert(table, _kernels.gather(new, places), own_rows)

    table = vocab.buckets
    for ids, change in ((old, delete), (new, insert)):
        table = vocabulary.for_chosen((rows >= 0) & packing.is_real(ids), change, table)
    ids, last_seen, is_written, *arrays = (
        _kernels.put_distinct(x, rows, block)
        for x, block in zip(own.columns, blocks, strict=True)
    )
    vocab = vocab._replace(ids=ids, last_seen=last_seen, buckets=table)
    return Resident(vocab, is_written, arrays)


def recount(vocab: Vocabulary) -> Vocabulary:
    size = vocab.is_held.sum(dtype=jnp.int32).reshape(vocab.size.shape)
    vocab = vocab._replace(size=size)
    return vocab._replace(free_rows=vocabulary.free_rows(vocab))


def checksums(own: Resident) -> jax.Array:
    """Two words for each row, of which either changes with any bit of the row."""

    def of_column(number: int, x: jax.Array) -> jax.Array:
        x = x.astype(jnp.uint8) if x.dtype == bool else x
        unsigned = np.dtype(f"u{min(x.dtype.itemsize, 4)}")
        words = lax.bitcast_convert_type(x, unsigned).astype(jnp.uint32)
        shape = 1, *words.shape[1:]
        salts = np.random.RandomState(number).randint(0, 2**32, (2, *shape), np.uint32)
        axes = range(1, words.ndim)
        sums = (scrambled(words ^ x).sum(axes, jnp.uint32) for x in salts)
        return _arrays.replicated(jnp.stack(list(sums), -1))

    first, *others = (of_column(*x) for x in enumerate(own.columns))
    return sum(others, first)


def allow(ceiling: jax.Array, packed: jax.Array) -> jax.Array:
    """A copy of a sketch, in which the counters of these ids may rise to any height."""
    counters = jnp.where(
        packing.is_real(packed)[None], sketch.counters(ceiling, packed), -1
    )
    most = jnp.full(counters.size, np.iinfo(ceiling.dtype).max, ceiling.dtype)
    return _kernels.put(ceiling, counters.ravel(), most)


def exceeds(counts: jax.Array, ceiling: jax.Array) -> jax.Array:
    return (counts > ceiling).any(keepdims=True)
