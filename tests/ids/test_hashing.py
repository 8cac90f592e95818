import array
import datetime
import subprocess
import sys
import tracemalloc
import uuid
from decimal import Decimal
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_pd as jpd
from tests.ids.formats import row, text_word

ROWS = 2**31 - 2
WORD = 2**64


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
        [1, [1, 2]],
        [1j],
        {1},
    ],
)
def test_what_cannot_be_an_id_is_refused(values):
    with pytest.raises((TypeError, ValueError), match="values"):
        jpd.hash_ids(values, 10)


WIDE = 2**60 + 1
DAY = datetime.date(2020, 1, 2)
AIRPORTS = ["JFK", None, "LGA", None]
BYTES = [b"JFK", None, b"LGA", None]
GRID = [[WIDE, None], [None, None], [3, 4]]
NULL_ROW = [[WIDE, None], None, [3, 4]]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def expect(values, missing=None):
    if isinstance(values, list):
        return [expect(value, missing) for value in values]
    return missing if values is None and missing else row(values, ROWS, "")


def check(held, values):
    for missing in (None, -1):
        rows = jpd.hash_ids(held, ROWS, missing=missing)
        assert rows.dtype == np.int32
        assert rows.tolist() == expect(values, missing)


def check_arrow(column, values):
    """Checks a column in every form that pyarrow and pandas give it."""
    check(column, values)
    check(column[1:], values[1:])
    check(column[:0], [])
    check(pa.chunked_array([column[:1], column[:0], column[1:]]), values)
    check(pa.chunked_array([], column.type), [])
    check(pd.Series(pd.arrays.ArrowExtensionArray(column)), values)
    check(pa.table({"a": column, "b": column}), [[v, v] for v in values])
    check([column, column], [values, values])
    check(list(column), values)
    check(column[0], values[0])


def check_polars(column, values):
    check(column, values)
    check(column[1:], values[1:])
    check(column[:0], [])
    check(pl.concat([column[:1], column[1:]], rechunk=False), values)
    check(pl.DataFrame({"a": column, "b": column}), [[v, v] for v in values])
    check((column, column), [values, values])


def dictionary(codes, entries, dtype=None):
    return pa.DictionaryArray.from_arrays(
        pa.array(codes, pa.uint8()), pa.array(entries, dtype)
    )


def runs(ends, values):
    return pa.RunEndEncodedArray.from_arrays(ends, values)


def masked(values, dtype=None):
    filled = [7 if value is None else value for value in values]
    return np.ma.array(filled, dtype, mask=[value is None for value in values])


def test_a_categorical_keeps_its_nulls_through_parquet(tmp_path):
    pd.DataFrame({"a": pd.Categorical(AIRPORTS)}).to_parquet(tmp_path / "a.parquet")
    column = pq.read_table(tmp_path / "a.parquet")["a"]
    check(column, AIRPORTS)
    check_arrow(column.chunk(0), AIRPORTS)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        *((pa.array(AIRPORTS, t), AIRPORTS) for t in ("string", "large_string")),
        (pa.array(AIRPORTS, pa.string_view()), AIRPORTS),
        *(
            (pa.array(BYTES, t), AIRPORTS)
            for t in (pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(3))
        ),
        (pa.array([b"a\0", None], pa.binary(2)), ["a\0", None]),
        (pa.array([b"0123456789abcdef", None], pa.uuid()), ["0123456789abcdef", None]),
        (pa.array([WIDE, None]), [WIDE, None]),
        (pa.array([True, None, False]), [1, None, 0]),
        (pa.array([2, None, 0], pa.int8()).cast(pa.bool8()), [1, None, 0]),
        *((pa.array([7, None], t), [7, None]) for t in ("f4", "f8")),
        (pa.array([7, None], "f4").cast(pa.float16()), [7, None]),
        (pa.array([Decimal(WIDE), None], pa.decimal128(30, 2)), [WIDE, None]),
        (pa.array([Decimal(WORD - 1), None], pa.decimal256(50)), [WORD - 1, None]),
        (pa.array([Decimal(-7), None], pa.decimal32(5, 1)), [-7, None]),
        (pa.nulls(2), [None, None]),
        (dictionary([0, None, 1, None], ["JFK", "LGA"]), AIRPORTS),
        (dictionary([0, 1, 2, None], ["JFK", None, "LGA"]), AIRPORTS),
        (dictionary([0, 1, 2, None], AIRPORTS[:3], pa.string_view()), AIRPORTS),
        (dictionary([0, 1, None], [WIDE, None]), [WIDE, None, None]),
        (dictionary([0, None, 0], [7.0, 0.5]), [7, None, 7]),
        (dictionary([None, None], [], pa.string()), [None, None]),
        (runs([2, 3, 5], [WIDE, None, 3]), [WIDE, WIDE, None, 3, 3]),
        (runs([1, 2, 3, 4], pa.array(AIRPORTS, pa.string_view())), AIRPORTS),
        (runs([2, 3], dictionary([0, None], ["a"])), ["a", "a", None]),
        (
            pa.UnionArray.from_sparse(
                pa.array([0, 1, 1], pa.int8()),
                [pa.array([WIDE, 0, 0]), pa.array(["", "a", None])],
            ),
            [WIDE, "a", None],
        ),
        *(
            (pa.array(GRID, t(pa.int64())), GRID)
            for t in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)
        ),
        (pa.array(GRID, pa.list_(pa.int64(), 2)), GRID),
        (pa.array([GRID, GRID]), [GRID, GRID]),
        (pa.array([AIRPORTS, AIRPORTS]), [AIRPORTS, AIRPORTS]),
        (pa.array([[], []]), [[], []]),
    ],
    ids=lambda case: str(getattr(case, "type", "")),
)
def test_pyarrow_columns(column, values):
    check_arrow(column, values)


