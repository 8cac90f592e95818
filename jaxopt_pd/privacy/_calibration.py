"""What a plan asks for, and the noise that it takes."""

import dataclasses
import functools
import math
from collections.abc import Callable

from jaxopt_pd import _checks
from jaxopt_pd.privacy import _accounting
from jaxopt_pd.privacy._rdp import Phase

_MOST_NOISE = 1e6
# With a selection, this share of delta is the chance that an id of one unit is kept.
THRESHOLD_SHARE = 0.2


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `privacy.plan`."""

    num_examples: int
    expected_batch_size: float
    steps: int
    epsilon: float
    delta: float
    accountant: _accounting.Accountant
    selection: float

    def __post_init__(self) -> None:
        units = _checks.integer("num_examples", self.num_examples, 1, 2**31 - 1)
        _checks.integer("steps", self.steps, 1, 2**31 - 2)
        size = self.expected_batch_size
        _checks.number("expected_batch_size", size, above=0, at_most=units)
        _checks.number("epsilon", self.epsilon, above=0)
        _checks.number("delta", self.delta, above=0)
        _checks.number("selection", self.selection, at_least=0, below=1)
        if self.delta >= 1 / units:
            raise ValueError(
                f"delta must be below 1 / num_examples, {1 / units:.3g}, got"
                f" {self.delta}, which allows a run to publish some examples whole."
                f" Take {0.1 / units:.0e} or less."
            )

    @property
    def name(self) -> str:
        """Checkpoints hold it, so it never changes."""
        names = "num_examples expected_batch_size steps epsilon delta selection".split()
        return ",".join(f"{name}={getattr(self, name):.12g}" for name in names)

    @property
    def selection_multiplier(self) -> float:
        if not self.selection:
            return math.inf
        return _for_one_draw(float(self.selection * self.epsilon), float(self.delta))

    def spend(self, noise_multiplier: float, steps: int) -> float:
        """The epsilon of so many steps, and of the selection."""
        rate, delta = self.expected_batch_size / self.num_examples, float(self.delta)
        phases = [Phase(float(noise_multiplier), float(rate), int(steps))]
        if self.selection:
            phases.append(Phase(self.selection_multiplier, 1, 1))
            delta *= 1 - THRESHOLD_SHARE
        return _spend(tuple(phases), delta, self.accountant)

    def least_noise(self) -> float:
        return _calibrate(self.epsilon, lambda noise: self.spend(noise, self.steps))

    def check_noise(self, noise_multiplier: float) -> None:
        _checks.number("noise_multiplier", noise_multiplier, at_least=0)
        if (spent := self.spend(noise_multiplier, self.steps)) > self.epsilon:
            raise ValueError(
                f"noise_multiplier={noise_multiplier} spends an epsilon of {spent:.4g},"
                f" and the plan states {self.epsilon}. Call privacy.plan, which finds"
                " the noise for these settings."
            )


# Accounting takes up to seconds, and a plan checks again what its search has found.
_spend = functools.lru_cache(256)(_accounting.spend)


@functools.lru_cache(256)
def _for_one_draw(epsilon: float, delta: float) -> float:
    return _calibrate(
        epsilon, lambda noise: _accounting.spend([Phase(noise, 1, 1)], delta, "pld")
    )


def _calibrate(target: float, spend: Callable[[float], float]) -> float:
    """The least noise multiplier, to a thousandth, that spends at most `target`."""
    from scipy import optimize

    tried: dict[float, float] = {}

    def excess(noise: float) -> float:
        if noise not in tried:
            tried[noise] = spend(noise) - float(target)
        return tried[noise]

    high = next((n for n in (16.0, 1024.0, _MOST_NOISE) if excess(n) <= 0), None)
    if high is None:
        raise ValueError(
            f"No noise reaches epsilon={target} at this delta with this accountant."
            " Raise epsilon or delta."
        )
    # Halving from above keeps clear of small noise, which is slow to account for.
    while excess(high / 2) <= 0:
        high /= 2
        if high <= _accounting.LEAST_NOISE:
            return high
    # dp-accounting's own search fixes the grid before it knows the noise.
    optimize.brentq(excess, high / 2, high, xtol=high / 2000)
    # The root may lie on either side, so the answer is a noise that was checked.
    return min(noise for noise, over in tried.items() if over <= 0)
