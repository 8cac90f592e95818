"""A vocabulary of which each device holds a share, as it does of the tables.

An id's hash chooses its owner, which gives it a row from its own block. That hash is a
stored format.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxopt_pd import _arrays, _checks, _kernels
from jaxopt_pd._ids import buckets, packing, vocabulary
from jaxopt_pd._ids.vocabulary import Vocabulary
from jaxopt_pd._kernels import Route

SCALARS = "size", "refused", "min_count", "calls"


def owner_on_host(packed: np.ndarray, owners: int) -> np.ndarray:
    return buckets.hash_of(packed, 4) % owners  # pyright: ignore[reportArgumentType, reportReturnType]


def owner_of(packed: jax.Array, owners: int) -> jax.Array:
    """-1 for padding."""
    owner = lax.rem(buckets.hash_of(packed, 4), np.uint32(owners)).astype(jnp.int32)
    return jnp.where(packing.is_real(packed), owner, -1)


def _own(parts: Vocabulary) -> Vocabulary:
    return parts._replace(**{name: getattr(parts, name)[0] for name in SCALARS})


def _as_part(vocab: Vocabulary) -> Vocabulary:
    return Vocabulary(*map(jnp.atleast_1d, vocab))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ShardedVocabulary:
    """What a `TrainState` has for split tables. It is read as a `Vocabulary` is.

    Attributes:
        parts: The vocabularies of all owners, each field end to end. Each leaves its
            last row to no id.
        route: That of the tables.
    """

    parts: Vocabulary
    route: Route = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(
        cls, table: jax.Array, route: Route, min_count: int
    ) -> "ShardedVocabulary":
        """For the rows of `table`, on its devices."""

        def make(part: jax.Array, _: None) -> tuple[Vocabulary, None]:
            return _as_part(Vocabulary.empty(len(part), min_count=min_count)), None

        return cls(route.run(make, table, None)[0], route)

    @property
    def ids(self) -> jax.Array:
        return self.parts.ids

    @property
    def is_held(self) -> jax.Array:
        return self.parts.is_held

    @property
    def size(self) -> jax.Array:
        return self.parts.size.sum(dtype=jnp.int32)

    @property
    def refused(self) -> jax.Array:
        most = _checks.MAX_ROWS // self.route.owners
        return jnp.minimum(self.parts.refused, most).sum(dtype=jnp.int32)

    @property
    def idle(self) -> jax.Array:
        return self.parts._replace(calls=self.parts.calls.max()).idle

    def find(self, packed: ArrayLike) -> jax.Array:
        """The rows of some ids, or -1."""
        packed = packing.checked(packed)
        if isinstance(packed, np.ndarray) and not _checks.is_tracing():
            rows = _find(self, vocabulary.padded(packed))
            return vocabulary.unpadded(_arrays.on_host(rows), packed)
        return _find(self, packed)

    def sample(self, key: chex.PRNGKey, shape: int | Sequence[int] = ()) -> jax.Array:
        """Rows drawn evenly from those that hold an id. Every device sees all draws."""
        return _sample(self, vocabulary.draw_ranks(key, shape, self.size))

    def _first_row(self) -> jax.Array:
        return lax.axis_index(self.route.rows) * (len(self.ids) // self.route.owners)

    def _remove_for_later(
        self, is_gone: jax.Array, wait: jax.Array
    ) -> "ShardedVocabulary":
        def remove(
            own: tuple[Vocabulary, jax.Array], _: None, wait: jax.Array
        ) -> tuple[Vocabulary, None]:
            return _as_part(_own(own[0])._remove_for_later(own[1], wait)), None

        parts, _ = self.route.run(remove, (self.parts, is_gone), None, wait)
        return ShardedVocabulary(parts, self.route)

    def _new_rows(self, places: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`new_rows` of each owner, end to end, as rows of its own block."""

        def each(own: tuple[Vocabulary, jax.Array], _: None) -> tuple[Any, None]:
            return vocabulary.new_rows(_own(own[0]), own[1][0]), None

        return self.route.run(each, (self.parts, places), None)[0]


AnyVocabulary = Vocabulary | ShardedVocabulary


def parts_of(vocab: AnyVocabulary) -> Vocabulary:
    return (
        vocab.parts
        if isinstance(vocab, ShardedVocabulary)
        else vocabulary.checked(vocab)
    )