def test_chunks_may_differ_in_their_dictionary():
    chunks = [dictionary([1, None], ["LGA", "JFK"]), dictionary([0, 1], ["LGA", None])]
    check(pa.chunked_array(chunks), AIRPORTS)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_of_every_width_with_nulls(dtype):
    values = [int(np.iinfo(dtype).max), None, int(np.iinfo(dtype).min)]
    name = dtype.replace("u", "U").replace("i", "I")
    check_arrow(pa.array(values, dtype), values)
    check_polars(pl.Series(values, dtype=getattr(pl, name)), values)
    check([pd.array(values, name), masked(values, dtype)], [values, values])


@pytest.mark.parametrize(
    ("held", "dtype", "values"),
    [
        *(
            (AIRPORTS, t, AIRPORTS)
            for t in (pl.String, pl.Categorical, pl.Enum(["LGA", "JFK"]), pl.Object)
        ),
        (BYTES, pl.Binary, AIRPORTS),
        *(
            (values, t, values)
            for values in ([WIDE, None], [WORD - 1, None])
            for t in (pl.Int128, pl.UInt128, pl.Decimal(30, 2))
        ),
        ([True, None, False], pl.Boolean, [1, None, 0]),
        *(([7, None], t, [7, None]) for t in (pl.Float16, pl.Float32, pl.Float64)),
        ([None, None], pl.Null, [None, None]),
        (GRID, pl.List(pl.Int64), GRID),
        (GRID, pl.Array(pl.Int64, 2), GRID),
        ([GRID, GRID], pl.Array(pl.Int64, (3, 2)), [GRID, GRID]),
        ([AIRPORTS] * 2, pl.List(pl.Categorical), [AIRPORTS] * 2),
        ([[], []], pl.List(pl.Int64), [[], []]),
    ],
)
def test_polars_columns(held, dtype, values):
    column = pl.Series(held, dtype=dtype)
    check_polars(column, values)
    check(
        [column, pa.nulls(len(column))],
        [values, np.full_like(values, None, object).tolist()],
    )


def test_a_uuid_has_the_id_of_its_bytes_whoever_holds_it():
    values = [uuid.UUID("123e4567-e89b-12d3-a456-426614174000"), None]
    column = pa.array([values[0].bytes, None], pa.uuid())
    expected = [text_word(values[0].bytes), WORD - 1]
    for held in (
        values,
        np.array(values),
        pd.Series(values),
        pd.Categorical(values),
        pl.Series(values),
        column,
        list(column),
        column.to_pandas(),
        pd.Series(pd.arrays.ArrowExtensionArray(column)),
        pl.from_arrow(column),
    ):
        assert jpd.unpack_ids(jpd.pack_ids(held)).tolist() == expected
        assert jpd.hash_ids(held, ROWS)[0] == jpd.hash_ids(values[0].bytes, ROWS)


POOL = pa.proxy_memory_pool(pa.default_memory_pool())  # It must outlive its buffers.


