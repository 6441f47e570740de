"""What a run found: results.json, genotype.json and times.csv."""

import logging
import platform
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

import fednas
from fednas.console import IN_SUMMARY
from fednas.federation.federated import Federated
from fednas.federation.stage import FAILURES, Stage
from fednas.federation.state import MACS, SCORING_TRAFFIC, SECONDS, State
from fednas.inference.card import card_of
from fednas.planning.origin import ORIGINS, unsearched_cells
from fednas.planning.plan import Plan
from fednas.running import privacy
from fednas.site.origin import Origin
from fednas.store import migrate, sanity, stored
from fednas.store.files import write_csv, write_json
from fednas.store.folder import RunFolder
from fednas.store.identity import Identity

Ended = Sequence[tuple[Stage, State]]
TRAFFIC = ("bytes_up", "bytes_down", *SCORING_TRAFFIC)
TOTALS = ("seconds", *TRAFFIC, "updates_left_out")
CHANGED_CODE = "Your own code changed during this run, so its earlier rounds ran with other code."

log = logging.getLogger(__name__)


def results_of(
    plan: Plan, ended: Ended, folder: RunFolder, began: Identity, origins: list[Origin]
) -> dict[str, Any]:
    """Scores and rounds are the last stage's, and costs are totals."""
    (stage, state), roster = ended[-1], plan.roster
    assert isinstance(stage, Federated)
    status = FAILURES.get(str(stage.ended_by(state)), "finished")
    selected = state.selected if stage.tested and status != "unanswered" else None
    scores = selected.scores if selected else {"val_accuracy": None, "test_accuracy": None}
    tests = [row["test_accuracy"] for row in state.history if selected and "test_accuracy" in row]
    phases = {each.name: _costs(each, its) for each, its in ended}
    met = [each for given in began.origin.values() for each in given]
    met += ORIGINS.dump_python(origins, mode="json")
    results: dict[str, Any] = {
        "format": migrate.FORMAT,
        "status": status,
        "rounds": state.round,
        "selected_round": selected.snapshot.round if selected else None,
        "selected_by": stage.select,
        **scores,
        "optimistic_test_accuracy": max(tests, default=scores["test_accuracy"]),
        "classes": list(roster.classes),
        "image_size": list(roster.image_size),
        **_clients_and_networks(plan, stage, scores.get("clients")),
        **{cost: sum(each[cost] for each in phases.values()) for cost in TOTALS},
        "phases": phases,
        "state_sha256": state.latest.sha256(),
        **roster.facts,
        **({"pretrained_sha256": stage.given.pretrained.sha256} if stage.given.pretrained else {}),
        **privacy.spent(plan, folder),
        "origin": [each for at, each in enumerate(met) if each not in met[:at]],
        "versions": _versions(),
    }
    if unsearched := unsearched_cells(plan.settings.genotype):
        results["unsearched_cells"] = unsearched
    for each, its in ended:
        results |= each.findings(its)
    if results["genotype"]:  # whose file may be copied, and must then tell its own history
        chosen = any(each.chooses for each, _ in ended)
        history = {"origin": results["origin"] if chosen else began.origin.get("genotype")}
        history["unsearched_cells"] = results.get("unsearched_cells")
        results["genotype"] = results["genotype"] | {k: x for k, x in history.items() if x}
    results["global_model"] = _global_model(plan, stage, state, results)

    of_scores = list(sanity.of_run(results))
    of_stages = [warning for each, its in ended for warning in each.warnings(its)]
    others = [*roster.warnings, *of_scores, *of_stages, *[CHANGED_CODE] * began.code_changed]
    for warning in others:
        log.warning("%s", warning, extra={IN_SUMMARY: warning in of_scores})
    return results | {"warnings": [*began.faults, *others]}


def write(folder: Path, ended: Ended, results: dict[str, Any]) -> None:
    rows = ((stage.name, row) for stage, state in ended for row in state.history)
    times = ([phase, row["round"], row.get(SECONDS), row.get(MACS)] for phase, row in rows)
    write_csv(folder / stored.TIMES, [["phase", "round", "seconds", "macs"], *times])
    if results["genotype"]:
        write_json(folder / stored.GENOTYPE, results["genotype"])
    write_json(folder / stored.RESULTS, results)  # last: it marks the run as finished


def _clients_and_networks(plan: Plan, stage: Federated, own_scores: Any) -> dict[str, Any]:
    """Where clients' networks differ, the run's sizes are their means."""
    clients, costs = [], []
    for index, member in enumerate(plan.roster.clients):
        train, val, test = member.sizes
        client: dict[str, Any] = {"id": member.id, "train": train, "val": val, "test": test}
        client |= {"unseen": True} if index in plan.unseen else {}
        client |= own_scores[index] if own_scores else {}
        cost = stage.cost(index).known()
        cost["macs"] = client.get("macs", cost["macs"])  # its own, where that depends on its α
        if plan.budgets:
            client |= {"budget": plan.budgets[index].known()}
            client |= {"budget_macs": most} if (most := plan.budgets[index].macs) else {}
        genotype = stage.blueprints[index].network.genotype
        if genotype and (plan.budgets or plan.settings.mode.name == "transfer"):
            client |= cost | {"genotype": genotype}
        clients.append(client)
        costs.append(cost)
    means = {name: round(fmean(each[name] for each in costs)) for name in ("parameters", "macs")}
    model = "derived" if genotype else plan.settings.model.name
    return {"clients": clients, "model": model, **means}


def _global_model(plan: Plan, stage: Federated, state: State, results: dict[str, Any]) -> Any:
    """How to load the server's model without the data, if the server has a whole one."""
    if results["test_accuracy"] is None or len(stage.parts(plan.roster.clients)) > 1:
        return None
    if not stage.learner.network.state_dict().keys() <= set(state.latest.shared):
        return None
    accuracy = results.get("unadapted_test_accuracy" if stage.personalized else "test_accuracy")
    card = card_of(stage.blueprints[0], plan.roster, results, test_accuracy=accuracy)
    return {"checkpoint": stage.folder, "card": card.to_json()}


def _costs(stage: Stage, state: State) -> dict[str, Any]:
    return {
        "rounds": state.round,
        "seconds": state.seconds,
        **{name: sum(row.get(name, 0) for row in state.history) for name in TRAFFIC},
        "updates_left_out": sum(len(row["left_out"]) for row in state.history),
        "ended_by": stage.ended_by(state),
    }


def _versions() -> dict[str, str]:
    ours = {"fednas": fednas.__version__, "python": platform.python_version()}
    libraries = {name: version(name) for name in ("lightning", "numpy")}
    return ours | {"torch": str(torch.__version__)} | libraries
