"""Summing the entries that have the same id."""

import jax

from jaxopt_pd import _arrays


def sum_by(values: jax.Array, segments: jax.Array, size: int) -> jax.Array:
    """Sums `values` by segment in at least float32; other segments are dropped."""
    values = _arrays.replicated(_arrays.widen(values))
    return jax.ops.segment_sum(values, _arrays.replicated(segments), size)
