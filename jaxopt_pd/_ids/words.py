"""Values, however users hold them, to 64-bit words.

A holder is taken apart until its values are of one type, so that none is ever cast to
suit its neighbours. Users store the rows that follow, so no change may alter a word.
"""

import array
import contextlib
import dataclasses
import decimal
import itertools
import uuid
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax.core
import jax.numpy as jnp
import numpy as np

from jaxopt_pd import _checks
from jaxopt_pd._ids import columns, refusals, text
from jaxopt_pd._ids.padding import PAD, Ragged, Stacker

MISSING = np.uint64(0x6D69_7373_696E_6721)
MINUS_ONE = np.uint64(2**64 - 1)
# Values are read this many at a time, so that the work stays in the cache.
CHUNK = 2**14
_WORD = 2**64
_NULLS = ("NoneType", "NAType", "NaTType", "MaskedConstant")
_Item = TypeVar("_Item")


def to_words(
    values: object, null: np.uint64, length: int | None, truncate: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """A uint64 array of the shape of `values`, with the word `null` for each null.

    It also tells which words are padding, if the values are bags. They are bags if they
    have a `length`, are ragged, or are in a column whose lists could be.
    """
    if not isinstance(truncate, bool) or (truncate and length is None):
        raise ValueError(
            f"truncate must be False, or True together with a length, got {truncate!r}"
            f" and length={length}. Pass the length to cut the lists to, or leave"
            " truncate out."
        )
    if length is None:
        with contextlib.suppress(Ragged):
            reader = _Reader(Stacker(null, pads=False))
            words = reader.objects([values])[0, ...]
            return words, words == MINUS_ONE if reader.has_bags else None
    else:
        length = _checks.integer("length", length, 1)
        if columns.is_empty_and_untyped(values):  # It has no bags, and is not one.
            values = np.empty((0, length))
    stacker = Stacker(null, True, length, truncate)
    words = stacker.finish(_Reader(stacker).objects([values])[0, ...])
    return words, (words == PAD) | (words == MINUS_ONE)


@dataclasses.dataclass
class _Reader:
    """`has_bags` tells whether it has met a column of lists of no fixed size."""

    stacker: Stacker
    has_bags: bool = False

    @property
    def null(self) -> np.uint64:
        return self.stacker.null

    def objects(self, items: Sequence[object]) -> np.ndarray:
        """The words of any objects, stacked along the first axis."""
        if not items:
            return np.empty(0, np.uint64)
        if len(items) > CHUNK:
            return self.in_chunks(self.objects, items)
        kinds = set(map(type, items))
        if len(kinds) == 1:
            return self.alike(items)
        if len(kinds) == 2 and type(None) in kinds:  # The usual mix, so made quick.
            present = bytes([item is not None for item in items])
            words = self.alike(list(itertools.compress(items, present)))
            return self.spread(words, np.frombuffer(present, bool))
        return self.in_groups(self.alike, items, list(map(type, items)))

    def alike(self, items: Sequence[Any]) -> np.ndarray:
        """The words of objects that are all of one type."""
        kind = type(items[0])
        if kind.__name__ in _NULLS:
            return np.full(len(items), self.null)
        if issubclass(kind, str | bytes | bytearray):
            return text.to_words(items)
        if issubclass(kind, int):
            return _integers(items)
        if issubclass(kind, float):
            return self.array(np.fromiter(items, float, len(items)))
        if issubclass(kind, np.generic):
            return self.array(np.array(items))
        if issubclass(kind, uuid.UUID):
            return text.to_words([item.bytes for item in items])
        if issubclass(kind, decimal.Decimal):
            return self.objects(list(map(_from_decimal, items)))
        if issubclass(kind, list | tuple):
            return self.lists(items)
        if kind is columns.Lists:
            parts = [
                (slice(i, i + 1), self.column(x)[None]) for i, x in enumerate(items)
            ]
            return self.stacker.join(parts, len(items))
        if issubclass(kind, np.ndarray):
            return self.in_groups(
                self.arrays, items, [(a.dtype, a.shape) for a in items]
            )
        if issubclass(kind, memoryview):
            return self.objects(list(map(_from_memoryview, items)))
        if issubclass(kind, jax.core.Tracer):
            raise TypeError(
                "values must be on the host, got a value that is traced. Call"
                " hash_ids or pack_ids outside jit, and pass the result to the step."
            )
        if columns.is_table(kind):
            cells = self.objects(list(map(columns.of_table, items))).swapaxes(1, 2)
            return self.stacker.cells(cells)
        return self.objects(list(map(columns.reader(kind), items)))

    def lists(self, lists: Sequence[Sequence[object]]) -> np.ndarray:
        flat = (
            lists[0] if len(lists) == 1 else list(itertools.chain.from_iterable(lists))
        )
        lengths = np.fromiter(map(len, lists), int, len(lists))
        if lengths.min() != lengths.max():
            self.stacker.allow_ragged()
            starts = lengths.cumsum() - lengths
            return self.stacker.lists(self.objects(flat), starts, lengths, None)
        words = self.objects(flat)
        return words.reshape(len(lists), lengths[0], *words.shape[1:])

    def column(self, lists: columns.Lists) -> np.ndarray:
        self.has_bags |= lists.size is None
        words = self.objects([lists.values])[0]
        return self.stacker.lists(words, lists.starts, lists.lengths, lists.size)

    def arrays(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """The words of arrays of one type, dtype and shape."""
        first = arrays[0]
        values = np.asarray(first)[None] if len(arrays) == 1 else np.array(arrays)
        if not isinstance(first, np.ma.MaskedArray):
            return self.array(values)
        if values.dtype.names:
            raise refusals.not_an_id(values.dtype)
        absent = np.array(list(map(np.ma.getmaskarray, arrays)))
        if values.dtype.kind in "iub":
            return np.where(absent, self.null, self.array(values))
        return self.spread(self.array(values[~absent]), ~absent)

    def array(self, values: np.ndarray) -> np.ndarray:
        if not values.size:
            return np.empty(values.shape, np.uint64)
        if values.dtype.kind in "iub":
            return values.astype(np.uint64)
        words = self.in_chunks(self.flat_array, values.ravel())
        return words.reshape(values.shape + words.shape[1:])

    def flat_array(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind in "US":
            return text.to_words(values.tolist())
        if values.dtype.kind in "OT":
            words = self.objects(values.tolist())
            self.has_bags |= words.ndim > 1
            return words
        if values.dtype.kind not in "mM":
            # JAX's tests also know bfloat16, int4 and the like.
            if jnp.issubdtype(values.dtype, jnp.floating):
                return self.floats(values)
            if jnp.issubdtype(values.dtype, jnp.integer):
                return values.astype(np.int64).astype(np.uint64)
        # The message shows a value that is not NaT, if there is one.
        raise refusals.not_an_id(values[np.argmax(values == values)])

    def floats(self, values: np.ndarray) -> np.ndarray:
        limit = 2.0 ** min(jnp.finfo(values.dtype).nmant + 1, 63)
        absent = np.isnan(values)
        whole = np.where(absent, np.float32(0), values)
        exact = (whole == np.rint(whole)) & (abs(whole) < limit)
        if not exact.all():
            raise refusals.inexact(values[~exact][0])
        return np.where(absent, self.null, whole.astype(np.int64).view(np.uint64))

    def spread(self, words: np.ndarray, present: np.ndarray) -> np.ndarray:
        words = self.stacker.cut(words)
        null = self.stacker.fill if words.ndim > 1 else self.null
        spread = np.full(present.shape + words.shape[1:], null)
        spread[present] = words
        return spread

    def in_chunks(
        self, read: Callable[[Any], np.ndarray], items: Sequence[Any] | np.ndarray
    ) -> np.ndarray:
        places = [slice(start, start + CHUNK) for start in range(0, len(items), CHUNK)]
        parts = [(place, read(items[place])) for place in places]
        return self.stacker.join(parts, len(items))

    def in_groups(
        self,
        read: Callable[[Sequence[_Item]], np.ndarray],
        items: Sequence[_Item],
        keys: list[Hashable],
    ) -> np.ndarray:
        """Reads the items that have the same key together."""
        codes = {key: code for code, key in enumerate(set(keys))}
        if len(codes) == 1:
            return read(items)
        coded = np.fromiter(map(codes.__getitem__, keys), np.int32, len(items))
        objects = np.fromiter(items, object, len(items))
        places = [np.flatnonzero(coded == code) for code in codes.values()]
        parts = [(place, read(objects[place].tolist())) for place in places]
        return self.stacker.join(parts, len(items))


def _integers(items: Sequence[int]) -> np.ndarray:
    try:
        return np.fromiter(items, np.int64, len(items)).view(np.uint64)
    except OverflowError:
        _check_width(min(items))
        _check_width(max(items))
        return np.fromiter((item % _WORD for item in items), np.uint64, len(items))


def _from_decimal(value: decimal.Decimal) -> int | None:
    if value.is_nan():
        return None
    if value.is_infinite() or value != value.to_integral_value():
        raise refusals.inexact(value)
    _check_width(value)
    return int(value)


def _from_memoryview(view: memoryview) -> bytes | np.ndarray:
    """A view of raw bytes is one value, and a view of an array is that array."""
    is_raw = view.ndim == 1 and view.format in ("B", "b", "c")
    if is_raw and not isinstance(view.obj, np.ndarray | array.array):
        return view.tobytes()
    return np.asarray(view)


def _check_width(value: int | decimal.Decimal) -> None:
    if not -_WORD // 2 <= value < _WORD:
        raise refusals.too_wide(value)
