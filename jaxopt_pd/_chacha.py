"""The block function of ChaCha20 (RFC 8439), on arrays of JAX or of NumPy."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")
Words = list[Any]  # sixteen uint32 arrays, all of JAX or all of NumPy


def _double_round(words: Words) -> Words:
    x = list(words)
    for slant in (0, 1):  # the columns, and then the diagonals
        for column in range(4):
            a, b, c, d = (4 * row + (column + slant * row) % 4 for row in range(4))
            steps = (a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)
            for total, term, mixed, places in steps:
                x[total] = x[total] + x[term]
                word = x[mixed] ^ x[total]
                x[mixed] = word << places | word >> 32 - places
    return x


def block(key: jax.Array | np.ndarray, position: Sequence[Any]) -> Words:
    """`position` is the counter and the three words of the nonce, which broadcast."""
    zero = (key[0] ^ position[0] ^ position[1] ^ position[2] ^ position[3]) & 0
    start = [zero + word for word in (*_CONSTANTS, *key, *position)]
    if isinstance(zero, jax.Array):  # Written out, the rounds take minutes to compile.
        end = lax.fori_loop(0, 10, lambda _, words: _double_round(words), start)
    else:
        end = start
        for _ in range(10):
            end = _double_round(end)
    return [a + b for a, b in zip(start, end, strict=True)]
