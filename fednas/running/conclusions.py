"""What a run found: results.json, genotype.json and times.csv."""

import logging
import platform
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

import fednas
from fednas.console import IN_SUMMARY
from fednas.errors import choose_from
from fednas.federation import coverage
from fednas.federation.federated import Federated
from fednas.federation.stage import FAILURES, Stage
from fednas.federation.state import CPU_SECONDS, MACS, SCORING_TRAFFIC, SECONDS, State
from fednas.inference.card import common_card, licence_warnings
from fednas.models import pretrained
from fednas.planning.origin import ORIGINS, unsearched_cells
from fednas.planning.plan import Plan
from fednas.running import privacy
from fednas.site.origin import Origin, shareable
from fednas.store import migrate, sanity, stored
from fednas.store.files import write_csv, write_json
from fednas.store.folder import RunFolder
from fednas.store.identity import Identity

Ended = Sequence[tuple[Stage, State]]
TRAFFIC = ("bytes_up", "bytes_down", *SCORING_TRAFFIC)
TOTALS = ("seconds", *TRAFFIC, "updates_left_out")
CHANGED_CODE = "Your own code changed during this run, so its earlier rounds ran with other code."
WITHOUT_MODEL = "sites_without_model"  # in results.json
NO_COMMON_MODEL = (
    "With these settings, part of each network stays with the client that trains it, so there is "
    "no whole common one. mode=global makes one."
)
HOW_TO_CATCH_UP = "repeat `fednas serve` without --deadline, while they run `fednas join` again"

log = logging.getLogger(__name__)


