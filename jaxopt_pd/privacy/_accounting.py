"""The privacy of a run, from the dp-accounting package."""

import functools
import importlib
import math
from typing import Literal

from jaxopt_pd import _checks
from jaxopt_pd.privacy import _pld, _rdp

Accountant = Literal["pld", "rdp"]
# The range of one step's privacy loss grows without bound as the noise falls.
_LEAST_NOISE = 0.25
_MOST_NOISE = 1e6


def _check_installed() -> None:
    try:
        importlib.import_module("dp_accounting")
    except ImportError as error:
        raise ImportError(
            "Privacy accounting needs the dp-accounting package. Run pip install"
            " dp-accounting, or install jaxopt-pd with its extra [privacy]."
        ) from error


def epsilon(
    noise_multiplier: float,
    *,
    sampling_rate: float,
    steps: int,
    delta: float,
    accountant: Accountant = "pld",
) -> float:
    """The epsilon that `steps` steps of `privatize`, `dpsgd` or `lazy_dpsgd` spend.

    Guarantee:
        The run is (epsilon, delta)-private for adding or removing one example. That
        holds for Poisson batches (`Plan.batches`) and not for shuffled epochs, and on
        the conditions that `privatize` lists.

    Args:
        noise_multiplier: The deviation of the noise over the clip. 0 gives infinity.
            `"pld"` needs at least 0.25.
        sampling_rate: The chance of each example to be in a batch.
        steps: The number of updates.
        delta: Above 0, and well below one over the number of examples.
        accountant: `"pld"` is tighter; `"rdp"` is faster.

    Returns:
        An upper bound on epsilon. With `"pld"` it is within about 1 % of the least
        one. It may be looser where epsilon is below about `1e-9 * steps`, or where the
        noise is below 1 and the sampling rate below 1e-5.

    Examples:
        >>> run = dict(sampling_rate=256 / 60000, steps=14063, delta=1e-5)
        >>> round(jpd.privacy.epsilon(1.1, **run, accountant="rdp"), 3)
        2.597
    """
    _checks.number("noise_multiplier", noise_multiplier, at_least=0)
    _checks.number("sampling_rate", sampling_rate, above=0, at_most=1)
    _checks.number("delta", delta, above=0, below=1)
    steps = _checks.integer("steps", steps, 0)
    if accountant not in ("pld", "rdp"):
        raise ValueError(f'accountant must be "pld" or "rdp", got {accountant!r}.')
    _check_installed()
    if steps == 0 or noise_multiplier == 0:
        return math.inf if steps else 0.0
    if accountant == "pld" and noise_multiplier < _LEAST_NOISE:
        raise ValueError(
            f'noise_multiplier must be at least {_LEAST_NOISE} for accountant="pld",'
            f' got {noise_multiplier}. Use accountant="rdp".'
        )
    # Beyond these limits, the square of the noise leaves the range of a float.
    if noise_multiplier < 1e-100:
        return math.inf
    noise = min(float(noise_multiplier), 1e100)
    account = _pld.epsilon if accountant == "pld" else _rdp.epsilon
    return account(noise, float(sampling_rate), steps, float(delta))


def calibrate(
    target: float,
    accountant: Accountant,
    sampling_rate: float,
    steps: int,
    delta: float,
) -> float:
    """The least noise multiplier, to a thousandth, that spends at most `target`."""
    from scipy import optimize

    spend = functools.partial(
        epsilon,
        sampling_rate=sampling_rate,
        steps=steps,
        delta=delta,
        accountant=accountant,
    )
    tried: dict[float, float] = {}

    def excess(noise: float) -> float:
        if noise not in tried:
            tried[noise] = spend(noise) - float(target)
        return tried[noise]

    high = next((n for n in (16.0, 1024.0, _MOST_NOISE) if excess(n) <= 0), None)
    if high is None:
        raise ValueError(
            f"No noise reaches epsilon={target} at delta={delta} with the {accountant}"
            " accountant. Raise epsilon or delta."
        )
    # Halving from above keeps clear of small noise, which is slow to account for.
    while excess(high / 2) <= 0:
        high /= 2
        if high <= _LEAST_NOISE:
            return high
    # dp-accounting's own search fixes the grid before it knows the noise.
    optimize.brentq(excess, high / 2, high, xtol=high / 2000)
    # The root may lie on either side, so the answer is a noise that was checked.
    return min(noise for noise, over in tried.items() if over <= 0)
