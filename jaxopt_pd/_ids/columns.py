"""Columns of pandas, polars and pyarrow as NumPy arrays that hold the same values.

The libraries' own conversions pass integers with nulls through floats, and may fill a
null with another value. Here a null becomes a masked entry, None or NaN.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxopt_pd._ids import refusals

if TYPE_CHECKING:
    import polars as pl
    import pyarrow as pa
    from pandas.api.extensions import ExtensionArray


@dataclasses.dataclass(frozen=True)
class Lists:
    """A column of lists, each a run of `values`.

    Attributes:
        lengths: -1 for a null.
        size: The length of every list, if the column's type fixes it.
    """

    values: Column
    starts: np.ndarray
    lengths: np.ndarray
    size: int | None = None

    @classmethod
    def of(
        cls, values: Column, lengths: np.ndarray, absent: np.ndarray, size: int | None
    ) -> Lists:
        """From the values and the lengths of those that are not `absent`."""
        every = np.zeros(len(absent), int)
        every[~absent] = lengths
        return cls(values, every.cumsum() - every, np.where(absent, -1, every), size)

    def __len__(self) -> int:
        return len(self.lengths)


Column = np.ndarray | Lists


def reader(kind: type) -> Callable[[Any], object]:
    """The function that takes a holder of this type to an array or a scalar."""
    if _is(kind, "pandas", "Series", "Index"):
        return lambda column: _pandas(column.array)
    if _is(kind, "pandas.api.extensions", "ExtensionArray"):
        return _pandas
    if _is(kind, "polars", "Series"):
        return _polars
    if _is(kind, "pyarrow", "Array", "ChunkedArray"):
        return _arrow
    if _is(kind, "pyarrow", "Scalar"):
        return _arrow_scalar
    if _is(kind, "pyarrow", "Buffer"):
        return bytes
    return _other


def of_table(table: Any) -> list[object] | np.ndarray:
    """The columns of a table, apart unless one dtype holds them all unchanged."""
    if _is(type(table), "pandas", "MultiIndex"):
        levels = zip(table.levels, table.codes, strict=True)
        return [_pandas_categories(level.array, codes) for level, codes in levels]
    if _is(type(table), "pandas", "DataFrame"):
        dtypes = set(table.dtypes)
        if len(dtypes) == 1 and isinstance(dtypes.pop(), np.dtype):
            return table.to_numpy().T
        columns = [column for _, column in table.items()]
    elif _is(type(table), "polars", "DataFrame"):
        columns = table.get_columns()
    else:
        columns = table.columns
    return columns or np.empty((0, len(table)))


def is_table(kind: type) -> bool:
    return (
        _is(kind, "pandas", "DataFrame", "MultiIndex")
        or _is(kind, "polars", "DataFrame")
        or _is(kind, "pyarrow", "Table", "RecordBatch")
    )


def is_empty_and_untyped(column: Any) -> bool:
    """Whether this is a column with neither values nor a type to say what it holds."""
    kind = type(column)
    if _is(kind, "pyarrow", "Array", "ChunkedArray"):
        return not len(column) and str(column.type) == "null"
    if _is(kind, "polars", "Series"):
        return not len(column) and str(column.dtype) in ("Null", "Object")
    if _is(kind, "pandas", "Series", "Index") and not is_table(kind):
        return not len(column) and str(column.dtype) in ("null[pyarrow]", "object")
    return False


def _is(kind: type, library: str, *classes: str) -> bool:
    """Imports nothing, since no value comes from a library that is not loaded."""
    module = sys.modules.get(library)
    return any(issubclass(kind, getattr(module, name, ())) for name in classes)


def _pandas(column: ExtensionArray) -> Column:
    import pandas as pd

    if isinstance(column, pd.Categorical):
        return _pandas_categories(column.categories.array, column.codes)
    if isinstance(column, pd.arrays.ArrowExtensionArray):
        return _arrow(column.__arrow_array__())
    if isinstance(column, pd.arrays.IntegerArray | pd.arrays.BooleanArray):
        dtype = np.dtype(column.dtype.type)
        return _mask(column.to_numpy(dtype, na_value=dtype.type(0)), column.isna())
    if isinstance(column, pd.arrays.SparseArray):
        stored = column.sp_index.to_int_index().indices
        absent = np.full(len(column), pd.isna(column.fill_value))
        fill = 0 if absent.any() else column.fill_value
        values = np.full(len(column), fill, column.sp_values.dtype)
        values[stored], absent[stored] = column.sp_values, False
        return _mask(values, absent)
    return np.asarray(column)


def _pandas_categories(categories: ExtensionArray, codes: np.ndarray) -> Column:
    if len(codes) < len(categories):  # A slice keeps those of the whole column.
        categories = categories.take(np.maximum(codes, 0))
        codes = np.where(codes < 0, -1, np.arange(len(codes)))
    return _decode(_pandas(categories), codes)


def _polars(column: pl.Series) -> Column:
    import polars as pl

    dtype = column.dtype
    if isinstance(dtype, pl.List | pl.Array):
        lists = column.drop_nulls() if column.has_nulls() else column
        size = dtype.size if isinstance(dtype, pl.Array) else None
        lengths = (lists.list if size is None else lists.arr).len()
        flat = _polars(lists.filter(lengths > 0).explode())  # [] explodes to a null.
        return Lists.of(flat, lengths.to_numpy(), column.is_null().to_numpy(), size)
    if dtype.is_decimal() or type(dtype).__name__ in ("Int128", "UInt128"):
        # NumPy has no such type, and Python's numbers are slow.
        narrow = column.cast(pl.Int64, strict=False)
        fits = narrow.cast(dtype, strict=False).equals(column)
        return _polars(narrow) if fits else np.array(column.to_list(), object)
    if column.has_nulls() and (dtype.is_integer() or dtype == pl.Boolean):
        filled = column.fill_null(strategy="zero")
        return _mask(filled.to_numpy(), column.is_null().to_numpy())
    if isinstance(dtype, getattr(pl, "BaseExtension", ())):
        return _polars(column.ext.storage())
    if dtype.is_nested():  # Polars would spread a struct over columns.
        return np.array(column.to_list(), object)
    return column.to_numpy()


def _arrow(column: pa.Array | pa.ChunkedArray) -> Column:
    import pyarrow as pa

    dtype, types = column.type, pa.types
    if types.is_integer(dtype) or types.is_boolean(dtype):
        if not column.null_count:
            return np.asarray(column)
        filled = column.fill_null(False if types.is_boolean(dtype) else 0)
        return _mask(np.asarray(filled), np.asarray(column.is_null()))
    if types.is_null(dtype):
        return np.full(len(column), np.nan)
    if types.is_floating(dtype) or _is_text(dtype):
        return np.asarray(column)
    if types.is_decimal(dtype):
        with contextlib.suppress(pa.ArrowInvalid):
            return _arrow(column.cast(pa.int64()))
    if hasattr(dtype, "value_field") and not types.is_map(dtype):
        compute: Any = importlib.import_module("pyarrow.compute")
        lengths = np.asarray(compute.list_value_length(column).drop_null())
        size = dtype.list_size if types.is_fixed_size_list(dtype) else None
        flat = _arrow(compute.list_flatten(column))
        return Lists.of(flat, lengths, np.asarray(column.is_null()), size)
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    if types.is_dictionary(dtype):
        return _arrow_dictionary(chunks, dtype.value_type)
    if types.is_run_end_encoded(dtype):
        return _arrow_runs(chunks, dtype.value_type)
    if _is_its_storage(dtype):
        return _arrow(pa.chunked_array([c.storage for c in chunks], dtype.storage_type))
    return np.fromiter(map(_arrow_scalar, column), object, len(column))


def _arrow_dictionary(chunks: list[pa.Array], dtype: pa.DataType) -> Column:
    import pyarrow as pa

    if len(chunks) == 1 and len(chunks[0].dictionary) < len(chunks[0]):
        indices = chunks[0].indices.cast(pa.int64())
        codes = indices.fill_null(-1) if indices.null_count else indices
        return _decode(_arrow(chunks[0].dictionary), np.asarray(codes))
    if dtype in (pa.string_view(), pa.binary_view()):
        taken = list(map(_arrow_views, chunks))
        return _arrow(pa.chunked_array(taken, pa.large_binary()))
    taken = [chunk.dictionary.take(chunk.indices) for chunk in chunks]
    return _arrow(pa.chunked_array(taken, dtype))


def _arrow_views(chunk: pa.Array) -> pa.Array:
    """Decodes a dictionary of views, which Arrow cannot index."""
    import pyarrow as pa

    # Arrow casts an entry some hundred times faster than Python reads one.
    if len(chunk.dictionary) > 256 * len(chunk):
        return pa.array(chunk.to_pylist(), pa.large_binary())
    return chunk.dictionary.cast(pa.large_binary()).take(chunk.indices)


def _arrow_runs(chunks: list[pa.Array], dtype: pa.DataType) -> Column:
    import pyarrow as pa

    values, repeats = [], [np.empty(0, int)]
    for chunk in chunks:
        # A slice keeps the runs of the whole array.
        runs = chunk.find_physical_offset(), chunk.find_physical_length()
        ends = np.asarray(chunk.run_ends.slice(*runs)) - chunk.offset
        repeats.append(np.diff(np.minimum(ends, len(chunk)), prepend=0))
        values.append(chunk.values.slice(*runs))
    runs = _arrow(pa.chunked_array(values, dtype))
    return _decode(runs, np.arange(len(runs)).repeat(np.concatenate(repeats)))


def _arrow_scalar(scalar: pa.Scalar) -> object:
    import pyarrow as pa

    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.ListScalar):
        return _arrow(scalar.values)
    if isinstance(scalar, pa.HalfFloatScalar | pa.FloatScalar):
        return np.dtype(f"f{scalar.type.byte_width}").type(scalar.as_py())
    if getattr(scalar.type, "extension_name", None) == "pandas.period":
        raise refusals.not_an_id(scalar.type)  # Arrow would give it as an integer.
    encoded = pa.DictionaryScalar, pa.RunEndEncodedScalar, pa.UnionScalar
    if isinstance(scalar, encoded) or _is_its_storage(scalar.type):
        return _arrow_scalar(scalar.value)
    return scalar.as_py()


def _is_text(dtype: pa.DataType) -> bool:
    names = "string", "binary", "large_string", "large_binary", "fixed_size_binary"
    return str(dtype).partition("[")[0].removesuffix("_view") in names


def _is_its_storage(dtype: pa.DataType) -> bool:
    """Whether this is an extension type, such as a UUID, that only labels its data."""
    name = getattr(dtype, "extension_name", None)
    return name not in (None, "arrow.bool8", "pandas.period")


def _other(holder: Any) -> np.ndarray:
    if hasattr(holder, "__array__"):
        array = np.asarray(holder)
        # Libraries that imitate pandas also turn nullable integers into floats.
        was_cast = not isinstance(getattr(holder, "dtype", None), np.dtype)
        if array.dtype == np.float64 and was_cast and hasattr(holder, "astype"):
            return np.asarray(holder.astype(object))
        return array
    array = np.array(holder, object)
    if isinstance(holder, Mapping) or (not array.ndim and array.item() is holder):
        raise refusals.not_an_id(holder)
    return array


def _decode(dictionary: Column, codes: np.ndarray) -> Column:
    """The entries of a dictionary, where the code -1 is a null."""
    if not len(dictionary):
        return np.full(len(codes), np.nan)
    if isinstance(dictionary, Lists):
        starts, lengths = dictionary.starts[codes], dictionary.lengths[codes]
        lengths = np.where(codes < 0, -1, lengths)
        return dataclasses.replace(dictionary, starts=starts, lengths=lengths)
    return _mask(dictionary.take(codes, 0), codes < 0)


def _mask(values: np.ndarray, absent: np.ndarray) -> np.ndarray:
    """Masks the rows that are `absent`, besides what is masked already."""
    if not absent.any():
        return values
    absent = absent.reshape(-1, *[1] * (values.ndim - 1))
    return np.ma.array(values, mask=np.ma.getmaskarray(values) | absent)
