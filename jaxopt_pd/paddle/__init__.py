"""For porting a run: Paddle's saved tables, and two kernels with their quirks."""

from jaxopt_pd.paddle._loading import load_table
from jaxopt_pd.paddle._quirks import dpsgd, heter_ps
from jaxopt_pd.paddle._saving import save_table

__all__ = ["dpsgd", "heter_ps", "load_table", "save_table"]
