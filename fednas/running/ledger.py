"""A private run's one budget: what it promises, and what all its rounds have spent."""

import json
import logging
from contextlib import suppress
from typing import Any

from fednas.config.settings import Settings
from fednas.errors import FedNASError
from fednas.federation.accounting import spent_epsilon
from fednas.planning.plan import Plan
from fednas.store.files import require_format, write_json
from fednas.store.folder import CHECKPOINTS, EARLIER, LEDGER, RunFolder
from fednas.store.identity import EXTENDABLE, flattened
from fednas.store.stored import FORMAT, StoredRun

NOT_COVERED = (
    "scores and losses, image counts, partition.csv, who took part or was left out, "
    "and clients' own models and genotypes"
)

log = logging.getLogger(__name__)


def announce(plan: Plan) -> None:
    if plan.settings.privacy.private:
        log.info(
            "Privacy: noise multiplier %.3g, and the last round is the selected one. Epsilon "
            "covers the global model%s, and not: %s.",
            plan.noise,
            " and genotype" * plan.searches,
            not_covered(plan),
        )


def not_covered(plan: Plan) -> str:
    given = "the given genotype and the search that found it; " * bool(plan.settings.genotype)
    return given + NOT_COVERED


def note(folder: RunFolder, replaced: str | None = None) -> int:
    """Write down each phase's rounds, which deleting its checkpoints must not undo.

    Gives their sum. A `replaced` phase starts again at 0, and its earlier rounds count apart.
    """
    rounds = _noted(folder)
    for stage in (folder.path / CHECKPOINTS).iterdir():
        if run := folder.checkpoints(stage.name).rounds_run():
            rounds[stage.name] = max(run, rounds.get(stage.name, 0))
    if replaced in rounds:
        rounds[f"{replaced}, replaced {len(rounds)}"] = rounds.pop(replaced)
    write_json(folder.path / LEDGER, {"format": FORMAT, "rounds": dict(sorted(rounds.items()))})
    return sum(rounds.values())


def _noted(folder: RunFolder) -> dict[str, int]:
    path = folder.path / LEDGER
    if not path.exists():
        return _from_earlier_results(folder)
    try:
        content = json.loads(path.read_bytes())
        require_format(content["format"], FORMAT, path)
        return {name: int(count) for name, count in content["rounds"].items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise FedNASError(f"{path} is damaged, and ε needs it. Restore it.") from error


def _from_earlier_results(folder: RunFolder) -> dict[str, int]:
    """For a run that began without the file."""
    rounds: dict[str, int] = {}
    for earlier in folder.path.glob(f"{EARLIER}/*"):
        with suppress(FedNASError):
            phases = StoredRun(earlier).results["phases"]
            if {"search", "retrain"} <= phases.keys():
                name = f"retrain-after-{phases['search']['rounds']}"
                rounds[name] = max(rounds.get(name, 0), phases["retrain"]["rounds"])
    return rounds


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
    rounds = note(folder)
    return {
        "epsilon": spent_epsilon(plan.noise, plan.sampling_rate, rounds, privacy.delta),
        "delta": privacy.delta,
        "noise_multiplier": plan.noise,
        "private_rounds": rounds,
        "not_covered_by_epsilon": not_covered(plan),
    }
