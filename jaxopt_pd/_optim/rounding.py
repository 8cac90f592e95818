"""Rounding 16-bit weights up or down by chance, so that small steps add up."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.tree_util import KeyPath

from jaxopt_pd import _arrays, _borrowed, _checks, _kernels, _random, _xla
from jaxopt_pd._optim import matching
from jaxopt_pd._optim.block import check_gradient
from jaxopt_pd._rows import sparse_rows
from jaxopt_pd._rows.guard import is_guarded
from jaxopt_pd._rows.merged import Merged
from jaxopt_pd._rows.sparse_rows import SparseRows


class RoundingState(NamedTuple):
    key: jax.Array
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]


def round_stochastically(key: chex.PRNGKey) -> optax.GradientTransformationExtraArgs:
    """Makes steps too small for 16-bit weights count on average. It needs params.

    After `optax.apply_updates`, each bfloat16 or float16 weight is one of the two
    neighbours of its exact new value, without bias. Other leaves pass through. It goes
    after all that changes the updates. A draw depends on the key, the step and the
    weight's place alone, so all replicas round alike.

    Args:
        key: A JAX random key.

    Returns:
        A transformation whose updates of 16-bit leaves are float32.

    Examples:
        >>> tx = jpd.round_stochastically(jax.random.key(0))
        >>> w = jnp.ones(100_000, jnp.bfloat16)
        >>> updates, _ = tx.update(jnp.full(100_000, -1e-3), tx.init(w), w)
        >>> w = optax.apply_updates(w, updates).astype(jnp.float32)
        >>> jnp.unique(w).tolist(), round(float(w.mean()), 4)
        ([0.99609375, 1.0], 0.999)
    """
    _random.check_key(key)

    def init(params: optax.Params) -> RoundingState:
        del params
        return RoundingState(_random.key_data(key), jnp.zeros((), jnp.int32))

    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        **_: object,
    ) -> tuple[optax.Updates, RoundingState]:
        _checks.params(params, "round_stochastically")
        of_step = _random.derive(state.key, _random.Stream.ROUNDING, state.count)

        def rounded(path: KeyPath, update: jax.Array | SparseRows, w: Any) -> object:
            if getattr(w, "dtype", None) not in (jnp.bfloat16, jnp.float16):
                return update
            check_gradient(path, update, w)
            name = ".".join(matching.name_of(path))
            key = _random.for_leaf(of_step, _random.Stream.ROUNDING, name)
            if isinstance(update, SparseRows):
                merged = _round_rows(key, sparse_rows.merge(update), w)
                return sparse_rows.with_parts(update, [merged])
            step = _round(key, _arrays.widen(update), w, None)
            step = _xla.rows_or_minus_zero(_arrays.any_in_row(update), step)
            # The other branch, as of optax.apply_if_finite, has the gradient's dtype.
            return step.astype(update.dtype) if _borrowed.is_in_a_branch() else step

        updates = jax.tree.map_with_path(rounded, updates, params, is_leaf=is_guarded)
        # A count that saturated, as optax's do, would repeat its draws; this one wraps.
        return updates, RoundingState(state.key, state.count + 1)

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _round_rows(key: jax.Array, merged: Merged, table: jax.Array) -> Merged:
    def on_chunk(_: None, chunk: Merged, __: None) -> tuple[None, jax.Array]:
        old = _kernels.fetch(table, chunk.ids)
        return None, _round(key, chunk.rows(), old, chunk.ids)

    return merged.with_values(merged.in_chunks(on_chunk, None)[1])


@jax.jit
def _round(
    key: jax.Array, step: jax.Array, w: jax.Array, ids: jax.Array | None
) -> jax.Array:
    """The step from `w` to a neighbour of `w + step`.

    It works on bits, since XLA may drop a cast to 16 bits and back.
    """

    def value_of(bits: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(bits, w.dtype).astype(step.dtype)

    old = w.astype(step.dtype)
    bits = lax.bitcast_convert_type((old + step).astype(w.dtype), jnp.uint16)
    nearest = value_of(bits)
    rest = (old - nearest) + step  # It keeps a step that the sum in float32 loses.
    is_outward = jnp.signbit(rest) == jnp.signbit(nearest)
    other = value_of(jnp.where(is_outward, bits + 1, bits - 1))
    goes_on = _random.fraction(key, step, ids) * abs(other - nearest) < abs(rest)
    return jnp.where(jnp.isinf(old), step, jnp.where(goes_on, other, nearest) - old)
