"""How much to work on at a time.

On a CPU, XLA writes each gather out in full before anything uses it, and memory that
large is slow to map. A chunk stays in the cache.
"""

import jax

# In numbers: the most in a chunk, and the fewest that are worth a loop.
_CHUNK, _FEW = 2**15, 2**14


def is_worth_chunks(length: int, row_size: int) -> bool:
    if jax.export.is_symbolic_dim(length * row_size):
        return False
    return length >= 16 and length * row_size >= _FEW


def in_chunks(length: int, row_size: int) -> tuple[int, int]:
    """A length that is no shorter, and the rows in each of the chunks that fill it."""
    count = -(-length // max(_CHUNK // max(row_size, 1), 1))
    size = -(-length // count)
    return count * size, size