def route_of(vocab: AnyVocabulary) -> Route | None:
    return vocab.route if isinstance(vocab, ShardedVocabulary) else None


def replace(vocab: AnyVocabulary, **fields: jax.Array) -> AnyVocabulary:
    parts, route = parts_of(vocab)._replace(**fields), route_of(vocab)
    return ShardedVocabulary(parts, route) if route else parts


def _asked_of_owners(
    vocab: ShardedVocabulary,
    packed: jax.Array,
    answer: Callable[[Vocabulary, jax.Array, jax.Array], tuple[jax.Array, Vocabulary]]
    | None,
) -> tuple[jax.Array, Vocabulary | None]:
    """Each device sends each of its ids once, with its count. No `answer` finds."""
    route, span = vocab.route, _checks.MAX_ROWS // vocab.route.owners

    def on_device(
        parts: Vocabulary, flat: jax.Array
    ) -> tuple[Vocabulary | None, jax.Array]:
        def serve(
            own: Vocabulary | None, keys: jax.Array, sent: Any
        ) -> tuple[Vocabulary | None, jax.Array]:
            ids = _arrays.where_rows(keys >= 0, sent[0], packing.PADDING)
            rows, own = (
                answer(own, ids, sent[1])
                if answer and own
                else (_own(parts).find(ids), None)
            )
            return own, jnp.where(rows < 0, 0, vocab._first_row() + rows + 1)

        owner, position = owner_of(flat, route.owners), _arrays.positions(len(flat))
        within = lax.rem(buckets.hash_of(flat, 5), np.uint32(span)).astype(jnp.int32)
        keys = jnp.where(owner < 0, -1, owner * span + within)
        first = _kernels.find_repeats(keys, _checks.MAX_ROWS).first
        # Two ids may have one key.
        first = jnp.where(
            (_kernels.gather(flat, first) == flat).all(1), first, position
        )
        times = _kernels.add(jnp.zeros_like(first), first, jnp.ones_like(first))
        own, rows = _kernels.exchange(
            route,
            jnp.where(first == position, keys, -1),
            span,
            (flat, times),
            serve,
            _own(parts) if answer else None,
            to_replicas=answer is not None,
        )
        return own and _as_part(own), _kernels.gather(rows, first, fill=0) - 1

    parts, rows = route.run(
        on_device,
        vocab.parts,
        route.flat(packed, packed.ndim - 1, fill=packing.PADDING),
    )
    kind: Any = jax.typeof(packed[..., 0])
    return route.unflat(rows, kind), parts


@jax.jit
def _find(vocab: ShardedVocabulary, packed: jax.Array) -> jax.Array:
    return _asked_of_owners(vocab, packed, None)[0]


@jax.jit
def _assign(
    vocab: ShardedVocabulary, packed: jax.Array
) -> tuple[jax.Array, ShardedVocabulary]:
    rows, parts = _asked_of_owners(vocab, packed, vocabulary.assign_flat)
    assert parts is not None
    return rows, ShardedVocabulary(parts, vocab.route)


def assign(
    vocab: AnyVocabulary, packed: ArrayLike, **axes: Any
) -> tuple[jax.Array, AnyVocabulary]:
    """`Vocabulary.assign` for either kind, which leaves `calls` as it is."""
    if isinstance(vocab, Vocabulary):
        return vocab._replace(calls=vocab.calls - 1).assign(packed, **axes)
    if jax.sharding.get_abstract_mesh().manual_axes:
        raise ValueError(
            "A TrainState whose tables are sharded runs under jit, got a call inside"
            " shard_map or pmap. Write the step as for one device, and wrap it in"
            " jax.jit alone."
        )
    return _assign(vocab, packing.checked(packed))


@jax.jit
def _sample(vocab: ShardedVocabulary, ranks: jax.Array) -> jax.Array:
    def on_device(
        parts: Vocabulary, _: None, ranks: jax.Array, starts: jax.Array
    ) -> tuple[jax.Array, None]:
        own, start = _own(parts), starts[lax.axis_index(vocab.route.rows)]
        rows = vocabulary.held_rows(own.free_rows, own.size, ranks - start)
        return jnp.where(rows < 0, -1, vocab._first_row() + rows)[None], None

    sizes = _arrays.replicated(vocab.parts.size)
    return vocab.route.run(
        on_device, vocab.parts, None, ranks, jnp.cumsum(sizes) - sizes
    )[0].max(0)
