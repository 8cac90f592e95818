"""Text and bytes to 64-bit words.

Users store the rows that follow from these words, so no change may alter one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

_LOW_BYTES = np.array([256**count - 1 for count in range(9)], np.uint64)
_TEXT = 0x9E37_79B9_7F4A_7C15


def to_words(texts: Sequence[Any]) -> np.ndarray:
    """Hashes UTF-8 eight bytes at a time. A decimal integer is its own word."""
    data = ("" if isinstance(texts[0], str) else b"").join(texts)
    if isinstance(data, str):
        if not data.isascii():
            return to_words([t.encode("utf-8", "surrogatepass") for t in texts])
        data = data.encode()
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    starts = np.cumsum(lengths) - lengths
    data += bytes(8)
    eights = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    words = mix(lengths.astype(np.uint64) + np.uint64(_TEXT))
    shared = lengths.min() // 8 * 8  # So far, no text needs padding or has ended.
    for offset in range(0, shared, 8):
        words = mix(words ^ eights[starts + offset])
    rows = np.arange(len(texts))
    for offset in range(shared, lengths.max(), 8):
        rows = rows[lengths[rows] > offset]
        mask = _LOW_BYTES[np.minimum(lengths[rows] - offset, 8)]
        words[rows] = mix(words[rows] ^ eights[starts[rows] + offset] & mask)
    rows, numbers = _decimals(np.frombuffer(data, np.uint8), starts, lengths)
    words[rows] = numbers
    return words


def _decimals(
    data: np.ndarray, starts: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The texts that are an integer as Python prints it, and their values mod 2**64."""
    negative = data[starts] == ord("-")
    starts, digits = starts + negative, lengths - negative
    first = data[starts] - np.uint8(ord("0"))
    valid = (
        (first <= 9) & (digits > 0) & (digits <= 20) & ((first > 0) | (lengths == 1))
    )
    numbers = np.zeros(len(starts), np.uint64)
    rows = np.flatnonzero(valid)
    for place in range(digits[rows].max(initial=0)):
        rows = rows[(digits[rows] > place) & valid[rows]]
        digit = data[starts[rows] + place] - np.uint8(ord("0"))
        valid[rows] = digit <= 9
        numbers[rows] = numbers[rows] * np.uint64(10) + digit
    return valid, np.where(negative, -numbers, numbers)[valid]


def mix(x: np.ndarray) -> np.ndarray:
    """The SplitMix64 finalizer."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def unmix(x: np.ndarray) -> np.ndarray:
    """The inverse of `mix`."""
    for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        x = x ^ x >> np.uint64(shift) ^ x >> np.uint64(2 * shift)
        x = x * np.uint64(pow(factor, -1, 2**64))
    return x


def salt(field: str) -> np.ndarray:
    """The word that parts one field's values from another's."""
    if not isinstance(field, str):
        raise TypeError(
            f'field must be a string, got {field!r}. Pass a name, such as field="user".'
        )
    return to_words(["field " + field])
