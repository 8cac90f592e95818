"""The few operations that touch a table or group ids. All others are built on them."""

from jaxopt_pd._kernels.chunks import in_chunks, in_whole_chunks, is_worth_chunks
from jaxopt_pd._kernels.operation import RowFunction, row_function_of, stand_in_for
from jaxopt_pd._kernels.pooled import Pooled, add_merged, add_pooled, merge_pooled
from jaxopt_pd._kernels.pooling import pool, pool_at_once, pool_from, pool_p
from jaxopt_pd._kernels.repeats import (
    Repeats,
    compact,
    find_repeats,
    find_repeats_in_each,
    if_aligned,
    running_count,
)
from jaxopt_pd._kernels.sums import max_by, sum_by, sum_repeats
from jaxopt_pd._kernels.tables import add, fetch, look_up, put, put_distinct, take

__all__ = [
    "Pooled",
    "Repeats",
    "RowFunction",
    "add",
    "add_merged",
    "add_pooled",
    "compact",
    "fetch",
    "find_repeats",
    "find_repeats_in_each",
    "if_aligned",
    "in_chunks",
    "in_whole_chunks",
    "is_worth_chunks",
    "look_up",
    "max_by",
    "merge_pooled",
    "pool",
    "pool_at_once",
    "pool_from",
    "pool_p",
    "put",
    "put_distinct",
    "row_function_of",
    "running_count",
    "stand_in_for",
    "sum_by",
    "sum_repeats",
    "take",
]
