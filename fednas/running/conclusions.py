"""What a run found: the content of results.json, and times.csv."""

import logging
import platform
from collections.abc import Sequence
from importlib.metadata import version
from statistics import fmean
from typing import Any

import torch

import fednas
from fednas.console import IN_SUMMARY
from fednas.federation.federated import Federated
from fednas.federation.stage import FAILURES, Stage
from fednas.federation.state import SCORING_TRAFFIC, State
from fednas.inference.card import card_of
from fednas.planning.plan import Plan
from fednas.running import privacy
from fednas.site.origin import Origin
from fednas.store import doubts, migrate
from fednas.store.folder import RunFolder
from fednas.store.tables import write_times

TRAFFIC = ("bytes_up", "bytes_down", *SCORING_TRAFFIC)
CHANGED_CODE = "Your own code changed during this run, so its earlier rounds ran with other code."

log = logging.getLogger(__name__)


def results_of(
    plan: Plan,
    ended: Sequence[tuple[Stage, State]],
    folder: RunFolder,
    own_origins: Sequence[Origin],
    faults: Sequence[str],
) -> dict[str, Any]:
    """Scores and rounds are the last stage's, and costs are totals."""
    (stage, state), roster, began = ended[-1], plan.roster, folder.identity()
    assert isinstance(stage, Federated)
    status = FAILURES.get(str(stage.ended_by(state)), "finished")
    selected = state.selected if stage.tested and status != "unanswered" else None
    scores = dict(selected.scores) if selected else {}
    tests = [row["test_accuracy"] for row in state.history if selected and "test_accuracy" in row]
    phases = {each.name: _costs(its) | {"ended_by": each.ended_by(its)} for each, its in ended}
    results: dict[str, Any] = {
        "format": migrate.FORMAT,
        "status": status,
        "rounds": state.round,
        "selected_round": selected.snapshot.round if selected else None,
        "selected_by": stage.select,
        "val_accuracy": None,
        "test_accuracy": None,
        **scores,
        "optimistic_test_accuracy": max(tests, default=None),
        "classes": list(roster.classes),
        "image_size": list(roster.image_size),
        **_clients_and_networks(plan, stage, scores.get("clients")),
        **{
            cost: sum(costs[cost] for costs in phases.values())
            for cost in ("seconds", *TRAFFIC, "updates_left_out")
        },
        "phases": phases,
        "state_sha256": state.latest.sha256(),
        **roster.facts,
        **({"pretrained_sha256": stage.given.pretrained.sha256} if stage.given.pretrained else {}),
        **privacy.spent(plan, folder),
        "versions": _versions(),
    }
    for each, its in ended:
        results |= each.findings(its)

    own, given = [each.model_dump(mode="json") for each in own_origins], dict(began.origin)
    results["origin"] = _distinct([*given.get("genotype", ()), *given.get("pretrained", ()), *own])
    if results["genotype"]:
        chosen = any(each.chooses for each, _ in ended)
        met = {"origin": results["origin"] if chosen else given.get("genotype")}
        met["unsearched_cells"] = results.get("unsearched_cells")
        results["genotype"] = results["genotype"] | {key: met[key] for key in met if met[key]}
    results["global_model"] = _global_model(plan, stage, state, results)

    of_scores = list(doubts.of_run(results))
    of_stages = [warning for each, its in ended for warning in each.warnings(its)]
    others = [*roster.warnings, *of_scores, *of_stages, *[CHANGED_CODE] * began.code_changed]
    for warning in others:
        log.warning("%s", warning, extra={IN_SUMMARY: warning in of_scores})
    write_times(folder.path, {each.name: its.history for each, its in ended})
    return results | {"warnings": [*faults, *others]}


def _clients_and_networks(
    plan: Plan, stage: Federated, own_scores: list[dict[str, Any]] | None
) -> dict[str, Any]:
    """Where clients' networks differ, the run's sizes are their means."""
    clients, costs = [], []
    one_for_all = plan.settings.mode.name != "transfer"
    for member, blueprint in zip(plan.roster.clients, stage.blueprints, strict=True):
        client: dict[str, Any] = {
            "id": member.id,
            **dict(zip(("train", "val", "test"), member.sizes, strict=True)),
        }
        client |= {"unseen": True} if member.index in plan.unseen else {}
        client |= own_scores[member.index] if own_scores else {}
        # A client reports its own cost where that depends on its α.
        costs.append(
            stage.cost(member.index).known() | {x: client[x] for x in client.keys() & {"macs"}}
        )
        if plan.budgets:
            budget = plan.budgets[member.index]
            client |= {"budget": budget.known()} | (
                {"budget_macs": budget.macs} if budget.macs else {}
            )
        if blueprint.network.genotype and (plan.budgets or not one_for_all):
            client |= costs[-1] | {"genotype": blueprint.network.genotype}
        clients.append(client)
    model = "derived" if stage.blueprints[0].network.genotype else plan.settings.model.name
    means = {name: round(fmean(each[name] for each in costs)) for name in ("parameters", "macs")}
    return {"clients": clients, "model": model, **means}


def _global_model(
    plan: Plan, stage: Federated, state: State, results: dict[str, Any]
) -> dict[str, Any] | None:
    """How to load the server's model without the data, if the server has a whole one."""
    if results["test_accuracy"] is None or len(stage.parts(plan.roster.clients)) > 1:
        return None
    if not stage.learner.network.state_dict().keys() <= set(state.latest.shared):
        return None
    accuracy = results.get("unadapted_test_accuracy" if stage.personalized else "test_accuracy")
    facts = {"round": results["selected_round"], "test_accuracy": accuracy}
    card = card_of(stage.blueprints[0], plan.roster, **facts, origin=results["origin"])
    return {"checkpoint": stage.folder, "card": card.to_json()}


def _costs(state: State) -> dict[str, Any]:
    return {
        "rounds": state.round,
        "seconds": state.seconds,
        **{name: sum(row.get(name, 0) for row in state.history) for name in TRAFFIC},
        "updates_left_out": sum(len(row["left_out"]) for row in state.history),
    }


def _distinct(origins: list[Any]) -> list[Any]:
    return [each for at, each in enumerate(origins) if each not in origins[:at]]


def _versions() -> dict[str, str]:
    found = {"fednas": fednas.__version__, "python": platform.python_version()}
    return (
        found | {"torch": str(torch.__version__)} | {x: version(x) for x in ("lightning", "numpy")}
    )
