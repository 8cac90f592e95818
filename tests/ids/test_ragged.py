import hypothesis
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import strategies as st

import jaxopt_pd as jpd
from tests.ids.formats import row

ROWS = 10**6
# Hypothesis finds the two words that the format sets aside in the source.
RESERVED = 0x70616464696E6721, 0x6D697373696E6721
INTEGERS = st.integers(-(2**63), 2**63 - 1).filter(lambda x: x not in RESERVED)


def arrow(bags):
    has_text = any(isinstance(x, str) for bag in bags for x in bag or [])
    return pa.array(bags, pa.list_(pa.string() if has_text else pa.int64()))


def arrays(bags):
    return [bag if bag is None else np.array(bag, object) for bag in bags]


HOLDERS = {
    "lists": list,
    "arrays": arrays,
    "pandas": lambda bags: pd.Series(bags, dtype=object),
    "pandas with NaN": lambda bags: pd.Series(arrays(bags), dtype=object).fillna(
        np.nan
    ),
    "pandas on arrow": lambda bags: pd.Series(
        pd.arrays.ArrowExtensionArray(arrow(bags))
    ),
    "polars": lambda bags: pl.from_arrow(arrow(bags)),
    "arrow": arrow,
    "a slice": lambda bags: arrow(bags * 3)[len(bags) : 2 * len(bags)],
    "chunks": lambda bags: pa.chunked_array([arrow(bags)[:1], arrow(bags)[1:]]),
    "scalars": lambda bags: list(arrow(bags)),
    "a dictionary": lambda bags: pa.DictionaryArray.from_arrays(
        pa.array(np.arange(2 * len(bags)) % len(bags)), arrow(bags)
    )[: len(bags)],
}


def one_by_one(read, bags, length):
    """Each value alone, and padding after them."""
    padding = -1 if read is hashed else jpd.pack_ids(None).tolist()
    alone = lambda x: padding if x == -1 else read(x).tolist()
    rows = [list(map(alone, (bag or [])[:length])) for bag in bags]
    return [row + [padding] * (length - len(row)) for row in rows]


def hashed(values, **options):
    return jpd.hash_ids(values, ROWS, field="f", **options)


def packed(values, **options):
    return jpd.pack_ids(values, field="f", **options)


def bags_of(values):
    bag = st.lists(values | st.none(), max_size=5)
    return st.lists(bag | st.none(), min_size=1, max_size=6)


@pytest.mark.parametrize("read", [hashed, packed])
@pytest.mark.parametrize("holder", HOLDERS)
@hypothesis.given(
    bags=bags_of(INTEGERS) | bags_of(st.text("ab7", max_size=3)),
    length=st.integers(1, 6),
)
def test_bags_are_their_values_and_then_padding(holder, read, bags, length):
    held, lengths = HOLDERS[holder](bags), {len(x) for x in bags if x is not None}
    expected = one_by_one(read, bags, length)
    assert read(held, length=length, truncate=True).tolist() == expected
    if max(lengths, default=0) > length:
        with pytest.raises(ValueError, match=rf"length is {length}.*truncate=True"):
            read(held, length=length)
    else:
        assert read(held, length=length).tolist() == expected
    if len(lengths) > 1:
        assert read(held).tolist() == one_by_one(read, bags, max(lengths))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_table_of_list_columns(frame):
    columns = {"a": [[1], [2, 3, 4], None], "b": [[], [5], [6, 7]]}
    expected = np.stack([one_by_one(hashed, x, 4) for x in columns.values()], 1)
    np.testing.assert_array_equal(hashed(frame(columns), length=4), expected)
    np.testing.assert_array_equal(hashed(frame(columns)), expected[..., :3])
    blank = frame({"a": [None] * 3, "b": [None] * 3})
    np.testing.assert_array_equal(
        hashed(blank, length=4), np.full((3, 2, 4), -1), strict=False
    )