@pytest.mark.parametrize(
    "hold",
    [
        lambda names: pd.Series(names, dtype="category"),
        lambda names: pd.MultiIndex.from_arrays([names]),
        lambda names: pl.Series(names, dtype=pl.Enum(names[1:])),
        lambda names: pa.array(names).dictionary_encode(),
        lambda names: pa.array(names, pa.string_view()).dictionary_encode(),
    ],
)
def test_a_slice_does_not_read_the_categories_of_its_whole_column(hold):
    names = [None, *(f"user_{i}" for i in range(50_000))]
    held = hold(names)[:3]
    assert jpd.hash_ids(held, ROWS).ravel().tolist() == expect(names[:3])
    default = pa.default_memory_pool()
    pa.set_memory_pool(POOL)
    tracemalloc.start()
    try:
        jpd.hash_ids(held, ROWS)
        peak = tracemalloc.get_traced_memory()[1] + POOL.max_memory()
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(default)
    assert peak < len(names)


def test_a_polars_extension_is_its_storage():
    column = pl.Series([WIDE, None]).ext.to(pl.Extension("user.id", pl.Int64))
    check(column, [WIDE, None])


@pytest.mark.parametrize(
    ("column", "values"),
    [
        (pd.array([WIDE, None], "Int64"), [WIDE, None]),
        (pd.array([True, None], "boolean"), [1, None]),
        (pd.array([7, None], "Float32"), [7, None]),
        (pd.array(AIRPORTS, "string[python]"), AIRPORTS),
        (pd.array(AIRPORTS, "string[pyarrow]"), AIRPORTS),
        (pd.Categorical.from_codes([0, -1], [WIDE]), [WIDE, None]),
        (pd.Categorical.from_codes([0, -1], [7, 0.5]), [7, None]),
        (pd.Categorical([None, None]), [None, None]),
        (pd.arrays.SparseArray(np.uint64([WIDE, 0])), [WIDE, 0]),
        (pd.arrays.SparseArray(np.int64([WIDE]), fill_value=np.nan), [WIDE]),
        (pd.arrays.SparseArray([7, np.nan]), [7, None]),
        (pd.arrays.SparseArray(["a", np.nan]), ["a", None]),
    ],
)
def test_pandas_columns(column, values):
    for held in (column, pd.Series(column), pd.Index(column)):
        check(held, values)
        check(held[:0], [])
    check([column, pa.nulls(len(column))], [values, [None] * len(values)])
    check(pd.DataFrame({"a": column, "b": 1.0}), [[value, 1] for value in values])


@pytest.mark.parametrize(
    "make", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]
)
def test_each_column_of_a_table_keeps_its_type(make):
    data = {"a": [WIDE, -1], "b": [7.0, None], "c": np.uint64([WORD - 1, 0])}
    check(make(data), [[WIDE, 7, WORD - 1], [-1, None, 0]])
    data |= {"d": [True, False], "e": ["JFK", None]}
    values = [[WIDE, 7, WORD - 1, 1, "JFK"], [-1, None, 0, 0, None]]
    check(make(data), values)
    check([make(data)] * 2, [values] * 2)
    assert jpd.hash_ids(make(data)[:0], ROWS).shape == (0, 5)
    assert jpd.hash_ids(make({}), ROWS).shape == (0, 0)


@pytest.mark.parametrize(
    ("held", "values"),
    [
        ([bytearray(b"JFK"), bytearray(b"LGA")], ["JFK", "LGA"]),
        (bytearray(b"JFK"), "JFK"),
        ([memoryview(b"JFK"), pa.py_buffer(b"12")], ["JFK", 12]),
        (
            [memoryview(np.uint8([1, 2])), memoryview(np.int64([3, 4]))],
            [[1, 2], [3, 4]],
        ),
        ([array.array("B", [1, 2]), range(2)], [[1, 2], [0, 1]]),
        ([masked(values) for values in GRID], GRID),
        ([masked(["a", None]), masked([None, 2.0])], [["a", None], [None, 2]]),
        ([np.ma.masked, WIDE], [None, WIDE]),
        (np.array([np.ma.masked, "a"], object), [None, "a"]),
        ([np.array(WIDE), jnp.array(2), pa.scalar(3), np.int8(4)], [WIDE, 2, 3, 4]),
        ([Decimal(WIDE), Decimal("7.00"), Decimal("NaN")], [WIDE, 7, None]),
        (jnp.array([7, np.nan], jnp.bfloat16), [7, None]),
        (jnp.array([7, -1], jnp.int4), [7, -1]),
        ((pl.Series(GRID[0]), pa.array(GRID[1]), pd.Series(GRID[2])), GRID),
        (
            pd.MultiIndex.from_arrays([pd.array([WIDE, None]), ["a", "b"]]),
            [[WIDE, "a"], [None, "b"]],
        ),
        (pd.Series(GRID), GRID),
    ],
)
def test_other_holders(held, values):
    check(held, values)


