"""Keep track of the differential-privacy budget ε that a run has spent.

All of a run's stages (phases, such as search and retrain) share one budget. A ledger file in the
run's folder counts, by stage, every round whose noise was ever drawn and stored. The count survives
the deletion of checkpoints, so ε never falls. A "repeatable" run draws its noise from the seed, and
so has no real guarantee.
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


def log_guarantee(plan: Plan) -> None:
    """Log what ε covers in the planned run, and what it does not. Does nothing without privacy."""
    if not plan.settings.privacy.private:
        return
    if plan.settings.privacy.repeatable:
        log.info(
            "Privacy: the noise and the sampling come from the seed, so epsilon guarantees nothing."
        )
    else:
        log.info(
            "Privacy: the noise multiplier is %.3g, and the last round is the selected one. "
            "Epsilon covers the global model and any searched genotype. It does not cover %s.",
            plan.noise,
            _describe_uncovered(plan.settings),
        )


def refuse_extension(settings: Settings, folder: RunFolder) -> None:
    """Raise a FedNASError if `settings` change the rounds of a stored run that has a target ε.

    The noise for a target fits the rounds that were planned, so more rounds would overspend it.
    """
    if settings.privacy.epsilon is None or settings.overwrite or not folder.has_progress:
        return
    stored = flattened(folder.identity().config)
    requested = flattened(settings.as_config())
    for key in EXTENDABLE:
        if stored[key] != requested[key]:
            raise FedNASError(
                f"{folder.path} spends all of privacy.epsilon={settings.privacy.epsilon:g} on "
                f"{key}={stored[key]}, so it cannot be extended. Choose another out=. A run begun "
                "with privacy.noise can be extended, and its epsilon grows."
            )


def count_rounds(folder: RunFolder) -> dict[str, int]:
    """Update the run's ledger from its checkpoints, and return the noisy rounds of each stage."""
    path = folder.path / LEDGER
    if path.exists():
        with reading(path, "Restore it, as ε needs it."):
            ledger = json.loads(path.read_bytes())
            migrate.is_format_1(ledger, path)  # which refuses a later release's format
            rounds = {stage: int(count) for stage, count in ledger["rounds"].items()}
    else:
        rounds = migrate.private_rounds([run.results for run in folder.earlier()])
    for checkpoints in folder.all_checkpoints():
        stage = checkpoints.folder.name
        if checkpoints.rounds_run() > rounds.get(stage, 0):
            rounds[stage] = checkpoints.rounds_run()
    _write_ledger(folder, rounds)
    return rounds


def count_redrawn(settings: Settings, folder: RunFolder, stage: str, round: int) -> None:
    """Record the rounds that a stage has lost and will repeat, so that both draws count towards ε.

    Args:
        settings: The run's settings.
        folder: The run's folder, which holds the ledger.
        stage: The name of the stage's checkpoint folder.
        round: The round after which the stage continues, with new noise.

    Raises:
        FedNASError: If rounds were lost and the run has a target ε, which it would overspend.
    """
    rounds = count_rounds(folder)
    lost_rounds = rounds.get(stage, 0) - round
    if lost_rounds <= 0:
        return
    if settings.privacy.epsilon is not None:
        raise FedNASError(
            f"{folder.path} has lost the checkpoint of a round whose noise was drawn, and drawing "
            f"it again would overspend privacy.epsilon={settings.privacy.epsilon:g}. Restore the "
            "files, or start a run with a budget of its own in another out=."
        )
    _write_ledger(folder, rounds | {stage: round, f"{stage}, lost {len(rounds)}": lost_rounds})


def describe_guarantee(plan: Plan, folder: RunFolder) -> dict[str, Any]:
    """Compute the ε that the run has spent, and return the privacy fields of results.json.

    Every round that was ever run in `folder` counts, even a retraining that a longer search has
    replaced. A run without privacy has no such fields.
    """
    privacy = plan.settings.privacy
    if not privacy.private:
        return {}
    rounds = sum(count_rounds(folder).values())
    epsilon = spent_epsilon(plan.noise, plan.sampling_rate, rounds, privacy.delta)
    guarantee: dict[str, Any] = {"epsilon": epsilon}
    if privacy.repeatable:
        guarantee = {"epsilon": None, "nominal_epsilon": epsilon}
    return guarantee | {
        "delta": privacy.delta,
        "noise_multiplier": plan.noise,
        "private_rounds": rounds,
        "not_covered_by_epsilon": _describe_uncovered(plan.settings),
    }


def _write_ledger(folder: RunFolder, rounds_by_stage: dict[str, int]) -> None:
    write_json(folder.path / LEDGER, {"format": migrate.FORMAT, "rounds": rounds_by_stage})


def _describe_uncovered(settings: Settings) -> str:
    """List, in words for the user, the outputs of the run that ε does not protect."""
    if settings.privacy.repeatable:
        return "everything: the seed and run.json give the noise away, so epsilon is only nominal"
    if settings.genotype:
        return f"the given genotype and the search that found it; {NOT_COVERED}"
    return NOT_COVERED
