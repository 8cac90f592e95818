"""The two ways to group ids into bags, with the same reductions for both."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_pd import _arrays, _checks, _kernels, _types


class OnLastAxis(NamedTuple):
    ids: jax.Array

    def pool(self, table: jax.Array, weights: jax.Array | None) -> jax.Array:
        return _kernels.pool(table, self.ids, weights)

    def sum(self, entries: jax.Array) -> jax.Array:
        return entries.sum(self.ids.ndim - 1)

    def max_of_each(self, entries: jax.Array) -> jax.Array:
        """For each entry, the maximum of its bag."""
        lowest = _arrays.lowest(entries.dtype)
        return entries.max(self.ids.ndim - 1, keepdims=True, initial=lowest)

    def checked(self, result: jax.Array) -> jax.Array:
        return result


class ByOffsets(NamedTuple):
    ids: jax.Array
    offsets: jax.Array
    bag_of: jax.Array  # for each id
    is_valid: jax.Array

    @classmethod
    def of(cls, ids: jax.Array, offsets: _types.Integers) -> "ByOffsets":
        with jax.ensure_compile_time_eval():
            starts = _arrays.replicated(_checks.ids(offsets, "offsets"))
            if ids.ndim != 1 or starts.ndim != 1:
                raise ValueError(
                    f"ids and offsets must be flat, got shapes {ids.shape} and"
                    f" {starts.shape}. Leave offsets out to pool the last axis of ids."
                )
            lengths = jnp.diff(starts, append=len(ids))
            is_valid = (lengths >= 0).all() & (lengths.sum() == len(ids))
        if not _checks.is_traced(is_valid) and not is_valid:
            shown = np.array2string(np.asarray(starts), threshold=12)
            raise ValueError(
                f"offsets must start at 0, never fall, and stay within the {len(ids)}"
                f" ids, got {shown}. From lengths they are cumsum(lengths) - lengths."
            )
        bag_of = _kernels.bag_of_each(starts, len(ids))
        return cls(_arrays.replicated(ids), starts, bag_of, is_valid)

    def pool(self, table: jax.Array, weights: jax.Array | None) -> jax.Array:
        weights = weights if weights is None else _arrays.replicated(weights)
        return _kernels.pool(table, self.ids, weights, self.offsets)

    def sum(self, entries: jax.Array) -> jax.Array:
        zeros = jnp.zeros((len(self.offsets), *entries.shape[1:]), entries.dtype)
        return _kernels.add(
            zeros, self.bag_of, entries, _arrays.positions(len(entries))
        )

    def max_of_each(self, entries: jax.Array) -> jax.Array:
        largest = _kernels.max_by(entries, self.bag_of, len(self.offsets))
        return _kernels.gather(largest, self.bag_of)

    def checked(self, result: jax.Array) -> jax.Array:
        if not jnp.issubdtype(result.dtype, jnp.inexact):
            return result
        return result * jnp.where(self.is_valid, 1, jnp.nan).astype(result.dtype)
