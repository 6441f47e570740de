"""Build and write a run's results: results.json, genotype.json and times.csv.

A `Plan` holds the run's settings and clients. `ended` lists each stage (phase) of the run with its
final `State`, which holds its metrics by round and the round that validation selected. A genotype
describes a searched architecture. An `Origin` holds checksums of a data split that a model was
trained on, so that a later run can detect leaked test images. docs/runs.md explains the fields.
"""

import platform
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

import fednas
from fednas.errors import choose_from
from fednas.federation import coverage
from fednas.federation.federated import Federated
from fednas.federation.roster import Member
from fednas.federation.stage import FAILURES, Stage
from fednas.federation.state import CPU_SECONDS, MACS, SCORING_TRAFFIC, SECONDS, State
from fednas.inference.card import common_card
from fednas.models import pretrained
from fednas.planning.origin import ORIGINS, unsearched_cells
from fednas.planning.plan import Plan
from fednas.running import privacy
from fednas.running.run_warnings import HOW_TO_CATCH_UP, EndedStages, collect_warnings
from fednas.site.origin import Origin, shareable
from fednas.store import migrate, stored
from fednas.store.files import write_csv, write_json
from fednas.store.folder import RunFolder
from fednas.store.identity import Identity

TRAFFIC = ("bytes_up", "bytes_down", *SCORING_TRAFFIC)
TOTALS = ("seconds", *TRAFFIC, "updates_left_out")
WITHOUT_MODEL = "sites_without_model"  # in results.json


def build_results(
    plan: Plan, ended: EndedStages, folder: RunFolder, identity: Identity, origins: list[Origin]
) -> dict[str, Any]:
    """Return the contents of results.json. Scores are the last stage's, and costs are totals.

    Args:
        plan: The run's settings and clients.
        ended: Each stage with its final state.
        folder: The run's folder, which holds a private run's count of rounds.
        identity: What the folder records about the run's inputs and software.
        origins: The data splits that this run trained on.
    """
    stage, state = ended[-1]
    assert isinstance(stage, Federated)
    status = FAILURES.get(str(stage.ended_by(state)), "finished")
    selected = state.selected if stage.tested and status != "unanswered" else None
    scores: dict[str, Any] = {"val_accuracy": None, "test_accuracy": None}
    test_accuracies = []
    if selected:
        scores = coverage.published(selected.scores)
        rows = *state.history, scores
        test_accuracies = [
            row["test_accuracy"] for row in rows if row.get("test_accuracy") is not None
        ]
    phases = {phase.name: _stage_costs(phase, final_state) for phase, final_state in ended}
    results: dict[str, Any] = {
        "format": migrate.FORMAT,
        "status": status,
        "personalized": stage.personalized,
        "rounds": state.round,
        "selected_round": selected.snapshot.round if selected else None,
        "selected_by": stage.select,
        **scores,
        "optimistic_test_accuracy": max(test_accuracies, default=None),
        "classes": list(plan.roster.classes),
        "image_size": list(plan.roster.image_size),
        **_describe_clients(plan, stage, state, scores.get("clients")),
        **{cost: sum(phase[cost] for phase in phases.values()) for cost in TOTALS},
        "cpu_seconds": _total_cpu_seconds(plan, ended),
        "device": identity.environment["device"],
        "phases": phases,
        "state_sha256": state.latest.sha256(),
        **plan.roster.facts,
        **_describe_pretrained_weights(stage),
        **privacy.describe_guarantee(plan, folder),
        "origin": _merge_origins(identity, origins),
        "versions": _software_versions(),
    }
    if unsearched := unsearched_cells(plan.settings.genotype):
        results["unsearched_cells"] = unsearched
    for phase, final_state in ended:
        results |= phase.findings(final_state)
    if results["genotype"]:
        results["genotype"] = results["genotype"] | _genotype_history(
            plan, ended, identity, results
        )
    results["global_model"] = _locate_global_model(plan, stage, state, results)
    warnings = collect_warnings(plan, ended, results, identity.code_changed)
    return results | {"warnings": [*identity.faults, *warnings]}


