import logging
import math

import pytest
from scipy.optimize import brentq
from scipy.stats import norm

from fednas.federation.accounting import noise_for, spent_epsilon


def exact_epsilon(noise, rounds, delta):
    """Without sampling, the rounds compose to one Gaussian mechanism (Balle and Wang, 2018)."""
    mu = math.sqrt(rounds) / noise

    def excess(epsilon):
        beyond = math.exp(epsilon + norm.logcdf(-mu / 2 - epsilon / mu))
        return norm.cdf(mu / 2 - epsilon / mu) - beyond - delta

    return brentq(excess, 0, 1e6)


def exact_epsilon_of_one_sampled_round(noise, rate, delta):
    unsampled = exact_epsilon(noise, 1, delta / rate)
    return math.log1p(rate * math.expm1(unsampled))


def test_the_closed_form_gives_the_known_figure():
    assert exact_epsilon(5, 50, 1e-5) == pytest.approx(6.573, abs=5e-4)


@pytest.mark.parametrize(
    ("noise", "rounds", "delta"),
    [(5, 50, 1e-5), (50, 10, 1e-5), (0.5, 1, 1e-5), (0.5, 60, 1e-5), (5, 550, 1e-9), (2, 3, 0.01)],
)
def test_epsilon_is_never_below_the_exact_value_and_within_one_percent(noise, rounds, delta):
    exact = exact_epsilon(noise, rounds, delta)
    assert exact <= spent_epsilon(noise, 1.0, rounds, delta) <= 1.01 * exact


@pytest.mark.parametrize(("noise", "rate"), [(1, 0.25), (0.7, 0.05)])
def test_sampling_amplifies_by_the_known_formula(noise, rate):
    exact = exact_epsilon_of_one_sampled_round(noise, rate, 1e-5)
    assert exact <= spent_epsilon(noise, rate, 1, 1e-5) <= 1.01 * exact


def test_a_useless_noise_still_gets_a_finite_upper_bound():
    assert exact_epsilon(0.1, 550, 1e-5) <= spent_epsilon(0.1, 1.0, 550, 1e-5) < math.inf


@pytest.mark.parametrize("target", [1.0, 80.0])
def test_a_target_gets_just_enough_noise(target):
    noise = noise_for(target, 1.0, 10, 1e-5)
    assert 0.985 * target <= exact_epsilon(noise, 10, 1e-5) <= target


def test_the_root_logger_is_left_as_it_was(monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    spent_epsilon(3.21, 1.0, 2, 1e-5)
    assert logging.getLogger().handlers == []
