"""Making the rows of the ids that a vocabulary has just admitted."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_pd import _kernels, _xla
from jaxopt_pd._ids import sharded, vocabulary
from jaxopt_pd._ids.sharded import AnyVocabulary, ShardedVocabulary
from jaxopt_pd._optim import resetting
from jaxopt_pd._training.changes import Changes
from jaxopt_pd._training.keyed import Table

Carry = tuple[optax.Params, optax.OptState, Changes]


@functools.partial(jax.jit, static_argnums=(0, 1))
def with_new_rows(
    init: optax.TransformInitFn,
    tables: tuple[Table, ...],
    key: jax.Array,
    vocab: AnyVocabulary,
    size_before: jax.Array,
    carry: Carry,
) -> Carry:
    """A chunk at a time. With split tables, each owner makes its own."""
    route = sharded.route_of(vocab)

    def put(table: jax.Array, rows: jax.Array, block: jax.Array) -> jax.Array:
        if route is None:
            return _kernels.put(table, rows, block)
        return route.run(
            lambda own, _: (_kernels.put(*own), None), (table, rows, block), None
        )[0]

    def make(start: jax.Array, carry: Carry) -> Any:
        params, state, changes = carry
        if isinstance(vocab, ShardedVocabulary):
            rows, packed = vocab._new_rows(size_before + start)
        else:
            rows, packed = vocabulary.new_rows(vocab, size_before + start)
        blocks = {x.position: x.first_rows(key, packed, x.of(params)) for x in tables}
        flags = put(changes.is_written, rows, jnp.ones_like(rows, bool))
        new = resetting.reset_distinct(init, params, state, rows, blocks, put)
        return *new, changes._replace(is_written=flags)

    count = (sharded.parts_of(vocab).size - size_before).max()
    return _xla.in_steps(count, vocabulary.CHUNK, make, carry)
