import dataclasses
import logging
import sys

import dp_accounting as dp
import numpy as np
import pytest
from scipy import optimize, stats

import jaxopt_pd as jpd

RUN = {"num_examples": 400, "expected_batch_size": 40, "steps": 30, "delta": 1e-5}


@pytest.mark.parametrize(("accountant", "expected"), [("rdp", 2.597), ("pld", 2.382)])
def test_epsilon(accountant, expected):
    run = {"sampling_rate": 256 / 60000, "steps": 14063, "delta": 1e-5}
    spent = jpd.privacy.epsilon(1.1, **run, accountant=accountant)
    assert spent == pytest.approx(expected, abs=1e-3)
    assert jpd.privacy.epsilon(0.0, **run, accountant=accountant) == np.inf


@pytest.mark.parametrize(
    ("accountant", "epsilon"), [("pld", 0.3), ("pld", 2.0), ("rdp", 0.3), ("rdp", 20.0)]
)
def test_a_plan_spends_its_epsilon_and_no_more(accountant, epsilon):
    noise = jpd.privacy.plan(
        **RUN, epsilon=epsilon, accountant=accountant
    ).noise_multiplier
    run = {"sampling_rate": 0.1, "steps": 30, "delta": 1e-5, "accountant": accountant}
    assert 0.99 * epsilon < jpd.privacy.epsilon(noise, **run) <= epsilon


def spend(noise, rate, steps, delta, accountant="pld"):
    run = {"sampling_rate": rate, "steps": steps, "delta": delta}
    return jpd.privacy.epsilon(noise, **run, accountant=accountant)


def peer(accountant, noise, rate, steps, delta):
    step = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise))
    return accountant.compose(step, steps).get_epsilon(delta)


def gaussian_epsilon(mu, delta):
    """Theorem 8 of Balle and Wang (2018), for a shift of `mu` deviations."""

    def excess(eps):
        other = np.exp(eps + stats.norm.logcdf(-mu / 2 - eps / mu))
        return stats.norm.cdf(mu / 2 - eps / mu) - other - delta

    return optimize.brentq(excess, 0, mu**2 + 10 * mu, xtol=1e-15)


def test_a_long_run_gets_no_more_noise_than_it_needs():
    run = {"num_examples": 10**7, "expected_batch_size": 1024, "steps": 10**5}
    noise = jpd.privacy.plan(**run, epsilon=0.1, delta=1e-8).noise_multiplier
    fine = dp.pld.PLDAccountant(value_discretization_interval=3e-6)
    assert 0.099 < peer(fine, noise, 1024e-7, 10**5, 1e-8) <= 0.1
    assert spend(noise, 1024e-7, 10**5, 1e-8) <= 0.1


@pytest.mark.parametrize(
    ("run", "interval"),
    [
        ((2.0, 1e-7, 1000, 1e-8), 3e-9),
        ((1e4, 0.5, 1, 1e-6), 1e-6),
        ((300.0, 0.01, 100_123, 1e-6), 1.5e-6),
        ((0.25, 0.1, 30, 1e-5), 5e-3),
    ],
)
def test_epsilon_is_near_that_of_a_fine_grid(run, interval):
    fine = peer(dp.pld.PLDAccountant(value_discretization_interval=interval), *run)
    assert 0.9999 * fine < spend(*run) < 1.01 * fine


def test_a_long_tail_does_not_coarsen_the_grid():
    step = dp.pld.privacy_loss_distribution.from_gaussian_mechanism(
        0.6,
        sampling_prob=1e-5,
        value_discretization_interval=8e-6,
        log_mass_truncation_bound=-20,
    )
    fine = step.self_compose(10**4).get_epsilon_for_delta(1e-5)
    assert 0.999 * fine < spend(0.6, 1e-5, 10**4, 1e-5) < 1.01 * fine


# A rate just below 1 is accounted for on a grid, and spends all but the same.
@pytest.mark.parametrize("rate", [1, 1 - 1e-9])
@pytest.mark.parametrize(
    ("noise", "steps", "delta"),
    [(1e6, 100, 1e-8), (1e5, 10**4, 1e-10), (0.25, 10**6, 1e-5), (0.935, 1000, 1e-5)],
)
def test_epsilon_is_just_above_the_exact_one(noise, rate, steps, delta):
    exact = gaussian_epsilon(steps**0.5 / noise, delta)
    assert exact * (2 * rate - 1) <= spend(noise, rate, steps, delta) < 1.01 * exact


@pytest.mark.parametrize("noise", [200.0, 300.0, 500.0, 700.0])
def test_rounding_does_not_hide_a_small_delta(noise):
    exact = gaussian_epsilon(300 / noise, 1e-12)
    # Where a long double is a double, the bound is the Renyi one.
    slack = 1.01 if np.finfo(np.longdouble).eps < 1e-18 else 1.1
    assert exact <= spend(noise, 1 - 1e-12, 300**2, 1e-12) < slack * exact


