"""The few operations that touch a table or group ids."""

from jaxopt_pd._kernels.repeats import distinct, first_positions
from jaxopt_pd._kernels.sums import sum_by
from jaxopt_pd._kernels.tables import add, put, take

__all__ = ["add", "distinct", "first_positions", "put", "sum_by", "take"]
