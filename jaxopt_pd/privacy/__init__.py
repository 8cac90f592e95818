"""Differential privacy: accounting, sampling, batches in pieces and deferred noise."""

from jaxopt_pd.privacy._accounting import epsilon
from jaxopt_pd.privacy._clipping import clipped_sum
from jaxopt_pd.privacy._deferred import defer, release
from jaxopt_pd.privacy._keys import insecure_key, secret_key
from jaxopt_pd.privacy._plan import Plan, plan

__all__ = [
    "Plan",
    "clipped_sum",
    "defer",
    "epsilon",
    "insecure_key",
    "plan",
    "release",
    "secret_key",
]