@pytest.mark.parametrize(
    "held",
    [
        NULL_ROW,
        pd.Series(NULL_ROW),
        pl.Series(NULL_ROW),
        pl.Series(NULL_ROW, dtype=pl.Array(pl.Int64, 2)),
        pa.array(NULL_ROW),
        pa.array(NULL_ROW, pa.list_(pa.int64(), 2)),
        list(pa.array(NULL_ROW)),
    ],
)
def test_a_null_among_lists_is_a_list_of_nulls(held):
    check(held, GRID)


def test_empty_input_keeps_its_shape():
    for held, shape in [
        ([], (0,)),
        ([[], ()], (2, 0)),
        (np.empty((0, 3), str), (0, 3)),
        (pd.DataFrame(index=range(3)), (3, 0)),
        (pl.Series([], dtype=pl.Array(pl.Int64, 3)), (0, 3)),
        (pa.array([], pa.list_(pa.string(), 3)), (0, 3)),
    ]:
        assert jpd.hash_ids(held, ROWS).shape == shape


def test_long_input_is_read_whole():
    values = [None] * 20_000 + [[WIDE + i, f"user_{i:09}"] for i in range(20_000)]
    check(values, [value or [None, None] for value in values])


@pytest.mark.parametrize("make", [list, pd.Series, pl.Series, pa.array])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([None, DAY], "values must be .*2020.*Convert"),
        ([{"a": 1}], "values must be .*'a': 1.*separate columns"),
        ([0.5], "values holds .*0.5.*bucket"),
        ([Decimal("1.5")], "values holds .*1.5.*bucket"),
        ([Decimal(WORD + 1)], f"values must fit .*{WORD + 1}.*hex"),
    ],
)
def test_a_refusal_names_the_value_and_the_fix(make, values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jpd.hash_ids(make(values), ROWS)


@pytest.mark.parametrize(
    ("held", "message"),
    [
        ([Fraction(1, 2)], r"Fraction\(1, 2\)"),
        ([Decimal("Infinity")], "Infinity"),
        (pl.Series([WORD + 1], dtype=pl.Int128), "hex"),
        ([np.array([3], "m8[ns]")], "timedelta"),
        (pl.DataFrame({"a": [DAY], "b": [1]}), "2020"),
        (pa.array(pd.period_range("2020", periods=1, freq="D")), "Period"),
        (pa.array([[(1, 2)]], pa.map_(pa.int8(), pa.int8())), "key"),
        (pd.DataFrame({"a": np.float32([2**24 + 1]), "b": [1]}), "exact"),
        ([pa.scalar(2.0**24, pa.float32())], "exact"),
        ([[1, 2], 3], r"lists of one depth.*\(\) and \(2,\)"),
    ],
)
def test_no_holder_hides_what_cannot_be_an_id(held, message):
    with pytest.raises((TypeError, ValueError), match=f"values.*{message}"):
        jpd.hash_ids(held, ROWS)


def test_a_tracer_is_refused_even_in_a_list():
    for wrap in (lambda x: x, lambda x: [x]):
        with pytest.raises(TypeError, match="outside jit"):
            jax.jit(lambda x, wrap=wrap: jpd.hash_ids(wrap(x), ROWS))(1)


def test_the_advice_for_integers_past_64_bits_works():
    with pytest.raises(ValueError, match=r"hex\(int\(value\)\)"):
        jpd.hash_ids(WORD + 1, ROWS)
    check(str(WORD + 1), 1)
    texts = [hex(value) for value in (1, WORD + 1, -WORD + 1, 2 * WORD + 1)]
    check(texts, texts)
    assert len({*expect(texts), expect(1)}) == 5


def test_a_library_is_imported_only_for_its_own_values():
    program = """
import sys, jaxopt_pd as jpd
jpd.hash_ids([range(2), ["a", None]], 9)
assert not {"pandas", "polars", "pyarrow"} & set(sys.modules)
import polars as pl
jpd.hash_ids(pl.DataFrame({"a": [1, None], "b": ["a", None]}), 9)
assert not {"pandas", "pyarrow"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
