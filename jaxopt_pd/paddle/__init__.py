"""Two of Paddle's kernels with their quirks, for those who port a run."""

from jaxopt_pd.paddle._quirks import dpsgd, heter_ps

__all__ = ["dpsgd", "heter_ps"]
