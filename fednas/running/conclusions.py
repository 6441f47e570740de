"""What a run found, written once its last stage has ended."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from fednas.console import IN_SUMMARY
from fednas.federation.evolution import Evolution
from fednas.federation.state import CANDIDATES, State
from fednas.inference.card import Card
from fednas.models.size import count_macs, count_parameters
from fednas.models.skeleton import FEWEST_WITH_NORMAL_CELL
from fednas.planning.plan import Plan, Stage, searched_genotype
from fednas.running import ledger, soundness
from fednas.spaces import genotype_text
from fednas.store import doubts, stored
from fednas.store.files import write_json
from fednas.store.folder import RunFolder
from fednas.store.results import summarize, write_times

COLLAPSED_IDENTITIES = 5  # of a normal cell's 8 edges
STILL_ALPHA = 0.01  # ten times the deviation of α's random start

log = logging.getLogger(__name__)


def write(
    plan: Plan,
    ended: Sequence[tuple[Stage, State]],
    folder: RunFolder,
    prepared: Mapping[str, State],
) -> None:
    stage, state = ended[-1]
    shelf = folder.checkpoints(stage.checkpoint_name)
    results = summarize([(each.phase, its_state) for each, its_state in ended], shelf, prepared)
    genotype = _genotype(stage, state)
    results["image_size"] = list(plan.spec.image_size)
    _describe_networks(plan, stage, results)
    if plan.evolves:
        results["candidates"] = list(_candidates(plan, prepared[Evolution.name]))
    if plan.pretrained:
        results["pretrained_sha256"] = plan.pretrained.sha256
    results |= ledger.spent(plan, folder)
    results["global_model"] = _global_model(plan, stage, state, results)
    results["genotype"] = genotype and genotype_text.to_json(genotype)
    has_cells = plan.searches or (plan.evolves and plan.settings.in_darts)
    if has_cells and plan.settings.model.cells < FEWEST_WITH_NORMAL_CELL:
        results["unsearched_cells"] = ["normal"]
    results["warnings"] = _warnings(plan, ended[0][1], results)
    states = {**prepared, **{each.phase.name: its for each, its in ended}}
    write_times(folder.path, {name: its.history for name, its in states.items()})
    if genotype:
        write_json(folder.path / stored.GENOTYPE, results["genotype"])
    write_json(folder.path / stored.RESULTS, results)  # last: it marks the run as finished


def _warnings(plan: Plan, first: State, results: dict[str, Any]) -> list[str]:
    of_data, of_scores = plan.federation.images.warnings, list(doubts.of_run(results))
    of_search = list(_search_warnings(plan, first, results))
    for warning in (*of_data, *of_scores, *of_search):
        log.warning("%s", warning, extra={IN_SUMMARY: warning in of_scores})
    # The run said these as it started.
    faults = [fault.text for fault in soundness.faults(plan)]
    return [*of_data, *faults, *of_scores, *of_search]


def _candidates(plan: Plan, searched: State) -> Iterator[dict[str, Any]]:
    for row in searched.history:
        for each in row[CANDIDATES]:
            facts = {name: value for name, value in each.items() if name != "point"}
            text = str(plan.space.genotype(each["point"]))
            yield {"generation": row["round"], **facts, "network": text}


def _genotype(stage: Stage, state: State) -> Any:
    if stage.phase.name == "search":
        return None if state.diverged else searched_genotype(stage.phase, state)
    return stage.genotypes[0] if len(set(stage.genotypes)) == 1 else None


def _describe_networks(plan: Plan, stage: Stage, results: dict[str, Any]) -> None:
    """The network that was scored. Where clients' networks differ, its sizes are their means."""
    # A client reports its own cost where that depends on its α.
    sizes = [
        size | {"macs": client.get("macs", size["macs"])}
        for size, client in zip(network_sizes(plan, stage), results["clients"], strict=True)
    ]
    results["model"] = "derived" if stage.genotypes else plan.settings.model.name
    results |= {name: round(fmean(each[name] for each in sizes)) for name in sizes[0]}
    for client, most in zip(results["clients"], plan.budgets, strict=False):
        client["budget_macs"] = most
    if plan.budgets or (plan.settings.mode.name == "transfer" and stage.genotypes):
        for client, size, genotype in zip(results["clients"], sizes, stage.genotypes, strict=True):
            client |= size | {"genotype": genotype_text.to_json(genotype)}


def network_sizes(plan: Plan, stage: Stage) -> list[dict[str, int]]:
    """By client."""
    sizes = {}
    for key, blueprint in {each.key: each for each in stage.phase.blueprints}.items():
        network = blueprint.build().network
        sizes[key] = {
            "parameters": count_parameters(network),
            "macs": count_macs(network, plan.spec),
        }
    return [sizes[each.key] for each in stage.phase.blueprints]


def _global_model(
    plan: Plan, stage: Stage, state: State, results: dict[str, Any]
) -> dict[str, Any] | None:
    """How to load the server's model without the data, if the server has a whole one."""
    phase = stage.phase
    if results["test_accuracy"] is None or len(set(stage.genotypes)) > 1:
        return None
    if not phase.learner.network.state_dict().keys() <= set(state.latest.shared):
        return None
    classes = plan.federation.images.classes
    card = Card.of(
        phase.blueprints[0].network, classes, plan.dataset, plan.settings.model.model_extra
    ).decoded_as(plan.federation.images.pixels.decoding)
    accuracy = results.get("unadapted_test_accuracy" if phase.personalized else "test_accuracy")
    facts = {"round": results["selected_round"], "test_accuracy": accuracy}
    return {"checkpoint": stage.checkpoint_name, "card": card.to_json() | facts}


def _search_warnings(plan: Plan, search: State, results: dict[str, Any]) -> Iterator[str]:
    last = search.history[-1]
    if search.diverged or "identities" not in last:
        return
    if last["identities"] >= COLLAPSED_IDENTITIES and "unsearched_cells" not in results:
        yield (
            f"The search has collapsed: {last['identities']} of the normal cell's 8 edges are "
            "identities. Set search.max_identities=2, or search.warmup_rounds."
        )
    if plan.settings.alpha_lr == 0:
        return
    spread = last["alpha_spread"]
    # Privacy's noise spreads α too, without any help from the data.
    noise = plan.noise * plan.settings.privacy.clip / plan.clients_per_round * search.round**0.5
    if spread < STILL_ALPHA:
        yield (
            f"α has hardly moved (its spread is {spread:.4f}, from 0.001), so the genotype is "
            "mostly noise. Raise alpha_lr or rounds."
        )
    elif spread < math.sqrt(2) * noise:
        yield (
            f"α's spread is {spread:.4f}, and privacy's noise alone gives about {noise:.4f}, so "
            "the genotype is mostly noise. Raise alpha_lr, privacy.alpha_share or the clients."
        )
