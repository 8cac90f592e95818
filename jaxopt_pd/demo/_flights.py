"""The flights data, and its score. CREDIT.md gives the source."""

import importlib.resources

import numpy as np
from numpy.typing import ArrayLike

import jaxopt_pd as jpd

Split = tuple[np.ndarray, np.ndarray]
_FIELDS = ("tail_number", "flight", "carrier", "origin", "destination", "date", "hour")


def _read() -> tuple[dict[str, np.ndarray], np.ndarray]:
    file = importlib.resources.files("jaxopt_pd.demo") / "flights.npz"
    with file.open("rb") as stream, np.load(stream) as columns:
        return {f: columns[f] for f in _FIELDS}, columns["late"].astype(np.float32)


def load_days() -> list[tuple[dict[str, np.ndarray], np.ndarray]]:
    """The flights of `load_flights` as raw values, for each of the 365 days in turn.

    Returns:
        For each day `(columns, late)`, with an array of integers for each field. A day
        has fewer than 1,024 flights.
    """
    columns, late = _read()
    days = (columns["date"] == day for day in np.unique(columns["date"]))
    return [({f: x[day] for f, x in columns.items()}, late[day]) for day in days]


def load_flights(num_rows: int = 2**20) -> tuple[Split, Split, Split]:
    """The 327,346 flights that left New York in 2013 (nycflights13, CC0).

    Args:
        num_rows: The size of the table into which the 10,250 ids are hashed.

    Returns:
        The training, validation and test splits: of each ten flights, seven, one and
        two. Each is `(ids, late)`, with seven int32 ids per flight (tail number,
        flight, carrier, origin, destination, date, hour) and 1.0 for over 15 minutes
        late.
    """
    columns, late = _read()
    ids = np.stack([jpd.hash_ids(x, num_rows, field=f) for f, x in columns.items()], 1)
    digit = np.arange(len(late)) % 10
    train, validation, test = (
        (ids[rows], late[rows]) for rows in (digit < 7, digit == 7, digit > 7)
    )
    return train, validation, test


def auc(labels: ArrayLike, scores: ArrayLike) -> float:
    """The chance that a positive example outscores a negative one. Ties count half."""
    positive, scores = np.asarray(labels) > 0, np.asarray(scores)
    if np.isnan(scores).any():
        return float("nan")
    negatives = np.sort(scores[~positive])
    below = np.searchsorted(negatives, scores[positive], "left")
    not_above = np.searchsorted(negatives, scores[positive], "right")
    return float((below + not_above).mean() / (2 * len(negatives)))
