"""Rounding 16-bit weights up or down by chance, so that small steps add up."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath

from jaxopt_pd import _arrays, _checks, _random, _trees
from jaxopt_pd._optim.block import Leaf, check_gradient
from jaxopt_pd._rows import half, sparse_rows, stages
from jaxopt_pd._rows.guard import is_guarded
from jaxopt_pd._rows.sparse_rows import SparseRows

_NAME = "round_stochastically"


class RoundingState(NamedTuple):
    key: jax.Array
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]


def round_stochastically(key: chex.PRNGKey) -> optax.GradientTransformationExtraArgs:
    """Makes steps too small for 16-bit weights count on average. It needs params.

    Our rules and `sparse` do that by themselves. This serves a stock optimizer, or what
    rescales a dense update after a rule, and lets a key decide the draws.

    After `optax.apply_updates`, each bfloat16 or float16 weight is one of the two
    neighbours of its exact new value, without bias. Other leaves pass through. It goes
    after all that changes the updates. A draw depends on the key, the step and the
    weight's place alone, so all replicas round alike.

    Args:
        key: A JAX random key.

    Returns:
        A transformation whose updates keep their dtypes.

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
        *,
        blocks: object = None,
        **_: object,
    ) -> tuple[optax.Updates, RoundingState]:
        _checks.params(params, _NAME)
        of_step = _random.derive(state.key, _random.Stream.ROUNDING, state.count)

        def rounded(path: KeyPath, update: jax.Array | SparseRows, w: Any) -> object:
            is_rows = isinstance(update, SparseRows)
            if not (is_rows or half.is_half(w) or blocks):
                return update
            stages.check_after_a_rule(update, _NAME)
            check_gradient(path, update, w)
            name = _trees.dotted(path)
            seed = _random.for_leaf(of_step, _random.Stream.ROUNDING, name)[0] | 1
            if half.is_half(w) and is_rows:
                parts = sparse_rows.parts_of(update)
                update = sparse_rows.with_parts(update, parts, seed=seed)
            elif half.is_half(w):
                step = jnp.asarray(update)
                update = Leaf(name, step, w, None, None).to_update(
                    _arrays.widen(step), seed
                )
            return stages.marked(update, _NAME)

        updates = jax.tree.map_with_path(rounded, updates, params, is_leaf=is_guarded)
        # A count that saturated, as optax's do, would repeat its draws; this one wraps.
        return updates, RoundingState(state.key, state.count + 1)

    return optax.GradientTransformationExtraArgs(init, update)
