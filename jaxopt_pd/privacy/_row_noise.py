"""The noise of the rows that a batch reads."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jaxopt_pd import _arrays, _checks, _kernels, _random


def of_rows(key: jax.Array, rows: jax.Array, ids: jax.Array) -> jax.Array:
    """`_random.normal`. ChaCha20 is dear, so an id that repeats draws once."""
    if not _random.is_secret(key) or _arrays.explicit_sharding(rows):
        return _random.normal(key, rows, ids)
    return _drawer(rows.shape[ids.ndim :], rows.dtype)(key, ids)


@functools.cache
def _drawer(
    row_shape: tuple[int, ...], dtype: jnp.dtype
) -> Callable[[jax.Array, jax.Array], jax.Array]:
    def plain(key: jax.Array, ids: jax.Array) -> jax.Array:
        return _random.normal(key, jnp.zeros(ids.shape + row_shape, dtype), ids)

    @custom_vmap
    @jax.jit
    def draw(key: jax.Array, ids: jax.Array) -> jax.Array:
        flat, width = _arrays.replicated(ids).ravel(), max(math.prod(row_shape), 8)
        if not _kernels.is_worth_chunks(len(flat), width):
            result = plain(key, flat)
        else:
            first = _kernels.find_repeats(jnp.maximum(flat, 0), _checks.MAX_ROWS).first
            is_first = first == _arrays.positions(len(flat))
            order, count = _kernels.compact(
                is_first, _kernels.in_whole_chunks(len(flat), width)
            )
            _, drawn = _kernels.in_chunks(
                lambda _, ids: (None, plain(key, ids)),
                None,
                _kernels.take(flat, order),
                count,
                width,
            )
            places = _kernels.take(_kernels.running_count(is_first) - 1, first)
            result = _kernels.take(drawn, places)
        sharding = _arrays.explicit_sharding(ids)
        return jnp.reshape(result, ids.shape + row_shape, out_sharding=sharding)

    @draw.def_vmap
    def _(
        size: int, is_mapped: list[bool], key: jax.Array, ids: jax.Array
    ) -> tuple[jax.Array, bool]:
        if is_mapped[0]:
            return jax.vmap(plain, (0, 0 if is_mapped[1] else None))(key, ids), True
        return draw(key, ids), is_mapped[1]

    return draw
