"""A private histogram of ids, of which only those above a threshold are published."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_pd import _checks, _random
from jaxopt_pd._ids.packing import pack_ids, unpack_ids
from jaxopt_pd._ids.vocabulary import Vocabulary

_PADDING = np.uint64(2**64 - 1)


def threshold(deviation: float, max_ids: int, delta: float) -> float:
    """The ids that one unit alone holds all stay below it, but for `delta`."""
    from scipy import special

    return 1 - deviation * float(special.ndtri(delta / max_ids))


def _distinct(lines: np.ndarray, most: int) -> np.ndarray:
    """The first `most` distinct ids of each line, all in one list."""
    order = np.argsort(lines, axis=1, kind="stable")
    rising = np.take_along_axis(lines, order, 1)
    is_new = rising != _PADDING
    is_new[:, 1:] &= rising[:, 1:] != rising[:, :-1]
    is_first = np.empty_like(is_new)
    np.put_along_axis(is_first, order, is_new, 1)
    return lines[is_first & (is_first.cumsum(1) <= most)]


def _normal(key: jax.Array, ids: np.ndarray) -> np.ndarray:
    """A float64 draw for each id, whatever other ids there are."""
    from scipy import special

    high, low = np.asarray(_random.two_words(key, *pack_ids(ids).T))
    size = -special.ndtri(((high >> 1) * 2.0**32 + low + 0.5) * 2.0**-64)
    return np.where(high & 1, size, -size)


def select(
    key: jax.Array,
    lines: np.ndarray,
    max_ids: int,
    multiplier: float,
    delta: float,
    min_count: float,
) -> tuple[Vocabulary, jax.Array]:
    """`lines` are packed ids, with a line for each unit of privacy."""
    ids, counts = np.unique(_distinct(unpack_ids(lines), max_ids), return_counts=True)
    deviation = multiplier * math.sqrt(max_ids)
    noisy, least = (
        counts + deviation * _normal(key, ids),
        threshold(deviation, max_ids, delta),
    )
    # Whole numbers hide the last bits of the noise. The ids stay in rising order.
    is_kept = (noisy > least) & (np.rint(noisy) > min_count)
    if not is_kept.any():
        _checks.warn(
            f"No id has a noisy count above {max(least, min_count):.0f}, so the"
            " vocabulary is empty. A larger selection or a smaller max_ids lowers the"
            " threshold, but each further choice on this data spends its own budget."
        )
        return Vocabulary.empty(1), jnp.zeros(1, jnp.float32)
    _, vocabulary = Vocabulary.empty(int(is_kept.sum())).assign(pack_ids(ids[is_kept]))
    return vocabulary, jnp.asarray(np.rint(noisy[is_kept]), jnp.float32)
