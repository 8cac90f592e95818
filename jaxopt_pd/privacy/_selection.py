"""A private histogram of ids, of which only those above a threshold are published."""

import hashlib
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxopt_pd import _checks, _random
from jaxopt_pd._ids import packing
from jaxopt_pd._ids.packing import pack_ids, unpack_ids
from jaxopt_pd._ids.vocabulary import Vocabulary
from jaxopt_pd.privacy import _keys
from jaxopt_pd.privacy._calibration import THRESHOLD_SHARE, Settings

_PADDING = np.uint64(2**64 - 1)


def _threshold(deviation: float, max_ids: int, delta: float) -> float:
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


def _lines(packed: ArrayLike, units: int) -> np.ndarray:
    lines = np.asarray(packing.checked(packed))
    if lines.ndim < 2 or len(lines) != units or not lines.size:
        raise ValueError(
            f"packed must have a row of ids for each of the plan's {units} examples or"
            f" users, got shape {lines.shape}. In a run by user, put all of a user's"
            " ids in one row."
        )
    return unpack_ids(lines.reshape(units, -1, 2))


def _note_the_one_choice(call: bytes, *records: set[bytes]) -> None:
    """The very same call may be repeated, since it has the same noisy counts."""
    if any(record - {call} for record in records):
        raise ValueError(
            "select_ids has been called before for this plan or with this key. A plan"
            " covers one choice: keep its vocabulary, and pack all fields together."
            " Another run needs its own privacy.plan, and spends its own budget."
        )
    for record in records:
        record.add(call)


def select_ids(
    settings: Settings,
    earlier: set[bytes],
    key: jax.Array | None,
    packed: ArrayLike,
    min_count: float,
    max_ids: int | None,
) -> tuple[Vocabulary, jax.Array]:
    """`Plan.select_ids`. `earlier` holds the digest of the plan's call, once made."""
    if not settings.selection:
        raise ValueError(
            "select_ids needs a share of the budget, got a plan with selection=0."
            " Give privacy.plan selection=0.2, say."
        )
    _keys.check_not_traced("select_ids")
    if key is not None:
        _keys.check_for_a_plan(key)
    lines = _lines(packed, settings.num_examples)
    _checks.number("min_count", min_count, at_least=0)
    most = _checks.integer("max_ids", lines.shape[1] if max_ids is None else max_ids, 1)
    key, name = _keys.for_a_run(key), f"{settings.name},{most}"
    call = hashlib.sha256(_keys.digest(key) + _keys.digest(lines) + name.encode())
    _note_the_one_choice(call.digest(), earlier, _keys.uses_of(key).selections)

    # The same draws at two scales would show the true counts.
    key = _random.for_leaf(key, _random.Stream.SELECTION, name)
    ids, counts = np.unique(_distinct(lines, most), return_counts=True)
    deviation = settings.selection_multiplier * math.sqrt(most)
    noisy = counts + deviation * _normal(key, ids)
    least = _threshold(deviation, most, settings.delta * THRESHOLD_SHARE)
    # Whole numbers hide the last bits of the noise. The ids stay in rising order.
    is_kept = (noisy > least) & (np.rint(noisy) > min_count)
    # The last row belongs to no id.
    counts = jnp.asarray(np.append(np.rint(noisy[is_kept]), 0), jnp.float32)
    vocabulary = Vocabulary.empty(len(counts))
    if is_kept.any():
        return vocabulary.assign(pack_ids(ids[is_kept]))[1], counts
    _checks.warn(
        f"No id has a noisy count above {max(least, min_count):.0f}, so the"
        " vocabulary is empty. A larger selection or a smaller max_ids lowers the"
        " threshold, but each further choice on this data spends its own budget."
    )
    return vocabulary, counts
