"""Initial values for tables."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxopt_pd import _checks
from jaxopt_pd._rules.bounds import Bounds


def uniform_rows(
    initial_range: float = 1e-4, *, bounds: Bounds | None = None
) -> Callable[..., jax.Array]:
    """Paddle's `init_value`: uniform within `initial_range` of zero, then bounded.

    Args:
        initial_range: Half the width of the interval.
        bounds: `(low, high)`, to which the values are clipped.

    Returns:
        An initializer `(key, shape, dtype)`, such as Flax's `embedding_init` takes.

    Examples:
        >>> table = jpd.uniform_rows(0.01)(jax.random.key(0), (1000, 8))
        >>> bool(abs(table).max() <= 0.01)
        True
    """
    _checks.number("initial_range", initial_range, at_least=0)
    _checks.bounds(bounds)

    def init(
        key: jax.Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32
    ) -> jax.Array:
        # A bfloat16 draw has 128 values, and a mean below zero.
        drawn_as = jnp.float32 if jnp.dtype(dtype).itemsize < 4 else dtype
        rows = jax.random.uniform(key, shape, drawn_as, -initial_range, initial_range)
        return (rows if bounds is None else jnp.clip(rows, *bounds)).astype(dtype)

    return init
