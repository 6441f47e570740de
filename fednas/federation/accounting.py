"""How much privacy rounds of the sampled Gaussian mechanism spend, by Opacus's accountants."""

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
    """An upper bound on ε: PRV's tight one, or Rényi's looser one where PRV cannot compute."""
    if rounds == 0:
        return 0.0
    renyi, prv = _opacus().RDPAccountant(), _opacus().PRVAccountant()
    renyi.history = prv.history = [(noise, rate, rounds)]
    with warnings.catch_warnings(action="ignore"):  # it takes log(0) when everyone takes part
        bound = float(renyi.get_epsilon(delta))
        if bound > LARGEST_FOR_PRV:
            return bound
        # PRV's error is absolute, so a rough pass first finds the scale.
        for share in (10 * RELATIVE_ERROR, RELATIVE_ERROR):
            error = max(share * bound, SMALLEST_ERROR)
            try:
                bound = min(bound, float(prv.get_epsilon(delta, eps_error=error)))
            except (RuntimeError, ValueError):
                continue
    return max(bound, 0.0)


@lru_cache
def noise_for(epsilon: float, rate: float, rounds: int, delta: float) -> float:
    """The least noise multiplier, to within 0.5%, that spends no more than `epsilon`."""
    from scipy.optimize import brentq

    def overspent(log_noise: float) -> float:
        spent = spent_epsilon(math.exp(log_noise), rate, rounds, delta)
        return math.log(max(spent, SMALLEST_ERROR) / epsilon)

    enough = 0.0
    while overspent(enough) > 0:
        enough += 1
    while overspent(enough - 1) <= 0:
        enough -= 1
    log_noise = brentq(overspent, enough - 1, enough, xtol=RELATIVE_ERROR)
    while overspent(log_noise) > 0:
        log_noise += RELATIVE_ERROR
    return math.exp(log_noise)


def _opacus() -> ModuleType:
    """Opacus takes seconds to import, and sets up the root logger as it does."""
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    from opacus import accountants

    root.handlers = handlers
    root.setLevel(level)
    return accountants
