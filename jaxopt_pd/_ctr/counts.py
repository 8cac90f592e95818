"""What the table knows of each feature, and how a batch and a shrink change it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _kernels, _xla
from jaxopt_pd._ctr.table import FeatureTable, Impressions
from jaxopt_pd._rows import compensated

_PRETRAINED = 2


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
        """No counts yet. A vector that is not zero is taken as pretrained."""
        zero = jnp.zeros_like(table.weight, jnp.int32)
        is_pretrained = _arrays.any_in_row(table.embedding).astype(jnp.int32)
        tags = Tags(zero, is_pretrained * _PRETRAINED, zero, zero).pack()
        return cls(jnp.zeros(tags.shape, jnp.float32), tags)

    def with_counts(self, show: jax.Array | None, click: jax.Array | None) -> "Ledger":
        """A pretrained row that is given counts is judged by them from now on."""
        columns = list(jnp.unstack(self.counts, axis=-1))
        for i, given in enumerate((show, click)):
            if given is not None:
                zero = jnp.zeros_like(columns[i])
                columns[i], columns[i + 2] = zero + given, zero
        counts, tags = jnp.stack(columns, axis=-1), Tags.unpack(self.tags)
        earned = jnp.minimum(tags.has_embedding, 1)
        flags = jnp.where(_arrays.any_in_row(counts), earned, tags.has_embedding)
        return Ledger(counts, tags._replace(has_embedding=flags).pack())


class Tags(NamedTuple):
    slot: jax.Array
    # 0 or 1. While a pretrained vector is spared, _PRETRAINED plus the shrinks so far.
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
    route: _kernels.Route | None = None

    @classmethod
    def routed(
        cls, seen: Impressions, ids: jax.Array, ledger: Ledger, route: _kernels.Route
    ) -> "Batch":
        given = ids, jnp.stack([seen.shows, seen.clicks], axis=-1), seen.slots
        ids, counts, slots = jax.tree.map(lambda x: route.flat(x, seen.ids.ndim), given)
        ids, counts, slots = _kernels.routed.by_id(
            ids, counts, slots, len(ledger.tags), route
        )
        tags = Tags.unpack(_kernels.routed.read(ledger.tags, ids, route))
        return cls(ids, counts, slots, tags, route)

    @classmethod
    def of(
        cls, seen: Impressions, repeats: _kernels.Repeats, ledger: Ledger
    ) -> "Batch":
        first, ids, slots = repeats.first, repeats.distinct, seen.slots
        pushed = jnp.stack([seen.shows, seen.clicks], axis=-1).reshape(-1, 2)
        if slots is not None:
            slots = _kernels.max_by(slots.ravel(), first, len(first))
        tags = Tags.unpack(_kernels.gather(ledger.tags, ids))
        return cls(ids, _kernels.sum_repeats(pushed, repeats), slots, tags)


def add_batch(
    ledger: Ledger,
    batch: Batch,
    coefficients: jax.Array,
    threshold: ArrayLike,
    token: ArrayLike,
) -> tuple[Ledger, Admitted]:
    """`token` comes after every other read of the ledger."""
    ids = _xla.depend_on(token, batch.ids)
    old = _kernels.routed.read(ledger.counts, ids, batch.route)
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
    new = Ledger(counts, tags.pack())
    ledger = _kernels.routed.put(ledger, ids, new, batch.route, is_distinct=True)
    return ledger, Admitted(jnp.where(earned, ids, -1), tags.evictions)


def is_shown(ledger: Ledger) -> jax.Array:
    """For each row, whether it was counted since the last shrink."""
    return _arrays.any_in_row(ledger.counts) & (Tags.unpack(ledger.tags).unseen == 0)


def age(
    ledger: Ledger,
    has_weight: jax.Array,
    is_broken: jax.Array,
    is_frozen: ArrayLike,
    is_free: jax.Array | None,
    coefficients: jax.Array,
    decay: ArrayLike,
    threshold: ArrayLike,
    max_unseen: ArrayLike,
) -> tuple[Ledger, jax.Array]:
    """Decays every row. Returns the new ledger, and which rows it evicted.

    `is_free` says which rows have no id, if a vocabulary gives them out.
    """
    tags, is_counted = Tags.unpack(ledger.tags), _arrays.any_in_row(ledger.counts)
    is_present = is_counted | has_weight | (tags.has_embedding != 0)
    spared_for = tags.has_embedding - _PRETRAINED
    is_spared = _arrays.in_range(spared_for, max_unseen)
    # A row that has weights and was never shown has no score to be judged by.
    is_judged = ~is_spared & (is_counted | ~is_present)
    counts = ledger.counts * jnp.asarray(decay, jnp.float32)
    evicted = is_judged & (score(counts, coefficients) < threshold)
    evicted |= tags.unseen >= max_unseen
    if is_free is not None:
        # No id holds on to an empty row, and no free row keeps what it was taught. But
        # the last is taught by all the ids that have none.
        is_last = _arrays.positions(len(is_free)) == len(is_free) - 1
        evicted |= ~is_present | (is_free & is_counted)
        evicted &= ~(is_free & is_last)
    evicted = (evicted | is_broken) & jnp.logical_not(is_frozen)
    present, kept = is_present.astype(jnp.int32), (~evicted).astype(jnp.int32)
    earned = jnp.minimum(tags.has_embedding, 1)
    tags = Tags(
        slot=tags.slot * kept,
        has_embedding=jnp.where(is_spared, tags.has_embedding + 1, earned) * kept,
        unseen=(tags.unseen + present) * kept,
        evictions=tags.evictions + present * (1 - kept),
    )
    return Ledger(_arrays.where_rows(~evicted, counts), tags.pack()), evicted
