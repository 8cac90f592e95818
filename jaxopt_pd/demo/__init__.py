"""Predicting late flights with a factorization machine: `python -m jaxopt_pd.demo`."""

from jaxopt_pd.demo._flights import auc, load_days, load_flights

__all__ = ["auc", "load_days", "load_flights"]