def add_sites_without_model(results: dict[str, Any], unconfirmed: Sequence[str]) -> dict[str, Any]:
    """Return the results with a list of the real sites that lack their model, and a warning.

    Args:
        results: The contents of results.json. A simulation's are returned unchanged.
        unconfirmed: The ids of the sites that have not confirmed that they have their model.
    """
    if not unconfirmed or results.get("simulated") is not False:
        return results
    warnings = list(results["warnings"])
    # Sites that were not even scored already have a warning.
    if scored := [site for site in unconfirmed if site not in results.get(coverage.UNSCORED, ())]:
        names = choose_from(scored)
        warnings.append(f"These sites lack their model: {names}. To deliver it, {HOW_TO_CATCH_UP}.")
    return results | {WITHOUT_MODEL: list(unconfirmed), "warnings": warnings}


def write_results(folder: Path, ended: EndedStages, results: dict[str, Any]) -> None:
    """Write times.csv from the stages' rounds, then genotype.json and results.json, to `folder`."""
    columns = {"round": "round", "seconds": SECONDS, "macs": MACS}
    if results["cpu_seconds"] is not None:
        columns["cpu_seconds"] = CPU_SECONDS
    times = (
        [stage.name, *map(row.get, columns.values())]
        for stage, state in ended
        for row in state.history
    )
    write_csv(folder / stored.TIMES, [["phase", *columns], *times])
    if results["genotype"]:
        write_json(folder / stored.GENOTYPE, results["genotype"])
    write_json(folder / stored.RESULTS, results)  # last: it marks the run as finished


def _describe_clients(
    plan: Plan, stage: Federated, state: State, client_scores: Sequence[dict[str, Any]] | None
) -> dict[str, Any]:
    """Return the fields `clients`, `model`, `parameters` and `macs` of results.json.

    Where clients' networks differ, `parameters` and `macs` are means over the clients.

    Args:
        plan: The run's settings and clients.
        stage: The run's last stage.
        state: That stage's final state.
        client_scores: Each client's scores in a personalized run, and otherwise None.
    """
    entries = []
    costs = []
    for client in plan.roster.clients:
        entry = _describe_client(plan, stage, client)
        if client_scores:
            entry |= client_scores[client.index]
        cost = stage.cost(client.index).known()
        cost["macs"] = entry.get("macs", cost["macs"])  # under search=sampled, its own α sets this
        if plan.recipe.budgets:
            budget = plan.recipe.budgets[client.index]
            entry["budget"] = budget.known()
            if budget.macs:
                entry["budget_macs"] = budget.macs
        genotype = stage.blueprints[client.index].network.genotype
        if genotype and (plan.recipe.budgets or plan.settings.mode.name == "transfer"):
            entry |= cost | {"genotype": genotype}
        elif stage.is_search and not client.train and (common := stage.findings(state)["genotype"]):
            # It has searched nothing itself, but mode=transfer needs a genotype for every client.
            entry["genotype"] = common
        entries.append(entry)
        costs.append(cost)
    means = {name: round(fmean(cost[name] for cost in costs)) for name in ("parameters", "macs")}
    model = "derived" if genotype else plan.settings.model.name
    return {"clients": entries, "model": model, **means}


def _describe_client(plan: Plan, stage: Federated, client: Member) -> dict[str, Any]:
    """Return a client's id and image counts, and flags if it never trained or gets no model."""
    train, val, test = client.sizes
    entry: dict[str, Any] = {"id": client.id, "train": train, "val": val, "test": test}
    if client.index in plan.unseen:
        entry["unseen"] = True
    if not stage.serves(client):
        entry["unserved"] = True
    return entry


