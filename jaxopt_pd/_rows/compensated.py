"""Running sums per row that do not stall: two float32 words, about 48 bits."""

import jax


def add(
    high: jax.Array, low: jax.Array, term: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`high + low + term` as its nearest float, and the remainder (Knuth's TwoSum)."""
    total = high + term
    taken = total - high
    low = low + ((high - (total - taken)) + (term - taken))
    high = total + low
    return high, low - (high - total)


def since(now: jax.Array, then: jax.Array) -> jax.Array:
    """The difference of two sums, whose words lie along their last axes."""
    return (now[..., 0] - then[..., 0]) + (now[..., 1] - then[..., 1])
