"""The data of a run, from which each batch takes its rows."""

from typing import Any

import jax
import numpy as np
from jax.tree_util import KeyPath, keystr


def checked(data: object, length: int) -> Any:
    """A tree of arrays, each with `length` rows. None stays None."""

    def convert(path: KeyPath, leaf: Any) -> object:
        name = f"data{keystr(path)}"
        labels = getattr(leaf, "column_names", getattr(leaf, "columns", None))
        if labels is None:
            return _array(name, leaf, length)
        columns = {x: _array(f"{name}[{x!r}]", leaf[x], length) for x in labels}
        # One matrix has one dtype, and a float would round ids.
        is_matrix = len({column.dtype for column in columns.values()}) == 1
        return np.column_stack(list(columns.values())) if is_matrix else columns

    return jax.tree.map_with_path(convert, data)


def _array(name: str, leaf: Any, length: int) -> jax.Array | np.ndarray:
    # A column of pandas would be indexed by its labels.
    array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
    if array.shape[:1] != (length,):
        raise ValueError(
            f"{name} must be an array with a row for each of {length} examples, got"
            f" shape {array.shape}. Plan for the data's length or, if the plan counts"
            " users, call plan.user_batches."
        )
    declared = getattr(leaf, "dtype", getattr(leaf, "type", None))
    declared = getattr(getattr(declared, "categories", None), "dtype", declared)
    if array.dtype.kind == "f" and "int" in str(declared).lower():
        raise ValueError(
            f"{name} must have no missing values, got some among its {declared}, which"
            " would turn it into floats and round it. Fill them, as with -1 for ids."
        )
    return array


def check_aligned(users: Any, data: object) -> None:
    """Rows are paired by position, where a user of pandas may expect their labels."""
    if not hasattr(users, "iloc"):
        return
    for path, leaf in jax.tree.leaves_with_path(data):
        if hasattr(leaf, "iloc") and not leaf.index.equals(users.index):
            raise ValueError(
                f"users and data{keystr(path)} must have the same index, got two that"
                " differ, so examples might be clipped with the wrong user. Take both"
                " from one DataFrame, or pass users.to_numpy() if their order agrees."
            )


def rows(data: Any, index: np.ndarray) -> Any:
    """Without data, the index stands for them."""
    return index if data is None else jax.tree.map(lambda x: x[index], data)
