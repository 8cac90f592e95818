"""An id with all its rows as one NumPy record, whose bytes are a stored format.

The first ten bytes are its key in the database, and the rest its value. A value of
zeros says nothing of its id, and is never committed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

KEY_BYTES = 10
NO_ID = np.uint64(2**64 - 1)
# The flags: the id has rows; they changed since the last delta; a delta has listed it.
HELD, CHANGED, EXPORTED = np.uint8(1), np.uint8(2), np.uint8(4)
_HEAD = [("number", ">u2"), ("id", ">u8"), ("flags", "u1"), ("last_seen", "<u4")]


class Leaf(NamedTuple):
    """An array, or one of its rows. `column` is its name in a delta, for weights."""

    name: str
    dtype: str
    shape: Sequence[int]
    column: str | None = None

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Layout:
    """The records of one vocabulary, which are numbered from 1."""

    def __init__(self, number: int, leaves: Sequence[Leaf]) -> None:
        self.number, self.leaves = number, leaves
        fields = [(x.name, jnp.dtype(x.dtype), tuple(x.shape)) for x in leaves]
        self.dtype = np.dtype([*_HEAD, *fields])

    def blank(self, ids: np.ndarray) -> np.ndarray:
        records = np.zeros(len(ids), self.dtype)
        records["number"], records["id"] = self.number, ids
        return records

    def forgotten(self, ids: np.ndarray, flags: np.ndarray | np.uint8) -> np.ndarray:
        """An id that a delta has listed is kept until one lists it as removed."""
        records = self.blank(ids)
        records["flags"] = flags & EXPORTED
        return records

    def weights(self, records: np.ndarray) -> dict[str, np.ndarray]:
        return {x.column: records[x.name] for x in self.leaves if x.column}


def has(records: np.ndarray, flag: np.uint8) -> np.ndarray:
    return records["flags"] & flag != 0


def ids_of(records: np.ndarray) -> np.ndarray:
    return records["id"].astype(np.uint64)


def as_pairs(records: np.ndarray) -> np.ndarray:
    """A view with the fields `key` and `value`."""
    sizes = {"key": KEY_BYTES, "value": records.itemsize - KEY_BYTES}
    return records.view([(name, f"V{size}") for name, size in sizes.items()])


def distinct(ids: np.ndarray) -> np.ndarray:
    """In rising order, and without padding. `np.unique` takes ten times as long."""
    ids = np.sort(ids, axis=None)
    return ids[ids != np.append(ids[1:], NO_ID)]


def search(rising: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which ids are among those of `rising`, and where those are."""
    places = np.searchsorted(rising, ids)
    is_found = places < len(rising)
    is_found[is_found] = rising[places[is_found]] == ids[is_found]
    return is_found, places[is_found]
