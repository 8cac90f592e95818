"""What the table knows of each feature, and how a batch and a shrink change it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _kernels, _xla
from jaxopt_pd._ctr.table import FeatureTable, Impressions
from jaxopt_pd._rows import compensated


class Ledger(NamedTuple):
    """Rows of four numbers each, so that a step reads two arrays and not eight.

    Attributes:
        counts: float32 shows and clicks, then what rounding took from each. One float32
            would stop counting at 2**24.
        tags: The int32 fields of `Tags`.
    """

    counts: jax.Array
    tags: jax.Array

    @classmethod
    def empty(cls, table: FeatureTable) -> "Ledger":
        """No counts yet. A vector that is not zero is taken as earned."""
        zero = jnp.zeros_like(table.weight, jnp.int32)
        has_embedding = _arrays.any_in_row(table.embedding).astype(jnp.int32)
        tags = Tags(zero, has_embedding, zero, zero).pack()
        return cls(jnp.zeros(tags.shape, jnp.float32), tags)


class Tags(NamedTuple):
    slot: jax.Array
    has_embedding: jax.Array
    unseen: jax.Array  # calls of shrink since the row was last shown
    evictions: jax.Array

    @classmethod
    def unpack(cls, tags: jax.Array) -> "Tags":
        return cls(*jnp.unstack(tags, axis=-1))

    def pack(self) -> jax.Array:
        return jnp.stack(self, axis=-1)


def score(counts: jax.Array, coefficients: jax.Array) -> jax.Array:
    show, click = counts[..., 0], counts[..., 1]
    return coefficients[0] * (show - click) + coefficients[1] * click


class Admitted(NamedTuple):
    """The rows that have just earned a vector. Other entries have the id -1."""

    ids: jax.Array
    evictions: jax.Array


class Batch(NamedTuple):
    """Impressions, summed into the first entry of each id. Others have the id -1."""

    ids: jax.Array
    counts: jax.Array  # shows and clicks
    slots: jax.Array | None
    tags: Tags  # from before the batch

    @classmethod
    def of(
        cls, seen: Impressions, repeats: _kernels.Repeats, ledger: Ledger
    ) -> "Batch":
        (first, ids), slots = repeats, seen.slots
        pushed = jnp.stack([seen.shows, seen.clicks], axis=-1).reshape(-1, 2)
        if slots is not None:
            slots = _kernels.max_by(slots.ravel(), first, len(first))
        tags = Tags.unpack(_kernels.take(ledger.tags, ids))
        return cls(ids, _kernels.sum_by(pushed, first, len(first)), slots, tags)

    def has_embedding(self, ids: jax.Array, ledger: Ledger) -> jax.Array:
        """Of rows `ids`, which as a rule are the batch's own."""

        def look_up() -> jax.Array:
            return Tags.unpack(_kernels.take(ledger.tags, ids)).has_embedding

        return _kernels.if_aligned(ids, self.ids, self.tags.has_embedding, look_up) != 0


def add_batch(
    ledger: Ledger,
    batch: Batch,
    coefficients: jax.Array,
    threshold: ArrayLike,
    token: ArrayLike,
) -> tuple[Ledger, Admitted]:
    """`token` comes after every other read of the ledger."""
    ids = _xla.depend_on(token, batch.ids)
    old = _kernels.take(ledger.counts, ids)
    sums = compensated.add(old[:, :2], old[:, 2:], batch.counts)
    counts = jnp.concatenate(sums, axis=-1)

    tags = batch.tags
    earned = (tags.has_embedding == 0) & (score(counts, coefficients) >= threshold)
    tags = tags._replace(
        has_embedding=tags.has_embedding | earned.astype(jnp.int32),
        unseen=jnp.zeros_like(tags.unseen),
    )
    if batch.slots is not None:
        tags = tags._replace(slot=batch.slots)
    ledger = Ledger(
        _kernels.put(ledger.counts, ids, counts),
        _kernels.put(ledger.tags, ids, tags.pack()),
    )
    return ledger, Admitted(jnp.where(earned, ids, -1), tags.evictions)


def age(
    ledger: Ledger,
    is_broken: jax.Array,
    coefficients: jax.Array,
    decay: ArrayLike,
    threshold: ArrayLike,
    max_unseen: ArrayLike,
) -> tuple[Ledger, jax.Array]:
    """Decays every row. Returns the new ledger, and which rows it evicted."""
    tags = Tags.unpack(ledger.tags)
    present = _arrays.any_in_row(ledger.counts) | (tags.has_embedding != 0)
    present = present.astype(jnp.int32)
    counts = ledger.counts * jnp.asarray(decay, jnp.float32)
    evicted = (score(counts, coefficients) < threshold) | (tags.unseen >= max_unseen)
    evicted |= is_broken
    kept = (~evicted).astype(jnp.int32)
    tags = Tags(
        slot=tags.slot * kept,
        has_embedding=tags.has_embedding * kept,
        unseen=(tags.unseen + present) * kept,
        evictions=tags.evictions + present * (1 - kept),
    )
    return Ledger(_arrays.where_rows(~evicted, counts), tags.pack()), evicted
