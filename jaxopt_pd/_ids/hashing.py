"""Feature values to rows, on the host.

Users store the rows chosen here, so no change may alter the result for any input.
"""

import numpy as np

from jaxopt_pd import _checks
from jaxopt_pd._ids import text, words


def hash_ids(
    values: object,
    num_rows: int,
    *,
    field: str = "",
    missing: int | None = None,
    length: int | None = None,
    truncate: bool = False,
) -> np.ndarray:
    """Maps strings or 64-bit integers to rows, the same in every process and release.

    A value has one row however it is held: `7`, `7.0`, `"7"` and `b"7"` agree, as do a
    signed and an unsigned integer of the same 64 bits, and a UUID and its 16 bytes.
    Call it before data reaches JAX, which cuts integers to 32 bits.

    In a bag, -1 and `"-1"` are padding. Bags are the lists of a column of lists, ragged
    lists, and any with a `length`. In a matrix of ids, -1 is a value like any other.

    Args:
        values: A value, or a list, array, column or table of any shape, from NumPy,
            pandas, polars or pyarrow. Ragged lists are padded with -1 to the longest.
            Decimals and floats must be whole, and floats small enough to be exact
            (under `2**53` for float64, `2**24` for float32). Pass integers past 64 bits
            through `hex`.
        num_rows: Rows of the table, at most `2**31 - 2`.
        field: A name that gives the same value another row, for fields that share a
            table.
        missing: The id for `None`, NaN, `pandas.NA`, nulls and masked entries; -1 makes
            them padding. By default they hash as one more value of the field.
        length: Pads each innermost list, a bag, to this length, so that every batch has
            one shape. A null in place of a bag is then an empty one.
        truncate: Whether a longer bag keeps its first ids. By default it is an error.

    Returns:
        An int32 NumPy array of the shape of `values`.

    Examples:
        >>> rows = jpd.hash_ids(["JFK", None, "JFK"], 1000, field="origin", missing=-1)
        >>> bool(rows[0] == rows[2]), int(rows[1])
        (True, -1)
        >>> (jpd.hash_ids([["a", "b"], ["c", -1]], 1000, length=3) >= 0).tolist()
        [[True, True, False], [True, False, False]]
    """
    num_rows = _checks.num_rows(num_rows)
    salt = text.salt(field)
    if missing is not None:
        missing = _checks.integer("missing", missing, -(2**31), 2**31 - 1)
    held, is_padding = words.to_words(values, words.MISSING, length, truncate)
    flat = held.ravel()
    rows = np.empty(flat.size, np.int32)
    for start in range(0, flat.size, words.CHUNK):
        part = slice(start, start + words.CHUNK)
        rows[part] = text.mix(text.mix(flat[part]) ^ salt) % np.uint64(num_rows)
    if missing is not None:
        rows[flat == words.MISSING] = missing
    if is_padding is not None:
        rows[is_padding.ravel()] = -1
    return rows.reshape(held.shape)
