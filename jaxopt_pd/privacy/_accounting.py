"""The privacy of a run, from the dp-accounting package."""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Literal, cast

import numpy as np

from jaxopt_pd import _checks

Accountant = Literal["pld", "rdp"]
# The range of one step's privacy loss grows without bound as the noise falls.
_LEAST_NOISE = 0.25
_MOST_NOISE = 1e6
# dp-accounting's default grid, which suits the commonest runs.
_USUAL_INTERVAL = 1e-4
# These bound time and memory: the points of one step's grid, and the Renyi orders.
_MOST_POINTS = 80_000
_MOST_ORDER = 2**16
# About what rounding adds to, or takes from, a probability at each step.
_ROUNDING = 2.0**-53


def _package() -> ModuleType:
    try:
        import dp_accounting
    except ImportError as error:
        raise ImportError(
            "Privacy accounting needs the dp-accounting package. Run pip install"
            " dp-accounting, or install jaxopt-pd with its extra [privacy]."
        ) from error
    return dp_accounting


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
    return (float(np.logaddexp.reduce(terms, None)) + 100 * _ROUNDING) / (order - 1)


def _rdp_epsilon(noise: float, rate: float, steps: int, delta: float) -> float:
    """The epsilon at the best Renyi order."""
    convert = _package().rdp.compute_epsilon

    @functools.cache
    def at(order: float) -> float:
        spent = steps * _divergence(order, noise, rate)
        return float(convert([order], [spent], delta)[0])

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
    # Each point's mass is off by _ROUNDING / interval, and dp-accounting lifts negative
    # masses to 0. That is sound, but near this interval the surplus starts to grow
    # exponentially with the steps, and a coarser grid may be the tighter one.
    edge = math.sqrt(steps * _ROUNDING * min(width, run_spread))
    return {max(fine, factor * edge) for factor in (0.3, 1.5)}


def _excess_delta(
    noise: float,
    rate: float,
    steps: int,
    delta: float,
    interval: float,
    cut: float,
    width: float,
) -> Callable[[float], float]:
    """By how much the run exceeds `delta` at each epsilon, on one grid."""
    pld = _package().pld
    step = pld.privacy_loss_distribution.from_gaussian_mechanism(
        noise,
        sampling_prob=rate,
        value_discretization_interval=interval,
        log_mass_truncation_bound=cut,
    )
    # Composing by FFT moves delta either way, by up to a rounding or two a step. That
    # is added to delta, and long doubles keep it small where it would matter.
    roundings = 4 * (steps + 10)
    dtype = np.float64 if roundings * _ROUNDING < delta / 1000 else np.longdouble
    error = roundings * float(np.finfo(dtype).epsneg)
    # A loss that is always 0 changes nothing but the precision.
    no_loss = pld.pld_pmf.DensePLDPmf(interval, 0, np.ones(1, dtype), 0.0, True)
    step = step.compose(type(step)(no_loss), tail_mass_truncation=0)
    if steps > 100_000 and width < 2000 * interval:
        # For a grid of few points, dp-accounting's memory is linear in the steps. Two
        # rounds keep it near their square root.
        size = math.isqrt(steps)
        blocks, left = divmod(steps, size)
        run = step.self_compose(size, 1e-15 / blocks).self_compose(blocks)
        run = run.compose(step.self_compose(left), 0) if left else run
    else:
        run = step.self_compose(steps)
    return lambda spent: float(run.get_delta_for_epsilon(spent)) + error - delta


def _pld_epsilon(noise: float, rate: float, steps: int, delta: float) -> float:
    """The epsilon from the privacy loss distribution, on a grid that suits the run."""
    from scipy import optimize

    dp = _package()
    if delta < 1e-15:  # The mass that dp-accounting gives up when it composes.
        return math.inf
    # Every bound here is sound, so the least of them is too.
    best = _rdp_epsilon(noise, rate, steps, delta)
    if best == 0:
        return best
    if rate == 1:
        # Without sampling the steps add up to one Gaussian, which needs no grid.
        with np.errstate(divide="ignore"):
            exact = dp.get_epsilon_gaussian(noise / math.sqrt(steps), delta, best / 1e9)
        return float(exact + best / 1e8) if exact else 0.0

    # The tail that is cut counts as an infinite loss, and takes 1e-5 of delta at most.
    cut = min(math.log(1e-5 * delta / (steps * rate)), -15)
    losses = dp.pld.privacy_loss_mechanism.GaussianPrivacyLoss(
        noise, sampling_prob=rate, log_mass_truncation_bound=cut
    ).connect_dots_bounds()
    width = losses.epsilon_upper - losses.epsilon_lower
    spread = _spread(noise, rate)

    def tighten(bound: float, interval: float) -> float:
        excess = _excess_delta(noise, rate, steps, delta, interval, cut, width)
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
    _package()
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
    account = _pld_epsilon if accountant == "pld" else _rdp_epsilon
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
