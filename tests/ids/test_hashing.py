import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_pd as jpd

ROWS = 2**31 - 2
WORD = 2**64


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB % WORD
    return x ^ x >> 31


def word(value):
    if value is None:
        return int.from_bytes(b"missing!")
    if re.fullmatch("0|-?[1-9][0-9]{0,19}", str(value)):
        return int(value) % WORD
    data = value.encode("utf-8", "surrogatepass")
    state = mix((len(data) + 0x9E3779B97F4A7C15) % WORD)
    for start in range(0, len(data), 8):
        state = mix(state ^ int.from_bytes(data[start : start + 8], "little"))
    return state


def row(value, num_rows, field):
    """The stored format, as docs/compatibility.md gives it. It must never change."""
    return mix(mix(word(value)) ^ word("field " + field)) % num_rows


VALUES = st.one_of(
    st.none(), st.integers(-(2**63), WORD - 1), st.text(), st.text("-0123456789.")
)


@given(st.lists(VALUES, max_size=40), st.integers(1, ROWS), st.text(max_size=9))
def test_it_follows_the_stored_format(values, num_rows, field):
    rows = jpd.hash_ids(values, num_rows, field=field)
    assert rows.dtype == np.int32
    assert rows.tolist() == [row(value, num_rows, field) for value in values]


def test_rows_are_pinned_for_good():
    values = ["JFK", "", "naïve café, São Paulo", 0, -1, 2**63, "007", None]
    assert jpd.hash_ids(values, 10**9, field="origin").tolist() == [
        629249757,
        442348278,
        642044704,
        660230902,
        393789834,
        963867362,
        273706946,
        312848801,
    ]


@pytest.mark.parametrize(
    "held",
    [
        np.array(["a", "é", None], object),
        [b"a", "é".encode(), np.nan],
        np.ma.array(["a", "é", "x"], mask=[0, 0, 1]),
        *(
            pd.Series(["a", "é", None], dtype=t)
            for t in (object, "string", "category", str)
        ),
    ],
)
def test_strings_however_held(held):
    assert jpd.hash_ids(held, ROWS).tolist() == [
        row(v, ROWS, "") for v in ("a", "é", None)
    ]


@pytest.mark.parametrize(
    "held",
    [
        [7.0, np.int8(-3), pd.NA],
        ["7", "-3", None],
        *(np.array([7, -3, np.nan], t) for t in ("f2", "f4", "f8")),
        *(pd.Series([7, -3, None], dtype=t) for t in ("Int64", "Float32", "category")),
    ],
)
def test_numbers_however_held(held):
    expected = [row(7, ROWS, ""), row(-3, ROWS, ""), -1]
    assert jpd.hash_ids(held, ROWS, missing=-1).tolist() == expected


def test_wide_integers_never_pass_through_floats():
    wide, expected = 2**60 + 1, row(2**60 + 1, ROWS, "")
    nullable = pd.Series([wide, None], dtype="Int64")
    for held in (nullable, nullable.astype("category"), nullable.array, [wide, 1.0]):
        assert jpd.hash_ids(held, ROWS)[0] == expected
    assert jpd.hash_ids(pd.Categorical.from_codes([0, -1], [wide]), ROWS)[0] == expected
    assert jpd.hash_ids(np.array([[wide]], np.uint64), ROWS).tolist() == [[expected]]
    assert jpd.hash_ids(wide, ROWS) == expected


def test_rows_are_evenly_used():
    for values in (np.arange(10**5) << 32, [f"user_{i}" for i in range(10**5)]):
        counts = np.bincount(jpd.hash_ids(values, 1024), minlength=1024)
        assert 0.85 < counts.var() / counts.mean() < 1.15


@pytest.mark.parametrize(
    "values",
    [
        [0.5],
        [2.0**53],
        np.float32([2**24]),
        [np.inf],
        [2**64],
        [[1], [1, 2]],
        [1j],
        {1},
    ],
)
def test_what_cannot_be_an_id_is_refused(values):
    with pytest.raises((TypeError, ValueError), match="values"):
        jpd.hash_ids(values, 10)
