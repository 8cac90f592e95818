"""Lists of words as one array: as they are if of one length, and otherwise padded."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxopt_pd._ids import refusals

PAD = np.uint64(0x7061_6464_696E_6721)
Parts = Sequence[tuple[slice | np.ndarray, np.ndarray]]  # places, and their words


class Ragged(Exception):
    """The values must be read again, with padding."""


@dataclasses.dataclass(frozen=True)
class Stacker:
    """Stacks lists, and fills what they leave.

    If it `pads`, a null among lists is an empty one. If not, a null is a list of nulls,
    and lists of different lengths raise `Ragged`.
    """

    null: np.uint64
    pads: bool
    length: int | None = None
    truncate: bool = False

    @property
    def fill(self) -> np.uint64:
        return PAD if self.pads else self.null

    def allow_ragged(self) -> None:
        if not self.pads:
            raise Ragged

    def cells(self, tables: np.ndarray) -> np.ndarray:
        """Among bags, a table that is all nulls is one of empty bags."""
        is_blank = self.pads and tables.ndim == 3 and (tables == self.null).all()
        return tables[..., None][..., :0] if is_blank else tables

    def _width(self, longest: int) -> int:
        if self.length is None or longest <= self.length:
            return longest
        if not self.truncate:
            raise refusals.too_long(longest, self.length)
        return self.length

    def cut(self, words: np.ndarray) -> np.ndarray:
        """Bags are cut before they are padded, since one may be very long."""
        return words[..., : self._width(words.shape[-1])] if words.ndim > 1 else words

    def lists(
        self,
        words: np.ndarray,
        starts: np.ndarray,
        lengths: np.ndarray,
        size: int | None,
    ) -> np.ndarray:
        """From runs of `words`, as in `columns.Lists`."""
        known, longest = lengths[lengths >= 0], int(lengths.max(initial=size or 0))
        if not (self.pads or len(known)) and size is None:
            return np.full(len(lengths), self.null)
        if (known != longest).any():
            self.allow_ragged()
        width = longest if words.ndim > 1 else self._width(longest)
        words = self.cut(words)
        is_entry = np.arange(width) < lengths[:, None]
        result = np.full((len(lengths), width, *words.shape[1:]), self.fill)
        result[is_entry] = words[(starts[:, None] + np.arange(width))[is_entry]]
        return result

    def join(self, parts: Parts, count: int) -> np.ndarray:
        """Puts words in their places. A part of fewer axes must be all nulls."""
        if len(parts) == 1:
            return parts[0][1]
        deepest, full = max((words for _, words in parts), key=np.ndim), []
        for place, words in parts:
            if words.shape[1:] != deepest.shape[1 : words.ndim]:
                self.allow_ragged()
            if words.ndim == deepest.ndim:
                full.append((place, self.cut(words)))
            elif not np.isin(words, [self.null, self.fill]).all():
                self.allow_ragged()
                raise refusals.unlike(words.shape[1:], deepest.shape[1:])
        shape = np.max([words.shape for _, words in full], axis=0)
        joined = np.full((count, *shape[1:]), self.fill)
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
            raise TypeError(
                "With a length, values must be lists, got a single value. Put it in a"
                " list, or leave length out."
            )
        width = self._width(words.shape[-1])
        padded = np.full((*words.shape[:-1], self.length), PAD)
        padded[..., :width] = words[..., :width]
        return padded
