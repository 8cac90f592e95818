"""The block function of ChaCha20 (RFC 8439), on arrays of JAX or of NumPy."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")
Words = list[Any]  # sixteen uint32 arrays, all of JAX or all of NumPy


def _quarter_round(*words: Any) -> Words:
    x, steps = list(words), ((0, 1, 3, 16), (2, 3, 1, 12), (0, 1, 3, 8), (2, 3, 1, 7))
    for total, term, mixed, places in steps:
        x[total] = x[total] + x[term]
        word = x[mixed] ^ x[total]
        x[mixed] = word << places | word >> 32 - places
    return x


def _double_round(words: Words) -> Words:
    x = list(words)
    for slant in (0, 1):  # the columns, and then the diagonals
        for column in range(4):
            a, b, c, d = (4 * row + (column + slant * row) % 4 for row in range(4))
            x[a], x[b], x[c], x[d] = _quarter_round(x[a], x[b], x[c], x[d])
    return x


def _rounds_on_the_host(words: Words) -> Words:
    """NumPy's time goes into its calls, so each takes all four columns."""
    a, b, c, d = np.split(np.stack(words), 4)
    left, across, right = ((np.arange(4) + shift) % 4 for shift in (1, 2, 3))
    for _ in range(10):
        a, b, c, d = _quarter_round(a, b, c, d)
        a, b, c, d = _quarter_round(a, b[left], c[across], d[right])
        b, c, d = b[right], c[across], d[left]
    return [*a, *b, *c, *d]


def block(key: jax.Array | np.ndarray, position: Sequence[Any]) -> Words:
    """`position` is the counter and the three words of the nonce, which broadcast."""
    zero = (key[0] ^ position[0] ^ position[1] ^ position[2] ^ position[3]) & 0
    start = [zero + word for word in (*_CONSTANTS, *key, *position)]
    if isinstance(zero, jax.Array):  # Written out, the rounds take minutes to compile.
        end = lax.fori_loop(0, 10, lambda _, words: _double_round(words), start)
    else:
        end = _rounds_on_the_host(start)
    return [a + b for a, b in zip(start, end, strict=True)]