@pytest.mark.parametrize(
    ("run", "orders"),
    [
        ((1.7, 1e-4, 10**4, 1e-8), range(2, 80)),
        ((3.0, 1e-4, 10**4, 1e-8), range(100, 200)),
        ((300.0, 0.01, 1000, 1e-8), range(3000, 6000, 500)),
        ((0.6, 0.001, 10**4, 1e-5), None),
    ],
)
def test_rdp_finds_the_best_order(run, orders):
    best = peer(dp.rdp.RdpAccountant(orders), *run)
    assert 0.99 * best < spend(*run, "rdp") < best * (1 + 1e-6)


def test_rdp_does_not_round_epsilon_to_zero():
    # So many steps of so small a loss add up to a Gaussian one.
    exact = gaussian_epsilon(1e-5 * 10**4 / 1e4, 1e-9)
    assert exact < spend(1e4, 1e-5, 10**8, 1e-9, "rdp") < 2 * exact


@pytest.mark.parametrize("accountant", ["pld", "rdp"])
def test_a_plan_leaves_the_log_alone(accountant, caplog, monkeypatch):
    jpd.privacy.plan(**RUN, epsilon=0.5, accountant=accountant)
    assert not caplog.records
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        spend(1.0, 0.1, 30, 1e-5, accountant)
        assert not logging.root.handlers


def gaussians(accountant, *phases):
    for noise, rate, steps in phases:
        event = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise))
        accountant.compose(event, steps)
    return accountant


@pytest.mark.parametrize(
    "phases",
    [
        [(2.0, 0.01, 500), (1.0, 0.01, 500)],
        [(0.8, 0.001, 10_000), (4.0, 0.2, 30), (20.0, 1.0, 1)],
        [(5.0, 1.0, 2), (3.0, 1.0, 1)],
    ],
)
def test_a_run_in_phases(phases):
    noise, rate, steps = zip(*phases, strict=True)
    for name, peer in (
        ("pld", dp.pld.PLDAccountant()),
        ("rdp", dp.rdp.RdpAccountant()),
    ):
        given = {"sampling_rate": rate, "steps": np.array(steps), "accountant": name}
        spent = jpd.privacy.epsilon(list(noise), delta=1e-5, **given)
        assert spent == pytest.approx(gaussians(peer, *phases).get_epsilon(1e-5), 0.01)


def test_a_schedule_of_noise_is_rounded_on_the_safe_side():
    noise, run = np.linspace(2, 1.7, 200), {"sampling_rate": 0.05, "delta": 1e-5}
    peer = dp.rdp.RdpAccountant(np.arange(2, 40))
    exact = gaussians(peer, *((x, 0.05, 1) for x in noise)).get_epsilon(1e-5)
    spent = jpd.privacy.epsilon(noise, steps=1, accountant="rdp", **run)
    assert exact < spent < 1.02 * exact
    assert 0.8 * exact < jpd.privacy.epsilon(noise, steps=1, **run) < exact
    with pytest.raises(ValueError, match="may have 400 phases"):
        jpd.privacy.epsilon(np.geomspace(1, 100, 500), steps=1, **run)
    with pytest.raises(ValueError, match=r"one length, got the lengths \[2, 3\]"):
        jpd.privacy.epsilon([1, 2], steps=[1, 2, 3], **run)
    assert jpd.privacy.epsilon([1, 0], steps=1, **run) == np.inf


def test_no_plan_states_an_epsilon_that_its_noise_does_not_give():
    with pytest.raises(ValueError, match="spends an epsilon of inf"):
        jpd.privacy.Plan(1000, 20, 50, 1.0, 1e-5, 0.0)
    plan = jpd.privacy.plan(**RUN, epsilon=1, accountant="rdp")
    noise = plan.noise_multiplier
    assert dataclasses.replace(plan) == plan
    assert dataclasses.replace(plan, noise_multiplier=2 * noise).epsilon == 1
    for change in (
        {"noise_multiplier": 0.99 * noise},
        {"steps": 31},
        {"epsilon": 0.99},
        {"selection": 0.5},
    ):
        with pytest.raises(ValueError, match=r"the plan states .* Call privacy\.plan"):
            dataclasses.replace(plan, **change)
    with pytest.raises(ValueError, match=r"below 1 / num_examples, 2.5e-07, got 1e-05"):
        dataclasses.replace(plan, num_examples=4 * 10**6)


def test_below_the_reach_of_the_tight_accountant_it_takes_the_renyi_bound():
    run = 3.0, 0.01, 1000, 1e-16
    expected = peer(dp.rdp.RdpAccountant(range(2, 200)), *run)
    assert spend(*run) == pytest.approx(expected, 1e-6)
    settings = RUN | {"epsilon": 1.0, "delta": 1e-16, "selection": 0.2}
    tight, renyi = (jpd.privacy.plan(**settings, accountant=x) for x in ("pld", "rdp"))
    assert tight.noise_multiplier == renyi.noise_multiplier


@pytest.mark.parametrize(
    "bad",
    [
        {"expected_batch_size": 401},
        {"steps": 0},
        {"epsilon": 0},
        {"delta": 0},
        {"delta": 1 / 400},
        {"accountant": "moments"},
        {"num_examples": 1e3},
    ],
)
def test_impossible_settings(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        jpd.privacy.plan(**RUN | {"epsilon": 1.0} | bad)


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    with pytest.raises(ImportError, match="pip install dp-accounting"):
        jpd.privacy.plan(**RUN, epsilon=1.0)
