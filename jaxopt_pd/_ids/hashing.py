"""Feature values to rows, on the host.

Users store the rows chosen here, so no change may alter the result for any input.
"""

from typing import Any

import numpy as np

from jaxopt_pd import _checks

_WORD = 2**64
_LOW_BYTES = np.array([256**count - 1 for count in range(9)], np.uint64)
_TEXT = 0x9E37_79B9_7F4A_7C15
# Values are hashed this many at a time, so that the work stays in the cache.
_CHUNK = 2**14
_MISSING = 0x6D69_7373_696E_6721


def hash_ids(
    values: Any, num_rows: int, *, field: str = "", missing: int | None = None
) -> np.ndarray:
    """Maps strings or 64-bit integers to rows, the same in every process and release.

    A value has one row however it is held: `7`, `7.0`, `"7"` and `b"7"` agree, as do a
    signed and an unsigned integer of the same 64 bits. Call it before data reaches JAX,
    which cuts integers to 32 bits.

    Args:
        values: A value, list, NumPy array or pandas column, of any shape. Floats must
            be whole, and small enough to be exact (under `2**53` for float64).
        num_rows: Rows of the table, at most `2**31 - 2`.
        field: A name that gives the same value another row, for fields that share a
            table.
        missing: The id for `None`, NaN, `pandas.NA` and masked entries; -1 makes them
            padding. By default they hash as one more value of the field.

    Returns:
        An int32 NumPy array of the shape of `values`.

    Examples:
        >>> rows = jpd.hash_ids(["JFK", None, "JFK"], 1000, field="origin", missing=-1)
        >>> bool(rows[0] == rows[2]), int(rows[1])
        (True, -1)
    """
    num_rows = _checks.num_rows(num_rows)
    if not isinstance(field, str):
        raise TypeError(f"field must be a string, got {field!r}.")
    if _checks.is_traced(values):
        raise TypeError("values must be on the host, got a tracer. Hash outside jit.")
    array = _as_array(values)
    chunks = np.array_split(array.ravel(), array.size // _CHUNK + 1)
    words = np.concatenate(list(map(_words, chunks)))
    salt = _text_words(["field " + field])
    rows = (_mix(_mix(words) ^ salt) % np.uint64(num_rows)).astype(np.int32)
    if missing is not None:
        missing = _checks.integer("missing", missing, -(2**31), 2**31 - 1)
        rows[words == _MISSING] = missing
    return rows.reshape(array.shape)


def _as_array(values: Any) -> np.ndarray:
    """Converts without passing integers through floats, as NumPy and pandas may."""
    if isinstance(values, np.ma.MaskedArray):
        absent = np.ma.getmaskarray(values)
        present = _words(values.compressed())
        words = np.full(values.shape, _MISSING, np.uint64)
        words[~absent] = present
        return words
    if not hasattr(values, "__array__"):
        return np.array(values, dtype=object)
    array = np.asarray(values)
    was_cast = not isinstance(getattr(values, "dtype", None), np.dtype)
    if array.dtype == np.float64 and was_cast and hasattr(values, "astype"):
        return np.asarray(values.astype(object))
    return array


def _words(values: np.ndarray) -> np.ndarray:
    """A 64-bit word for each value."""
    if values.dtype.kind in "iub":
        return values.astype(np.uint64)
    if values.dtype.kind == "f":
        absent = np.isnan(values)
        values = np.where(absent, 0, values)
        limit = 2.0 ** min(np.finfo(values.dtype).nmant + 1, 63)
        exact = (values == np.rint(values)) & (abs(values) < limit)
        if not exact.all():
            raise ValueError(
                f"values holds {values[~exact][0]!r}, which is not whole or is too"
                " large to be exact. Read ids as integers or strings, and bucket real"
                " numbers."
            )
        words = values.astype(np.int64).astype(np.uint64)
        return np.where(absent, np.uint64(_MISSING), words)
    if values.dtype.kind not in "OUST":
        raise _unhashable(values.dtype)
    values = values.astype(object)
    types = list(map(type, values))
    codes = {kind: code for code, kind in enumerate(set(types))}
    coded = np.fromiter(map(codes.__getitem__, types), np.int32, values.size)
    words = np.empty(values.size, np.uint64)
    for kind, code in codes.items():
        words[coded == code] = _object_words(values[coded == code], kind)
    return words


def _object_words(values: np.ndarray, kind: type) -> np.ndarray | np.uint64:
    """Words for Python objects that are all of one type."""
    if issubclass(kind, str | bytes):
        return _text_words(values.tolist())
    if issubclass(kind, int):
        for extreme in (values.min(), values.max()):
            if not -_WORD // 2 <= extreme < _WORD:
                raise ValueError(f"values must fit in 64 bits, got {extreme}. Use str.")
        return (values % _WORD).astype(np.uint64)
    if issubclass(kind, float | np.number | np.bool_):
        return _words(values.astype(float if issubclass(kind, float) else kind))
    if kind.__name__ in ("NoneType", "NAType", "NaTType"):
        return np.uint64(_MISSING)
    raise _unhashable(repr(values[0]))


def _text_words(texts: list[Any]) -> np.ndarray:
    """Hashes UTF-8 eight bytes at a time. A decimal integer is its own word."""
    data = ("" if isinstance(texts[0], str) else b"").join(texts)
    if isinstance(data, str):
        if not data.isascii():
            return _text_words([t.encode("utf-8", "surrogatepass") for t in texts])
        data = data.encode()
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    starts = np.cumsum(lengths) - lengths
    data += bytes(8)
    eights = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    words = _mix(lengths.astype(np.uint64) + np.uint64(_TEXT))
    rows = np.flatnonzero(lengths)
    for offset in range(0, lengths.max(), 8):
        rows = rows[lengths[rows] > offset]
        mask = _LOW_BYTES[np.minimum(lengths[rows] - offset, 8)]
        words[rows] = _mix(words[rows] ^ eights[starts[rows] + offset] & mask)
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
    for place in range(20):
        rows = rows[(digits[rows] > place) & valid[rows]]
        digit = data[starts[rows] + place] - np.uint8(ord("0"))
        valid[rows] = digit <= 9
        numbers[rows] = numbers[rows] * np.uint64(10) + digit
    return valid, np.where(negative, -numbers, numbers)[valid]


def _mix(x: np.ndarray) -> np.ndarray:
    """The SplitMix64 finalizer."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def _unhashable(what: Any) -> TypeError:
    return TypeError(
        f"values must be strings or integers, got {what}. Convert them to strings, and"
        " pad ragged lists with None."
    )