@pytest.mark.parametrize("hold", [list, pa.array, pl.Series])
def test_lists_of_bags(hold):
    nested = [[[1, 2, 3], [4]], [], None, [[5], None, []]]
    expected = [one_by_one(hashed, ((x or []) + [[]] * 3)[:3], 2) for x in nested]
    assert hashed(hold(nested), length=2, truncate=True).tolist() == expected


def test_one_bag_an_array_and_a_long_list_that_is_ragged_at_its_end():
    assert hashed([5, 6], length=3).tolist() == one_by_one(hashed, [[5, 6]], 3)[0]
    assert hashed(np.ones((2, 1), int), length=2).tolist() == one_by_one(
        hashed, [[1]] * 2, 2
    )
    many = 40_000
    bags = [None] * many + [[1]] * many + [[1, 2]]
    expected = one_by_one(hashed, [None, [1], [1, 2]], 2)
    assert hashed(bags)[::many].tolist() == expected


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("kind", [int, str])
def test_minus_one_in_a_bag_is_padding(holder, kind):
    hold = lambda *bags: HOLDERS[holder]([list(map(kind, bag)) for bag in bags])
    one = row(1, ROWS, "f")
    assert hashed(hold([1, -1]), length=3).tolist() == [[one, -1, -1]]
    assert hashed(hold([-1, 1], [1]), missing=7).tolist() == [[-1, one], [one, -1]]
    if holder not in ("lists", "arrays", "scalars"):  # A column need not be ragged.
        assert hashed(hold([1, -1])).tolist() == [[one, -1]]
        assert hashed(hold([1, -1], [1, 1])).tolist() == [[one, -1], [one, one]]


@pytest.mark.parametrize(
    "matrix",
    [
        [[1, -1]],
        np.array([[1, -1]]),
        np.array([[1, "-1"]], object),
        pd.DataFrame({"a": [1], "b": ["-1"]}),
        pa.array([[1, -1]], pa.list_(pa.int64(), 2)),
        pl.Series([[1, -1]], dtype=pl.Array(pl.Int64, 2)),
    ],
)
def test_minus_one_in_a_matrix_is_a_value_unless_it_has_a_length(matrix):
    assert hashed(matrix).tolist() == [[row(1, ROWS, "f"), row(-1, ROWS, "f")]]
    assert hashed(matrix, length=2).tolist() == [[row(1, ROWS, "f"), -1]]


@pytest.mark.parametrize("hold", [pd.Series, pl.Series, pa.array])
def test_an_empty_column_has_no_bags(hold):
    for column in (hold([[1, 2], [3]])[:0], hold([])):
        assert hashed(column, length=3).shape == (0, 3)
        assert packed(column, length=3).shape == (0, 3, 2)
        assert hashed(column).shape == (0,)
    assert hashed(hold([1, 2])[:0], length=3).tolist() == [-1, -1, -1]  # an empty bag
    assert hashed([hold([]), hold([1])], length=3).shape == (2, 3)


def test_an_empty_table_keeps_its_columns():
    frame = pd.DataFrame({"a": [], "b": []}, dtype=object)
    for table in (frame, pd.MultiIndex.from_frame(frame)):
        assert hashed(table, length=3).shape == (0, 2, 3)


def test_padding_is_not_a_missing_value():
    assert hashed([[None], []], missing=7).tolist() == [[7], [-1]]


@pytest.mark.parametrize("hold", [list, arrays, arrow])
def test_one_long_bag_is_cut_before_the_others_are_padded(hold):
    bags = [[1]] * 10**4 + [list(range(10**6))]
    assert hashed(hold(bags), length=2, truncate=True).shape == (10**4 + 1, 2)


def test_bad_arguments():
    with pytest.raises(ValueError, match="length must be at least 1, got 0"):
        hashed([[1]], length=0)
    with pytest.raises(ValueError, match="True together with a length"):
        hashed([[1]], truncate=True)
    with pytest.raises(TypeError, match="values must be lists"):
        hashed(7, length=2)
