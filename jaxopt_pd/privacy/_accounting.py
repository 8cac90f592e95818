"""The privacy of a run, from the dp-accounting package."""

import collections
import importlib
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from jaxopt_pd import _checks
from jaxopt_pd.privacy import _pld, _rdp
from jaxopt_pd.privacy._rdp import Phase

Accountant = Literal["pld", "rdp"]
# The range of one step's privacy loss grows without bound as the noise falls.
LEAST_NOISE = 0.25
# Past so many distinct phases, their settings are rounded. Past the second, refused.
_FEW_PHASES, _MOST_PHASES = 32, 400


def _check_installed() -> None:
    try:
        importlib.import_module("dp_accounting")
    except ImportError as error:
        raise ImportError(
            "Privacy accounting needs the dp-accounting package. Run pip install"
            " dp-accounting, or install jaxopt-pd with its extra [privacy]."
        ) from error


def epsilon(
    noise_multiplier: float | Sequence[float],
    *,
    sampling_rate: float | Sequence[float],
    steps: int | Sequence[int],
    delta: float,
    accountant: Accountant = "pld",
) -> float:
    """The epsilon that `steps` steps of `privatize`, `dpsgd` or `lazy_dpsgd` spend.

    For a run in phases, the multiplier, the rate and the steps may be sequences of one
    length. A single number among them holds for each phase, so a schedule of noise is a
    multiplier for each step, with `steps=1`. Past 32 distinct phases, multipliers are
    rounded down and rates up by at most 1 %, and at most 400 may remain.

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
        noise is below 1 and the sampling rate below 1e-5. Below a delta of 1e-15 it is
        that of `"rdp"`.

    Examples:
        >>> run = dict(sampling_rate=256 / 60000, steps=14063, delta=1e-5)
        >>> round(jpd.privacy.epsilon(1.1, **run, accountant="rdp"), 3)
        2.597
        >>> run = dict(sampling_rate=0.01, steps=[500, 500], delta=1e-5)
        >>> round(jpd.privacy.epsilon([2.0, 1.0], **run, accountant="rdp"), 3)
        1.712
    """
    given = noise_multiplier, sampling_rate, steps
    lengths = {np.shape(x)[0] for x in given if np.ndim(x)}
    if len(lengths) > 1:
        raise ValueError(
            "noise_multiplier, sampling_rate and steps must be numbers, or sequences of"
            f" one length, got the lengths {sorted(lengths)}."
        )
    columns = (_for_each_phase(x, max(lengths, default=1)) for x in given)
    return spend(map(_checked_phase, *columns), delta, accountant)


def _for_each_phase(value: Any, count: int) -> Sequence[Any]:
    if isinstance(value, Sequence):
        return value
    return np.asarray(value).tolist() if np.ndim(value) else [value] * count


def _checked_phase(noise: float, rate: float, steps: int) -> Phase:
    _checks.number("noise_multiplier", noise, at_least=0)
    _checks.number("sampling_rate", rate, above=0, at_most=1)
    return Phase(float(noise), float(rate), _checks.integer("steps", steps, 0))


def _merged(phases: Iterable[Phase]) -> list[Phase]:
    """The order of steps does not matter."""
    steps: dict[tuple[float, float], int] = collections.defaultdict(int)
    for phase in phases:
        steps[phase.noise, phase.rate] += phase.steps
    return [Phase(*settings, count) for settings, count in steps.items() if count]


def _few(phases: list[Phase]) -> list[Phase]:
    """Rounds toward the least noise and the highest rate, which can only spend more."""
    if len(phases) <= _FEW_PHASES:
        return phases
    least, highest = min(x.noise for x in phases), max(x.rate for x in phases)

    def rounded(ratio: float) -> float:
        return 1.01 ** math.floor(math.log(ratio, 1.01))

    phases = _merged(
        Phase(least * rounded(noise / least), highest / rounded(highest / rate), steps)
        for noise, rate, steps in phases
    )
    if len(phases) > _MOST_PHASES:
        raise ValueError(
            f"A run may have {_MOST_PHASES} phases that differ by more than 1 %, got"
            f" {len(phases)}. Change the multiplier or the rate less often."
        )
    return phases


def spend(phases: Iterable[Phase], delta: float, accountant: Accountant) -> float:
    # Beyond these limits, the square of the noise leaves the range of a float.
    phases = _merged(x._replace(noise=min(x.noise, 1e100)) for x in phases)
    _checks.number("delta", delta, above=0, below=1)
    if accountant not in ("pld", "rdp"):
        raise ValueError(f'accountant must be "pld" or "rdp", got {accountant!r}.')
    _check_installed()
    if not phases:
        return 0.0
    least = min(phase.noise for phase in phases)
    if accountant == "pld" and 0 < least < LEAST_NOISE:
        raise ValueError(
            f'noise_multiplier must be at least {LEAST_NOISE} for accountant="pld",'
            f' got {least}. Use accountant="rdp".'
        )
    if least < 1e-100:
        return math.inf
    account = _pld.epsilon if accountant == "pld" else _rdp.epsilon
    return account(_few(phases), float(delta))
