"""Reducing the entries that have the same id."""

import jax
import jax.numpy as jnp

from jaxopt_pd import _arrays
from jaxopt_pd._kernels import repeats, tables
from jaxopt_pd._kernels.compiled import calls
from jaxopt_pd._kernels.operation import Operation


def sum_by(
    values: jax.Array, segments: jax.Array, size: int, order: jax.Array | None = None
) -> jax.Array:
    """Sums `values` by segment in at least float32; other segments are dropped."""
    values = _arrays.widen(values)
    zeros = jnp.zeros((size, *values.shape[1:]), values.dtype)
    return tables.add(zeros, segments, values, order)


_sum_repeats = Operation(
    lambda values, found: sum_by(values, found.first, len(found.first), found.order),
    compiled=lambda values, found: calls.sum_repeats(values, found.first),
)


def sum_repeats(values: jax.Array, found: repeats.Repeats) -> jax.Array:
    """The sum for each id at its first position, and zeros elsewhere."""
    return _sum_repeats(_arrays.widen(values), found)


def max_by(values: jax.Array, segments: jax.Array, size: int) -> jax.Array:
    return jax.ops.segment_max(
        _arrays.replicated(values), _arrays.replicated(segments), size
    )
