"""A private run's one budget: what it promises, and what all its rounds have spent."""

import logging
from typing import Any

from fednas.config.settings import Settings
from fednas.errors import FedNASError
from fednas.federation.accounting import spent_epsilon
from fednas.planning.plan import Plan
from fednas.store import ledger
from fednas.store.folder import RunFolder
from fednas.store.identity import EXTENDABLE, flattened

NOT_COVERED = (
    "scores and losses, image counts, checksums of the data, partition.csv, who took part or was "
    "left out, and clients' own models and genotypes"
)

log = logging.getLogger(__name__)


def announce(plan: Plan) -> None:
    privacy = plan.settings.privacy
    if privacy.repeatable:
        log.info("Privacy: the seed gives the noise and the sampling, so epsilon is only nominal.")
    elif privacy.private:
        log.info(
            "Privacy: noise multiplier %.3g, and the last round is the selected one. Epsilon "
            "covers the global model%s, and not: %s.",
            plan.noise,
            " and genotype" * any(stage.chooses for stage in plan.stages),
            _not_covered(plan),
        )


def refuse_overspending(settings: Settings, folder: RunFolder) -> None:
    """The noise for a target ε fits the rounds that were planned, and no more."""
    if settings.privacy.epsilon is None or settings.overwrite or not folder.holds_a_run:
        return
    before, now = flattened(folder.identity().config), flattened(settings.as_config())
    for key in EXTENDABLE:
        if before.get(key, now[key]) != now[key]:
            raise FedNASError(
                f"{folder.path} spends all of privacy.epsilon={settings.privacy.epsilon:g} on "
                f"{key}={before[key]}, so it cannot be extended. Choose another out=. A run begun "
                "with privacy.noise can be extended, and its epsilon grows."
            )


def spent(plan: Plan, folder: RunFolder) -> dict[str, Any]:
    """Every round ever run counts, a retraining that a longer search replaced included."""
    privacy = plan.settings.privacy
    if not privacy.private:
        return {}
    rounds = ledger.note(folder)
    epsilon = spent_epsilon(plan.noise, plan.sampling_rate, rounds, privacy.delta)
    return {
        **(
            {"epsilon": None, "nominal_epsilon": epsilon}
            if privacy.repeatable
            else {"epsilon": epsilon}
        ),
        "delta": privacy.delta,
        "noise_multiplier": plan.noise,
        "private_rounds": rounds,
        "not_covered_by_epsilon": _not_covered(plan),
    }


def _not_covered(plan: Plan) -> str:
    if plan.settings.privacy.repeatable:
        return "everything: the seed and run.json give the noise away, so epsilon is only nominal"
    given = "the given genotype and the search that found it; " * bool(plan.settings.genotype)
    return given + NOT_COVERED
