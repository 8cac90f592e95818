"""Feature values as pairs of 32-bit words, which JAX does not cut.

Users store these in vocabularies, so no change may alter the result for any input.
"""

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxopt_pd._ids import text, words

PADDING = np.uint32(2**32 - 1)  # in both words


def pack_ids(
    values: object,
    *,
    field: str = "",
    length: int | None = None,
    truncate: bool = False,
) -> np.ndarray:
    """Turns strings or 64-bit integers into ids for a `Vocabulary`, on the host.

    Without a field an integer is itself, and within one field no two integers collide.
    Text, and values of different fields, collide with a chance of `2**-64` a pair.
    Missing values, -1 and the ends of ragged lists become padding, which is all ones. 0
    is an ordinary id.

    Args:
        values: As for `hash_ids`.
        field: A name that makes the same value another id, for fields that share a
            vocabulary.
        length: As for `hash_ids`.
        truncate: As for `hash_ids`.

    Returns:
        A uint32 NumPy array with one more axis than `values`, of the low word and the
        high word.

    Examples:
        >>> jpd.pack_ids([7, 2**32 + 5, None]).tolist()
        [[7, 0], [5, 1], [4294967295, 4294967295]]
    """
    salt = text.salt(field)
    held, is_padding = words.to_words(values, words.MINUS_ONE, length, truncate)
    if is_padding is not None:
        held[is_padding] = words.MINUS_ONE
    flat = held.ravel()
    if field:
        flat = _keep_padding(text.mix(flat) ^ salt, salt)
    return as_pairs(flat).reshape(*held.shape, 2)


def as_pairs(ids: np.ndarray) -> np.ndarray:
    """Flat uint64 ids, packed as they are."""
    return ids.astype("<u8").view("<u4").astype(np.uint32, copy=False).reshape(-1, 2)


def unpack_ids(packed: ArrayLike, *, field: str = "") -> np.ndarray:
    """The integers that `pack_ids` was given, on the host.

    Text cannot be recovered: pack the candidates, and `find` them in the vocabulary.

    Args:
        packed: From `pack_ids`, or a vocabulary's `ids`.
        field: The one that they were packed with. Ids of another give noise.

    Returns:
        A uint64 NumPy array, with `2**64 - 1` for padding. View it as int64 if the ids
        were signed; padding is then -1.

    Examples:
        >>> packed = jpd.pack_ids([2**63 + 1], field="user")
        >>> jpd.unpack_ids(packed, field="user").tolist()
        [9223372036854775809]
    """
    salt = text.salt(field)
    pairs = np.ascontiguousarray(checked(packed), "<u4")
    flat = pairs.ravel().view("<u8").astype(np.uint64)
    if field:
        flat = text.unmix(_keep_padding(flat, salt) ^ salt)
    return flat.reshape(pairs.shape[:-1])


def _keep_padding(mixed: np.ndarray, salt: np.ndarray) -> np.ndarray:
    """Swaps all ones with the word that mixing makes of it."""
    other = text.mix(np.array([words.MINUS_ONE])) ^ salt
    is_swapped = (mixed == other) | (mixed == words.MINUS_ONE)
    return np.where(is_swapped, ~(mixed ^ other), mixed)


def checked(packed: object) -> jax.Array | np.ndarray:
    array = packed if isinstance(packed, jax.Array) else np.asarray(packed)
    if array.dtype != np.uint32 or array.shape[-1:] != (2,):
        raise TypeError(
            f"packed must be uint32 of shape (..., 2), got {array.dtype} of shape"
            f" {array.shape}. Call pack_ids on the raw ids before they reach JAX, which"
            " cuts integers to 32 bits."
        )
    return array


def is_real(packed: jax.Array) -> jax.Array:
    return (packed[..., 0] & packed[..., 1]) != PADDING
