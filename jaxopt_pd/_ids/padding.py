"""Lists of words as one array: as they are if of one length, and otherwise padded."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxopt_pd import _checks
from jaxopt_pd._ids import refusals

PAD = np.uint64(0x7061_6464_696E_6721)
Parts = Sequence[tuple[slice | np.ndarray, np.ndarray]]  # places, and their words


class Ragged(Exception):
    """The values must be read again, with padding."""


def _gather(
    words: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    width: int,
    fill: np.uint64,
) -> np.ndarray:
    is_entry = np.arange(width) < lengths[:, None]
    result = np.full((len(lengths), width, *words.shape[1:]), fill)
    result[is_entry] = words[(starts[:, None] + np.arange(width))[is_entry]]
    return result


@dataclasses.dataclass(frozen=True)
class Strict:
    """Lists are of one length, and a null among them is a list of nulls."""

    null_list: np.uint64

    def allow_ragged(self) -> None:
        raise Ragged

    def cut(self, words: np.ndarray) -> np.ndarray:
        return words

    def cells(self, tables: np.ndarray) -> np.ndarray:
        return tables

    def lists(
        self,
        words: np.ndarray,
        starts: np.ndarray,
        lengths: np.ndarray,
        size: int | None,
    ) -> np.ndarray:
        known = lengths[lengths >= 0] if size is None else np.array([size])
        if not len(known):
            return np.full(len(lengths), self.null_list)
        if known.min() != known.max():
            raise Ragged
        return _gather(words, starts, lengths, known[0], self.null_list)

    def join(self, parts: Parts, count: int) -> np.ndarray:
        shape = max((words.shape[1:] for _, words in parts), key=len)
        joined = np.empty((count, *shape), np.uint64)
        for place, words in parts:
            if words.shape[1:] == shape:
                joined[place] = words
            elif (
                words.shape[1:] == shape[: words.ndim - 1]
                and (words == self.null_list).all()
            ):
                joined[place] = self.null_list
            else:
                raise Ragged
        return joined


@dataclasses.dataclass(frozen=True)
class Padded:
    """Lists are padded to the longest, and a null among them is an empty one."""

    null: np.uint64
    length: int | None
    truncate: bool
    null_list = PAD

    @classmethod
    def of(cls, null: np.uint64, length: int | None, truncate: bool) -> "Padded":
        if not isinstance(truncate, bool) or (truncate and length is None):
            raise ValueError(
                f"truncate must be False, or True beside a length, got {truncate!r} and"
                f" length={length}."
            )
        checked = None if length is None else _checks.integer("length", length, 1)
        return cls(null, checked, truncate)

    def allow_ragged(self) -> None:
        pass

    def cells(self, tables: np.ndarray) -> np.ndarray:
        """A table that is all nulls is one of empty bags."""
        is_blank = tables.ndim == 3 and (tables == self.null).all()
        return tables[..., None][..., :0] if is_blank else tables

    def _width(self, longest: int) -> int:
        if self.length is None or longest <= self.length:
            return longest
        if not self.truncate:
            raise refusals.too_long(longest, self.length)
        return self.length

    def cut(self, words: np.ndarray) -> np.ndarray:
        """Bags are cut before they are padded, since one may be very long."""
        return words[..., : self._width(words.shape[-1])]

    def lists(
        self,
        words: np.ndarray,
        starts: np.ndarray,
        lengths: np.ndarray,
        size: int | None,
    ) -> np.ndarray:
        longest = int(lengths.max(initial=size or 0))
        if words.ndim > 1:
            return _gather(self.cut(words), starts, lengths, longest, PAD)
        return _gather(words, starts, lengths, self._width(longest), PAD)

    def join(self, parts: Parts, count: int) -> np.ndarray:
        deepest = max((words for _, words in parts), key=np.ndim)
        full = [(place, words) for place, words in parts if words.ndim == deepest.ndim]
        for _, words in parts:
            if words.ndim < deepest.ndim and not np.isin(words, [self.null, PAD]).all():
                raise refusals.unlike(words.shape[1:], deepest.shape[1:])
        if deepest.ndim > 1:
            full = [(place, self.cut(words)) for place, words in full]
        shape = np.max([words.shape for _, words in full], axis=0)
        joined = np.full((count, *shape[1:]), PAD)
        for place, words in full:
            joined[place, *map(slice, words.shape[1:])] = words
        return joined

    def finish(self, words: np.ndarray) -> np.ndarray:
        """Gives the last axis its `length`."""
        if self.length is None:
            return words
        if words.ndim < 2 and words.size and (words == self.null).all():
            return np.full((*words.shape, self.length), PAD)  # No bag shows its depth.
        if not words.ndim:
            raise TypeError("With a length, values must be lists, got a single value.")
        words = self.cut(words)
        padded = np.full((*words.shape[:-1], self.length), PAD)
        padded[..., : words.shape[-1]] = words
        return padded
