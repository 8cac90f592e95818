"""Epsilon from the privacy loss distribution of the sampled Gaussian mechanism."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from jaxopt_pd.privacy import _rdp
from jaxopt_pd.privacy._rdp import ROUNDING, Phase

if TYPE_CHECKING:
    from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

# dp-accounting's default grid, which suits the commonest runs.
_USUAL_INTERVAL = 1e-4
# The points of one step's grid, which bound time and memory.
_MOST_POINTS = 80_000


def _spread(noise: float, rate: float) -> float:
    """The deviation of one step's privacy loss."""
    z = np.linspace(-10, 10, 401)
    density = np.exp(-(z**2) / 2)
    weights = np.outer([1 - rate, rate], density / density.sum())
    loss = np.log1p(rate * np.expm1(z / noise + np.array([[-0.5], [0.5]]) / noise**2))
    return math.sqrt(np.sum(weights * (loss - np.sum(weights * loss)) ** 2))


def _intervals(spread: float, width: float, steps: int, points: int) -> set[float]:
    """The grids to try for a step's loss of this deviation and range."""
    run_spread = spread * math.sqrt(steps)
    # A grid adds interval**2 / 6 to a step's variance: 0.2 % at a tenth of the spread.
    # A finer one is taken where it is cheap, down to a hundredth.
    fine = min(spread / 10, max(_USUAL_INTERVAL, spread / 100, run_spread / 4e3))
    fine = max(fine, width / points, run_spread / 4e4, 1e-12)
    # Each point's mass is off by ROUNDING / interval, and dp-accounting lifts negative
    # masses to 0. That is sound, but near this interval the surplus starts to grow
    # exponentially with the steps, and a coarser grid may be the tighter one.
    edge = math.sqrt(steps * ROUNDING * min(width, run_spread))
    return {max(fine, factor * edge) for factor in (0.3, 1.5)}


def _cut(phases: Sequence[Phase], delta: float) -> float:
    """The tail that is cut counts as an infinite loss, and takes 1e-5 of delta."""
    return min(math.log(1e-5 * delta / sum(x.steps * x.rate for x in phases)), -15)


def _width(phase: Phase, cut: float) -> float:
    """The range of one step's privacy loss."""
    from dp_accounting.pld import privacy_loss_mechanism

    losses = privacy_loss_mechanism.GaussianPrivacyLoss(
        phase.noise, sampling_prob=phase.rate, log_mass_truncation_bound=cut
    ).connect_dots_bounds()
    assert losses.epsilon_upper is not None and losses.epsilon_lower is not None
    return losses.epsilon_upper - losses.epsilon_lower


def _distribution(
    phase: Phase, interval: float, cut: float, dtype: type[np.floating]
) -> "PrivacyLossDistribution":
    from dp_accounting.pld import pld_pmf, privacy_loss_distribution

    step = privacy_loss_distribution.from_gaussian_mechanism(
        phase.noise,
        sampling_prob=phase.rate,
        value_discretization_interval=interval,
        log_mass_truncation_bound=cut,
    )
    # A loss that is always 0 changes nothing but the precision.
    no_loss = pld_pmf.DensePLDPmf(interval, 0, np.ones(1, dtype), 0.0, True)
    step = step.compose(type(step)(no_loss), tail_mass_truncation=0)
    if phase.steps <= 100_000 or _width(phase, cut) >= 2000 * interval:
        return step.self_compose(phase.steps)
    # For a grid of few points, dp-accounting's memory is linear in the steps. Two
    # rounds keep it near their square root.
    size = math.isqrt(phase.steps)
    blocks, left = divmod(phase.steps, size)
    run = step.self_compose(size, 1e-15 / blocks).self_compose(blocks)
    return run.compose(step.self_compose(left), 0) if left else run


def _excess_delta(
    phases: Sequence[Phase], delta: float, interval: float
) -> Callable[[float], float]:
    """By how much the run exceeds `delta` at each epsilon, on one grid."""
    # Composing by FFT moves delta either way, by up to a rounding or two a step. That
    # is added to delta, and long doubles keep it small where it would matter.
    roundings = 4 * sum(phase.steps + 10 for phase in phases)
    dtype = np.float64 if roundings * ROUNDING < delta / 1000 else np.longdouble
    error = roundings * float(np.finfo(dtype).epsneg)
    each = (_distribution(x, interval, _cut(phases, delta), dtype) for x in phases)
    run = functools.reduce(lambda a, b: a.compose(b), each)
    return lambda spent: float(run.get_delta_for_epsilon(spent)) + error - delta


def epsilon(phases: Sequence[Phase], delta: float) -> float:
    """The epsilon from the privacy loss distribution, on a grid that suits the run."""
    from dp_accounting import get_epsilon_gaussian
    from scipy import optimize

    # Every bound here is sound, so the least of them is too.
    best = _rdp.epsilon(phases, delta)
    if best == 0 or delta < 1e-15:  # dp-accounting gives up that mass when it composes.
        return best
    if all(phase.rate == 1 for phase in phases):
        # Without sampling the steps add up to one Gaussian, which needs no grid.
        noise = sum(x.steps / x.noise**2 for x in phases) ** -0.5
        with np.errstate(divide="ignore"):
            exact = get_epsilon_gaussian(noise, delta, best / 1e9)
        return float(exact + best / 1e8) if exact else 0.0

    steps = sum(phase.steps for phase in phases)
    rate = sum(x.steps * x.rate for x in phases) / steps
    width = max(_width(phase, _cut(phases, delta)) for phase in phases)
    spread = math.sqrt(sum(x.steps * _spread(*x[:2]) ** 2 for x in phases) / steps)

    def tighten(bound: float, interval: float) -> float:
        excess = _excess_delta(phases, delta, interval)
        if excess(0.0) <= 0:
            return 0.0
        if excess(bound) >= 0:
            return bound
        # dp-accounting's own inverse overflows for an epsilon between 709 and 745.
        root = optimize.brentq(excess, 0, bound, xtol=bound / 1e9)
        return cast(float, root) + bound / 1e8  # The root may lie on either side.

    cheap = _intervals(spread, width, steps, _MOST_POINTS // 4)
    best = functools.reduce(tighten, cheap, best)
    # Little noise gives the loss a long tail, which uses up the points. The rest of
    # them are worth their time if the variance that the grid adds shows in epsilon.
    added = steps * min(cheap) * min(min(cheap) / 6, rate)
    if -math.log(delta) * added > best**2 / 200 > 0:
        finest = min(_intervals(spread, width, steps, _MOST_POINTS))
        best = best if finest in cheap else tighten(best, finest)
    return best
