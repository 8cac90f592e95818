"""Choosing ids to forget, while batches that hold their rows may await a step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxopt_pd import _arrays
from jaxopt_pd._ids.sharded import AnyVocabulary
from jaxopt_pd._ids.vocabulary import PREFETCHED


class Backlog(NamedTuple):
    """The batches of one vocabulary that have been assigned, and not yet trained on.

    A step may follow several calls of `assign`, so this can err, on the safe side.

    Attributes:
        batches: How many there are.
        steps: How many steps ago there were none.
    """

    batches: jax.Array
    steps: jax.Array

    @classmethod
    def empty(cls) -> "Backlog":
        return cls(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))

    def after_assign(self) -> "Backlog":
        return self._replace(batches=jnp.minimum(self.batches + 1, PREFETCHED))

    def after_step(self) -> "Backlog":
        batches = jnp.maximum(self.batches - 1, 0)
        steps = jnp.minimum(self.steps + 1, PREFETCHED)
        return Backlog(batches, jnp.where(batches > 0, steps, 0))

    def may_use(self, vocab: AnyVocabulary) -> jax.Array:
        """For each row, whether one of these batches may hold its id."""
        return (self.batches > 0) & _arrays.in_range(vocab.idle, self.steps + 1)

    def forget(self, vocab: AnyVocabulary, is_gone: jax.Array) -> AnyVocabulary:
        """No id gets the rows before these batches, which may sample any, are done."""
        return vocab._remove_for_later(is_gone, self.batches)


@jax.jit
def evict(
    vocab: AnyVocabulary,
    backlog: Backlog,
    max_idle: ArrayLike | None,
    keep: ArrayLike | None,
) -> AnyVocabulary:
    idle = vocab.idle
    stays = vocab.is_held if max_idle is None else (idle >= 0) & (idle <= max_idle)
    if keep is not None:  # Ties go by id, so that no result depends on the rows.
        stays = _least(
            stays, keep, [idle.astype(jnp.uint32), vocab.ids[:, 0], vocab.ids[:, 1]]
        )
    return backlog.forget(vocab, ~stays)


def _least(
    is_candidate: jax.Array, count: ArrayLike, keys: list[jax.Array]
) -> jax.Array:
    """So many candidates that come first by their uint32 `keys`, without a sort.

    A histogram of each 16 bits chooses some, and leaves those that tie as candidates.
    """
    is_chosen = jnp.zeros_like(is_candidate)
    for digits in (key >> shift & 0xFFFF for key in keys for shift in (16, 0)):
        digits = jnp.where(is_candidate, digits.astype(jnp.int32), 2**16)
        sizes = _arrays.histogram(digits, 2**16)
        fits = jnp.cumsum(sizes) <= count
        count -= sizes.sum(where=fits, dtype=jnp.int32)
        is_chosen |= digits < fits.sum()
        is_candidate &= digits == fits.sum()
    return is_chosen