def results_of(
    plan: Plan, ended: Ended, folder: RunFolder, began: Identity, origins: list[Origin]
) -> dict[str, Any]:
    """Scores and rounds are the last stage's, and costs are totals."""
    (stage, state), roster = ended[-1], plan.roster
    assert isinstance(stage, Federated)
    status = FAILURES.get(str(stage.ended_by(state)), "finished")
    selected = state.selected if stage.tested and status != "unanswered" else None
    scores: dict[str, Any] = {"val_accuracy": None, "test_accuracy": None}
    if selected:
        scores = coverage.published(selected.scores)
    scored_rounds = (*state.history, scores) if selected else ()
    tests = [row["test_accuracy"] for row in scored_rounds if row.get("test_accuracy") is not None]
    phases = {each.name: _costs(each, its) for each, its in ended}
    met = shareable([each for given in began.origin.values() for each in given])
    met += ORIGINS.dump_python(origins, mode="json")
    results: dict[str, Any] = {
        "format": migrate.FORMAT,
        "status": status,
        "personalized": stage.personalized,
        "rounds": state.round,
        "selected_round": selected.snapshot.round if selected else None,
        "selected_by": stage.select,
        **scores,
        "optimistic_test_accuracy": max(tests, default=None),
        "classes": list(roster.classes),
        "image_size": list(roster.image_size),
        **_clients_and_networks(plan, stage, state, scores.get("clients")),
        **{cost: sum(each[cost] for each in phases.values()) for cost in TOTALS},
        "cpu_seconds": _cpu_seconds(plan, ended),
        "device": began.environment["device"],
        "phases": phases,
        "state_sha256": state.latest.sha256(),
        **roster.facts,
        **(
            {"pretrained_sha256": stage.previous.pretrained.sha256}
            if stage.previous.pretrained
            else {}
        ),
        **({"hub_weights": hub_weights} if (hub_weights := _hub_weights(stage)) else {}),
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
        history: dict[str, Any] = {"origin": shareable(began.origin.get("genotype", []))}
        if chosen and not plan.settings.privacy.private:  # whose ε does not cover checksums
            history["origin"] = results["origin"]
        history["unsearched_cells"] = results.get("unsearched_cells")
        results["genotype"] = results["genotype"] | {k: x for k, x in history.items() if x}
    results["global_model"] = _global_model(plan, stage, state, results)

    of_scores = list(sanity.of_run(results))
    of_stages = [warning for each, its in ended for warning in each.warnings(its)]
    if plan.settings.secure_aggregation:
        of_stages += _lone_round_warnings(ended)
    of_scores += _unscored_warnings(results, roster.simulated)
    others = [*roster.warnings, *of_scores, *of_stages, *licence_warnings(hub_weights)]
    if withheld := results.get("withheld_scores"):
        others.append(
            f"The sites' scores leave out {choose_from(withheld)}: too few test images for a "
            "figure of one site. A real site sets that number with --min-images."
        )
    if unserved := [client["id"] for client in results["clients"] if client.get("unserved")]:
        others.append(
            f"These clients have only test images, and get no model: {choose_from(unserved)}. "
            f"{NO_COMMON_MODEL}"
        )
    if began.code_changed:
        others.append(CHANGED_CODE)
    for warning in others:
        log.warning("%s", warning, extra={IN_SUMMARY: warning in of_scores})
    return results | {"warnings": [*began.faults, *others]}


def with_deliveries(results: dict[str, Any], unconfirmed: Sequence[str]) -> dict[str, Any]:
    """Add the real sites that have not confirmed that they hold their model."""
    if not unconfirmed or results.get("simulated") is not False:
        return results
    warnings = list(results["warnings"])
    if scored := [site for site in unconfirmed if site not in results.get(coverage.UNSCORED, ())]:
        names = choose_from(scored)
        warnings.append(f"These sites lack their model: {names}. To deliver it, {HOW_TO_CATCH_UP}.")
    return results | {WITHOUT_MODEL: list(unconfirmed), "warnings": warnings}


def _lone_round_warnings(ended: Ended) -> Iterator[str]:
    for stage, state in ended:
        if isinstance(stage, Federated) and stage.learner.has_global_model:
            rows = [row for row in state.history if row.get("absent") and row["clients"] < 2]
            if rows:
                yield (
                    f"In {len(rows)} of the {state.round} rounds of the {stage.name} phase, fewer "
                    "than two sites answered, so secure aggregation let no update through. More "
                    "rounds, with the sites present, make up for that."
                )


def _unscored_warnings(results: Mapping[str, Any], simulated: bool) -> Iterator[str]:
    if not (unscored := results.get(coverage.UNSCORED)):
        return
    warning = f"These sites were not scored: {choose_from(unscored)}. No pooled score covers them."
    if (accuracy := results[coverage.PARTIAL].get("test_accuracy")) is not None:
        warning += f" The others alone have a test accuracy of {accuracy:.2%}."
    if not simulated:
        warning += f" To score them and give them their model, {HOW_TO_CATCH_UP}."
    yield warning


def write(folder: Path, ended: Ended, results: dict[str, Any]) -> None:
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


def _clients_and_networks(
    plan: Plan, stage: Federated, state: State, own_scores: Any
) -> dict[str, Any]:
    """Where clients' networks differ, the run's sizes are their means."""
    clients, costs = [], []
    for index, member in enumerate(plan.roster.clients):
        train, val, test = member.sizes
        client: dict[str, Any] = {"id": member.id, "train": train, "val": val, "test": test}
        client |= {"unseen": True} if index in plan.unseen else {}
        client |= {} if stage.serves(member) else {"unserved": True}
        client |= own_scores[index] if own_scores else {}
        cost = stage.cost(index).known()
        cost["macs"] = client.get("macs", cost["macs"])  # its own, where that depends on its α
        if plan.recipe.budgets:
            client |= {"budget": plan.recipe.budgets[index].known()}
            client |= {"budget_macs": most} if (most := plan.recipe.budgets[index].macs) else {}
        genotype = stage.blueprints[index].network.genotype
        if genotype and (plan.recipe.budgets or plan.settings.mode.name == "transfer"):
            client |= cost | {"genotype": genotype}
        elif stage.chooses and not member.train and (common := stage.findings(state)["genotype"]):
            client["genotype"] = common  # for mode=transfer, which needs every client's
        clients.append(client)
        costs.append(cost)
    means = {name: round(fmean(each[name] for each in costs)) for name in ("parameters", "macs")}
    model = "derived" if genotype else plan.settings.model.name
    return {"clients": clients, "model": model, **means}


def _global_model(plan: Plan, stage: Federated, state: State, results: dict[str, Any]) -> Any:
    """How to load the common model without the data, if the run's folder has a whole one."""
    if not (state.selected and stage.tested) or len(set(stage.previous.genotypes)) > 1:
        return None
    card = common_card(stage.blueprints[0], plan.roster, results).to_json()
    if stage.heads_at_sites:
        holders = stage.common_model_holders(state.selected.snapshot)
        return (
            {"site": holders[0].index, "card": card} if holders and plan.roster.simulated else None
        )
    if not stage.part(0).network_tensors <= set(state.latest.shared):
        return None
    return {"checkpoint": stage.folder, "card": card}


def _hub_weights(stage: Federated) -> dict[str, dict[str, str | None]]:
    """Give the revision and the licence of the Hub's weights in the run's models, by name."""
    used = {blueprint.weights for blueprint in stage.blueprints}
    return {
        x.architecture: {"revision": x.revision, "licence": pretrained.licence_of(x.architecture)}
        for x in sorted(filter(None, used), key=str)
        if x.architecture and x.revision
    }


def _costs(stage: Stage, state: State) -> dict[str, Any]:
    return {
        "rounds": state.round,
        "seconds": state.seconds,
        **{name: sum(row.get(name, 0) for row in state.history) for name in TRAFFIC},
        "updates_left_out": sum(len(row["left_out"]) for row in state.history),
        "ended_by": stage.ended_by(state),
    }


def _cpu_seconds(plan: Plan, ended: Ended) -> float | None:
    """None unless all of it is known. Real sites do not tell theirs."""
    rows = [row for _, state in ended for row in state.history]
    if plan.roster.simulated and all(CPU_SECONDS in row for row in rows):
        return sum(row[CPU_SECONDS] for row in rows)
    return None


def _versions() -> dict[str, str]:
    ours = {"fednas": fednas.__version__, "python": platform.python_version()}
    libraries = {name: version(name) for name in ("lightning", "numpy")}
    return ours | {"torch": str(torch.__version__)} | libraries
