"""Keeping weights within bounds."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxopt_pd import _arrays
from jaxopt_pd._rows import half
from jaxopt_pd._rows.parts import Move

Bounds = tuple[ArrayLike, ArrayLike]


def bounded(move: Move, bounds: Bounds, dtype: DTypeLike) -> Move:
    """The move that ends within `bounds`, also when it is rounded to `dtype`."""
    old, new = move.old, move.new
    is_half = dtype in (jnp.bfloat16, jnp.float16)
    largest = float(jnp.finfo(dtype if is_half else new.dtype).max)
    low, high = (jnp.clip(jnp.asarray(b, new.dtype), -largest, largest) for b in bounds)
    if is_half:
        low, high = half.round_up(low, dtype), -half.round_up(-high, dtype)
    new = jnp.where(new < low, low, jnp.where(new > high, high, new))
    return Move(old, new, *(jnp.full(new.shape[:1], b) for b in (low, high)))


def without_bad_rows(
    g: jax.Array, move: Move, old: list[jax.Array], new: list[jax.Array]
) -> tuple[Move, list[jax.Array]]:
    """Leaves the weights and the state of a row whose step cannot be taken.

    Bounds would hide an infinite step, and so no loss would show the spoiled state.
    """
    assert move.low is not None and move.high is not None
    is_good = ~_arrays.any_in_row(~jnp.isfinite(g) | jnp.isnan(move.new))

    def choose(x: jax.Array, otherwise: ArrayLike) -> jax.Array:
        return _arrays.where_rows(is_good, x, otherwise)

    limits = choose(move.low, -jnp.inf), choose(move.high, jnp.inf)
    move = Move(move.old, choose(move.new, move.old), *limits)
    return move, list(map(choose, new, old))
