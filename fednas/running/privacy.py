"""A private run's one budget: what it promises, and what all its rounds have spent.

A ledger counts every round whose noise was ever drawn and stored. Deleting checkpoints keeps it.
"""

import json
import logging
from typing import Any

from fednas.config.settings import Settings
from fednas.errors import FedNASError
from fednas.federation.accounting import spent_epsilon
from fednas.planning.plan import Plan
from fednas.store import migrate
from fednas.store.files import reading, write_json
from fednas.store.folder import LEDGER, RunFolder
from fednas.store.identity import EXTENDABLE, flattened

NOT_COVERED = (
    "scores and losses, image counts, checksums of the data, partition.csv, who took part or was "
    "left out, and clients' own models and genotypes"
)

log = logging.getLogger(__name__)


def announce(plan: Plan) -> None:
    if not plan.settings.privacy.private:
        return
    if plan.settings.privacy.repeatable:
        log.info("Privacy: the seed gives the noise and the sampling, so epsilon is only nominal.")
    else:
        log.info(
            "Privacy: noise multiplier %.3g, and the last round is the selected one. Epsilon "
            "covers the global model and any searched genotype, and not: %s.",
            *(plan.noise, _not_covered(plan.settings)),
        )


def refuse_extension(settings: Settings, folder: RunFolder) -> None:
    """The noise for a target ε fits the rounds that were planned, and no more."""
    if settings.privacy.epsilon is None or settings.overwrite or not folder.has_progress:
        return
    before, now = flattened(folder.identity().config), flattened(settings.as_config())
    for key in EXTENDABLE:
        if before[key] != now[key]:
            raise FedNASError(
                f"{folder.path} spends all of privacy.epsilon={settings.privacy.epsilon:g} on "
                f"{key}={before[key]}, so it cannot be extended. Choose another out=. A run begun "
                "with privacy.noise can be extended, and its epsilon grows."
            )


def count_rounds(folder: RunFolder) -> dict[str, int]:
    """Brings the ledger up to date, and gives its rounds by stage."""
    if (path := folder.path / LEDGER).exists():
        with reading(path, "Restore it, as ε needs it."):
            migrate.is_released(ledger := json.loads(path.read_bytes()), path)
            rounds = {name: int(count) for name, count in ledger["rounds"].items()}
    else:
        rounds = migrate.private_rounds([each.results for each in folder.earlier()])
    for each in folder.all_checkpoints():
        if each.rounds_run() > rounds.get(each.folder.name, 0):
            rounds[each.folder.name] = each.rounds_run()
    write_json(path, {"format": migrate.FORMAT, "rounds": rounds})
    return rounds


def count_redrawn(settings: Settings, folder: RunFolder, stage: str, round: int) -> None:
    """That stage goes on with new noise after that round, so any later ones count apart."""
    rounds = count_rounds(folder)
    if (lost := rounds.get(stage, 0) - round) <= 0:
        return
    if settings.privacy.epsilon is not None:
        raise FedNASError(
            f"{folder.path} has lost the checkpoint of a round whose noise was drawn, and drawing "
            f"it again would overspend privacy.epsilon={settings.privacy.epsilon:g}. Restore the "
            "files, or start a run with a budget of its own in another out=."
        )
    rounds |= {stage: round, f"{stage}, lost {len(rounds)}": lost}
    write_json(folder.path / LEDGER, {"format": migrate.FORMAT, "rounds": rounds})


def spent(plan: Plan, folder: RunFolder) -> dict[str, Any]:
    """Every round ever run counts, a retraining that a longer search replaced included."""
    privacy = plan.settings.privacy
    if not privacy.private:
        return {}
    rounds = sum(count_rounds(folder).values())
    epsilon = spent_epsilon(plan.noise, plan.sampling_rate, rounds, privacy.delta)
    claim = {"epsilon": None, "nominal_epsilon" if privacy.repeatable else "epsilon": epsilon}
    return claim | {
        "delta": privacy.delta,
        "noise_multiplier": plan.noise,
        "private_rounds": rounds,
        "not_covered_by_epsilon": _not_covered(plan.settings),
    }


def _not_covered(settings: Settings) -> str:
    if settings.privacy.repeatable:
        return "everything: the seed and run.json give the noise away, so epsilon is only nominal"
    given = "the given genotype and the search that found it; " if settings.genotype else ""
    return given + NOT_COVERED