def _merge_origins(identity: Identity, origins: list[Origin]) -> list[dict[str, Any]]:
    """List, once each and as JSON, all data splits that the run's model has been trained on.

    Args:
        identity: Holds the splits behind any genotype or weights that the run was given.
        origins: The run's own splits.
    """
    inherited = shareable([origin for splits in identity.origin.values() for origin in splits])
    merged: list[dict[str, Any]] = []
    for origin in (*inherited, *ORIGINS.dump_python(origins, mode="json")):
        if origin not in merged:
            merged.append(origin)
    return merged


def _genotype_history(
    plan: Plan, ended: EndedStages, identity: Identity, results: dict[str, Any]
) -> dict[str, Any]:
    """Return the extra fields of genotype.json: the data that chose it, and its unsearched cells.

    The file may be copied out of the run, so it must carry these itself. A genotype that the run
    searched has the origin in `results`. One that it was given keeps the origin in `identity`.
    """
    origin = shareable(identity.origin.get("genotype", []))
    was_searched = any(stage.is_search for stage, _ in ended)
    if was_searched and not plan.settings.privacy.private:  # ε does not cover checksums of the data
        origin = results["origin"]
    history = {"origin": origin, "unsearched_cells": results.get("unsearched_cells")}
    return {name: value for name, value in history.items() if value}


def _locate_global_model(
    plan: Plan, stage: Federated, state: State, results: dict[str, Any]
) -> dict[str, Any] | None:
    """Say where the run's folder holds the global model, so that it can be loaded without data.

    Args:
        plan: The run's settings and clients.
        stage: The run's last stage.
        state: That stage's final state.
        results: The run's results so far, from which the model's description (card) is made.

    Returns:
        The card, with the checkpoint or the simulated site that has the weights. None if the folder
        holds no whole global model.
    """
    if not (state.selected and stage.tested) or len(set(stage.previous.genotypes)) > 1:
        return None
    card = common_card(stage.blueprints[0], plan.roster, results).to_json()
    if stage.heads_at_sites:
        holders = stage.common_model_holders(state.selected.snapshot)
        if holders and plan.roster.simulated:
            return {"site": holders[0].index, "card": card}
        return None
    if not stage.part(0).network_tensors <= set(state.latest.shared):
        return None
    return {"checkpoint": stage.folder, "card": card}


def _describe_pretrained_weights(stage: Federated) -> dict[str, Any]:
    """Return the checksum of the stage's pretrained weights, and their Hub revisions and licences.

    A field is left out if there is nothing to put in it.
    """
    fields: dict[str, Any] = {}
    if stage.previous.pretrained:
        fields["pretrained_sha256"] = stage.previous.pretrained.sha256
    used = {blueprint.weights for blueprint in stage.blueprints if blueprint.weights}
    for weights in sorted(used, key=str):
        if weights.architecture and weights.revision:
            fields.setdefault("hub_weights", {})[weights.architecture] = {
                "revision": weights.revision,
                "licence": pretrained.licence_of(weights.architecture),
            }
    return fields


def _stage_costs(stage: Stage, state: State) -> dict[str, Any]:
    """Sum up an ended stage: its rounds, seconds, traffic, refused updates, and why it ended."""
    return {
        "rounds": state.round,
        "seconds": state.seconds,
        **{name: sum(row.get(name, 0) for row in state.history) for name in TRAFFIC},
        "updates_left_out": sum(len(row["left_out"]) for row in state.history),
        "ended_by": stage.ended_by(state),
    }


def _total_cpu_seconds(plan: Plan, ended: EndedStages) -> float | None:
    """Add up the CPU time of all rounds. Return None if any is unknown, as with real sites."""
    rows = [row for _, state in ended for row in state.history]
    if plan.roster.simulated and all(CPU_SECONDS in row for row in rows):
        return sum(row[CPU_SECONDS] for row in rows)
    return None


def _software_versions() -> dict[str, str]:
    """Return the versions of FedNAS, Python and the libraries that affect a result."""
    return {
        "fednas": fednas.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "lightning": version("lightning"),
        "numpy": version("numpy"),
    }
