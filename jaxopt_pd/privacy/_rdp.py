"""Epsilon from the Renyi divergence of the sampled Gaussian mechanism."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# About what rounding adds to, or takes from, a probability at each step.
ROUNDING = 2.0**-53
# This bounds time and memory, since a whole order is a sum of that many terms.
_MOST_ORDER = 2**16


class Phase(NamedTuple):
    """Steps of the sampled Gaussian mechanism, with one multiplier and one rate."""

    noise: float
    rate: float
    steps: int


def _divergence(order: float, noise: float, rate: float) -> float:
    """One step's Renyi divergence, by section 3.3 of arXiv:1908.10530.

    dp-accounting sums the same series, but logs a warning for each order whose sum
    converges slowly, and rounds a small divergence to 0 or below, which it then takes
    for an epsilon of 0.
    """
    from scipy import special

    if rate == 1:
        return order / (2 * noise**2)
    whole = order == int(order)
    k = np.arange(2.0, order + 1) if whole else np.arange(1000.0)
    rest = order - k
    ways = special.gammaln(order + 1) - special.gammaln([k + 1, rest + 1]).sum(0)
    if whole:
        # The moment's leading 1 stays out of the sum, where it would swamp the rest.
        power = k * (k - 1) / (2 * noise**2)
        chance = ways + k * math.log(rate) + rest * math.log1p(-rate)
        terms = chance + power + np.log(-np.expm1(-power))
        return float(np.logaddexp(0, np.logaddexp.reduce(terms))) / (order - 1)
    split = noise**2 * (math.log1p(-rate) - math.log(rate)) + 0.5
    k = np.stack([k, rest])
    chance = ways + k * math.log(rate) + k[::-1] * math.log1p(-rate)
    tail = special.log_ndtr([[1], [-1]] * (split - k) / noise)
    # The later terms shrink and alternate in sign, so the sum of the sizes is an upper
    # bound wherever it stops.
    terms = chance + k * (k - 1) / (2 * noise**2) + tail
    return (float(np.logaddexp.reduce(terms, None)) + 100 * ROUNDING) / (order - 1)


def epsilon(phases: Sequence[Phase], delta: float) -> float:
    """The epsilon at the best Renyi order."""
    from dp_accounting.rdp import compute_epsilon

    @functools.cache
    def at(order: float) -> float:
        spent = sum(x.steps * _divergence(order, x.noise, x.rate) for x in phases)
        return float(compute_epsilon([order], [spent], delta)[0])

    # Epsilon falls with the order and then rises, often so steeply that any fixed list
    # of orders misses the least.
    best = 2
    while best < _MOST_ORDER and at(2 * best) < at(best):
        best *= 2
    stride = best // 2
    while stride > best // 512 and at(best):
        best = min(best, max(best - stride, 2), best + stride, key=at)
        stride //= 2
    tenths = range(-9, 10) if best <= 11 else [0]
    return min(at(best + tenth / 10) for tenth in tenths)
