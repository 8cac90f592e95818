"""The few operations that touch a table or group ids. All others are built on them."""

from jaxopt_pd._kernels.chunks import in_chunks, in_whole_chunks, is_worth_chunks
from jaxopt_pd._kernels.pooling import pool, pool_from, pool_p
from jaxopt_pd._kernels.repeats import compact, distinct, first_positions
from jaxopt_pd._kernels.sums import Pooled, add_pooled, merge_pooled, sum_by
from jaxopt_pd._kernels.tables import add, put, take

__all__ = [
    "Pooled",
    "add",
    "add_pooled",
    "compact",
    "distinct",
    "first_positions",
    "in_chunks",
    "in_whole_chunks",
    "is_worth_chunks",
    "merge_pooled",
    "pool",
    "pool_from",
    "pool_p",
    "put",
    "sum_by",
    "take",
]
