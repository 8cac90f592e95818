"""The few operations that touch a table or group ids. All others are built on them."""

from jaxopt_pd._kernels.bag_gradients import Pooled, add_terms
from jaxopt_pd._kernels.blocks import Formula, Plus, Updated, Write
from jaxopt_pd._kernels.chunks import is_worth_chunks
from jaxopt_pd._kernels.compiled.derived import each as compiled_for_each_row
from jaxopt_pd._kernels.embedding_bag import (
    bag_of_each,
    pool,
    pool_at_once,
    pool_from,
    pool_p,
)
from jaxopt_pd._kernels.operation import (
    Operation,
    RowFunction,
    row_function_of,
    stand_in_for,
)
from jaxopt_pd._kernels.repeats import (
    Repeats,
    compact,
    find_repeats,
    find_repeats_in_each,
    if_aligned,
    running_count,
)
from jaxopt_pd._kernels.routing import operations as routed
from jaxopt_pd._kernels.routing.rounds import exchange
from jaxopt_pd._kernels.routing.route import Route
from jaxopt_pd._kernels.row_update import update_rows
from jaxopt_pd._kernels.sums import max_by, sum_by, sum_repeats
from jaxopt_pd._kernels.tables import (
    add,
    add_distinct,
    gather,
    put,
    put_distinct,
    put_many,
    read,
    to_host,
)

__all__ = [
    "Formula",
    "Operation",
    "Plus",
    "Pooled",
    "Repeats",
    "Route",
    "RowFunction",
    "Updated",
    "Write",
    "add",
    "add_distinct",
    "add_terms",
    "bag_of_each",
    "compact",
    "compiled_for_each_row",
    "exchange",
    "find_repeats",
    "find_repeats_in_each",
    "gather",
    "if_aligned",
    "is_worth_chunks",
    "max_by",
    "pool",
    "pool_at_once",
    "pool_from",
    "pool_p",
    "put",
    "put_distinct",
    "put_many",
    "read",
    "routed",
    "row_function_of",
    "running_count",
    "stand_in_for",
    "sum_by",
    "sum_repeats",
    "to_host",
    "update_rows",
]
