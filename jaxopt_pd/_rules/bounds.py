"""Keeping weights within bounds."""

import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxopt_pd._rows.parts import Move

Bounds = tuple[ArrayLike, ArrayLike]


def bounded(move: Move, bounds: Bounds, *, keep_nan: bool = False) -> Move:
    """The move that ends within `bounds`. NaN lands on the low one."""
    old, new = move.old, move.new
    largest = jnp.finfo(new.dtype).max
    low, high = (jnp.clip(jnp.asarray(b, new.dtype), -largest, largest) for b in bounds)
    too_low = new < low if keep_nan else ~(new >= low)
    new = jnp.where(too_low, low, jnp.where(new > high, high, new))
    return Move(old, new, *(jnp.full(new.shape[:1], b) for b in (low, high)))
