"""For porting a run: Paddle's saved tables, and two kernels with their quirks."""

from jaxopt_pd.paddle._loading import load_table
from jaxopt_pd.paddle._quirks import dpsgd, heter_ps

__all__ = ["dpsgd", "heter_ps", "load_table"]
