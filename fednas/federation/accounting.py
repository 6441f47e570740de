"""Privacy accounting: the (ε, δ) that rounds of the sampled Gaussian mechanism spend.

Two of Opacus's accountants do the work. The PRV (privacy loss random variable) accountant is tight
but can fail, and the Rényi accountant is looser but always gives a bound.
"""

import logging
import math
import warnings
from functools import lru_cache
from types import ModuleType

RELATIVE_ERROR = 0.002  # PRV adds up to twice this, to stay an upper bound
SMALLEST_ERROR = 1e-4  # a finer grid would take gigabytes
LARGEST_FOR_PRV = 300  # its exponentials overflow at about twice this ε


@lru_cache
def spent_epsilon(noise: float, rate: float, rounds: int, delta: float) -> float:
    """Return an upper bound on the ε spent: PRV's, or Rényi's where PRV cannot be computed.

    Args:
        noise: The noise multiplier: the noise's standard deviation divided by the clipping norm.
        rate: The probability with which each client is sampled in a round.
        rounds: The number of rounds.
        delta: The δ at which ε is stated.
    """
    if rounds == 0:
        return 0.0
    accountants = _import_accountants()
    renyi, prv = accountants.RDPAccountant(), accountants.PRVAccountant()
    renyi.history = prv.history = [(noise, rate, rounds)]
    with warnings.catch_warnings(action="ignore"):  # Opacus takes log(0) when the rate is 1
        bound = float(renyi.get_epsilon(delta))
        if bound > LARGEST_FOR_PRV:
            return bound
        # PRV's error is absolute, so a rough pass first finds the scale.
        for relative_error in (10 * RELATIVE_ERROR, RELATIVE_ERROR):
            error = max(relative_error * bound, SMALLEST_ERROR)
            try:
                bound = min(bound, float(prv.get_epsilon(delta, eps_error=error)))
            except (RuntimeError, ValueError):
                continue
    return max(bound, 0.0)


@lru_cache
def noise_for(epsilon: float, rate: float, rounds: int, delta: float) -> float:
    """Find the smallest noise multiplier, to within 0.5%, that spends no more than `epsilon`.

    Args:
        epsilon: The privacy budget of all rounds together.
        rate: The probability with which each client is sampled in a round.
        rounds: The number of rounds.
        delta: The δ at which ε is stated.
    """
    from scipy.optimize import brentq

    def overspending(log_noise: float) -> float:
        """Return log(spent ε / budget), which is positive if that noise is too little."""
        spent = spent_epsilon(math.exp(log_noise), rate, rounds, delta)
        return math.log(max(spent, SMALLEST_ERROR) / epsilon)

    # Bracket the logarithm of the answer between `upper - 1` and `upper`.
    upper = 0.0
    while overspending(upper) > 0:
        upper += 1
    while overspending(upper - 1) <= 0:
        upper -= 1
    log_noise = brentq(overspending, upper - 1, upper, xtol=RELATIVE_ERROR)
    while overspending(log_noise) > 0:
        log_noise += RELATIVE_ERROR
    return math.exp(log_noise)


def _import_accountants() -> ModuleType:
    """Import `opacus.accountants`, and undo the changes that Opacus makes to the root logger.

    The import takes seconds, so it waits until a run needs it.
    """
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    from opacus import accountants

    root.handlers = handlers
    root.setLevel(level)
    return accountants
