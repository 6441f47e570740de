"""Prints the summary of a run that has ended: its networks, its sites' scores, and its result.

A trial is a stored run with its settings and results. The names and values are the report's own.
A site, or client, is one participant, and an unseen one was kept out of training. A genotype
describes a network's architecture, and α is the architecture weights that a DARTS search trains.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.text import Text

from fednas.cli.table_output import print_table
from fednas.console import console, duration, printable, size
from fednas.errors import FedNASError, choose_from, some_of
from fednas.models.space import CELL_KINDS, NODES
from fednas.report import gain
from fednas.report.cell_text import client_text, fine_tuning_text
from fednas.report.score_names import BALANCED, FINE_TUNING, PLAIN, SCORE_NAMES, WORST_TENTH
from fednas.report.table_formats import Column, ReportTable
from fednas.report.trial import Trial
from fednas.spaces import genotype_text
from fednas.spaces.budget import UNITS
from fednas.spaces.choices import Choices
from fednas.store.stored import FAILED, StoredRun

MAX_LISTED = 30  # networks, and sites. The report has them all.
SEARCH_PHASES = ("shared", "evolution", "budgets", "halving")

Line = tuple[str, str]  # a label and its text


def conclude(run: StoredRun) -> int:
    """Print a run's summary and return the exit code 0, or raise FedNASError if training failed."""
    trial = Trial.of(run)
    results = trial.results
    unsearched_cells = results.get("unsearched_cells", ())
    has_budgets = any(client.keys() & {"budget", "budget_macs"} for client in results["clients"])
    console.print()
    if has_budgets:
        _print_networks_by_budget(results["clients"], unsearched_cells)
    elif results["genotype"]:
        _print_network(results["genotype"], unsearched_cells)

    sites = _sites_table(trial)
    has_gains = any(record["gain"] for record in sites.records)
    has_untrained_site = any(
        client.get("unseen") or not client["train"] for client in results["clients"]
    )
    if sites.records and (has_budgets or has_gains or has_untrained_site or trial.unscored):
        if has_budgets or results["genotype"]:
            console.print()
        print_table(sites.first_rows(MAX_LISTED))
        if has_gains or len(sites.records) > MAX_LISTED:
            console.print()

    lines = list(_result_lines(trial))
    width = max(len(label) for label, _ in lines) + 2
    for label, text in lines:
        console.print(Text.assemble((label.ljust(width), "bold"), text))
    if failure := FAILED.get(results["status"]):
        raise FedNASError(f"Training {failure}")
    return 0


def _print_networks_by_budget(
    clients: Sequence[Mapping[str, Any]], unsearched_cells: Sequence[str]
) -> None:
    """Print the network of each group of clients that share a budget and a genotype.

    Args:
        clients: The clients' entries in results.json.
        unsearched_cells: The kinds of DARTS cell that the search did not have.
    """
    groups = defaultdict(list)
    for client in sorted(clients, key=lambda client: -client.get("budget_macs", math.inf)):
        budget = client.get("budget") or client.get("budget_macs")
        groups[str(budget), str(client["genotype"])].append(client)
    for group in list(groups.values())[:MAX_LISTED]:
        names = some_of([printable(client["id"]) for client in group])
        console.print(Text(f"Network for {names}", "bold"))
        console.print(f"  {_costs_text(group[0])}")
        _print_network(group[0]["genotype"], unsearched_cells)


def _costs_text(client: Mapping[str, Any]) -> str:
    """Format the costs of a client's network beside its limits, as "3.7 of 8 MB, 5.1 ms"."""
    budget = client.get("budget") or {"macs": client.get("budget_macs")}
    parts = []
    for cost, unit in UNITS.items():
        if client.get(cost):
            limit = f" of {budget[cost]:,}" if budget.get(cost) else ""
            parts.append(f"{round(client[cost], 2):,}{limit} {unit}")
    return ", ".join(parts)


def _print_network(genotype_json: Mapping[str, Any], unsearched_cells: Sequence[str]) -> None:
    """Print a network in one line, or DARTS cells node by node.

    Args:
        genotype_json: The network, as results.json stores it.
        unsearched_cells: The kinds of DARTS cell that the search did not have.
    """
    genotype = genotype_text.from_json(genotype_json)
    if isinstance(genotype, Choices):
        console.print(f"  {printable(str(genotype))}")
        return
    for kind in CELL_KINDS:
        console.print(Text(f"{kind.capitalize()} cell", "bold"))
        if kind in unsearched_cells:
            console.print("  not searched: a network of one or two cells has none")
            continue
        for node in NODES:
            terms = [
                f"{operation}({source})"
                for operation, source, target in genotype.edges(kind)
                if target == node
            ]
            console.print(f"  node {node} = {' + '.join(terms)}")


def _sites_table(trial: Trial) -> ReportTable:
    """Make a table of each tested site's score and, where measured, its gain from joining."""
    key = f"test_{trial.measure}"
    records = []
    for site in trial.results.get("sites") or ():
        client = trial.clients[site["id"]]
        site_gain = gain.read_gain(client, trial.measure) if trial.federates else None
        records.append(
            {
                "site": printable(client_text(client)),
                "score": "not scored" if client.get(key) is None else f"{client[key]:.2%}",
                "alone": client[f"alone_{key}"] if site_gain else None,
                "gain": site_gain.text if site_gain else None,
            }
        )
    noun = "site" if trial.has_natural_clients else "client"
    columns = [
        Column("site", noun.capitalize()),
        Column("score", SCORE_NAMES[key], format),
        Column("alone", SCORE_NAMES[f"alone_{key}"], "{:.2%}".format),
        Column("gain", gain.HEADING),
    ]
    legend = gain.explain(noun) if any(record["gain"] for record in records) else ""
    return ReportTable("sites", "", records, columns, legend)


def _result_lines(trial: Trial) -> Iterator[Line]:
    """Yield the summary's last lines: the scores, the model, privacy, cost and warnings."""
    results = trial.results
    if results["status"] == "diverged":
        yield "Diverged", f"in round {results['rounds']}"
    if results["test_accuracy"] is not None:
        yield from _score_lines(results)
        yield from _client_lines(trial)
        yield from _selection_lines(results)
    elif trial.unscored:
        absent = choose_from(trial.unscored)
        yield SCORE_NAMES["test_accuracy"], f"incomplete: {absent} missed the scoring"
    yield "Model", f"{results['model']}, {results['parameters']:,} parameters"
    if "alpha" in results:
        yield "α moved", _alpha_text(results["alpha"])
    if privacy := _privacy_text(trial):
        yield "Privacy", privacy
    yield "Cost", _cost_text(results)
    for warning in results.get("warnings", ()):
        yield "Warning", warning
    yield "Folder", str(trial.run.folder)


def _score_lines(results: Mapping[str, Any]) -> Iterator[Line]:
    """Yield the run's test scores from its results.json, and that of a model that only guesses."""
    for measure in (PLAIN, BALANCED):
        test, validation = results[f"test_{measure}"], results.get(f"val_{measure}")
        validation_text = "withheld by the sites" if validation is None else f"{validation:.2%}"
        yield SCORE_NAMES[f"test_{measure}"], f"{test:.2%} (validation {validation_text})"
    if results["auroc"] is not None:
        yield "AUROC", f"{results['auroc']:.3f}"
    yield (
        "Commonest class",
        f"always predicting it is right {results['majority_accuracy']:.2%} of the time",
    )


def _client_lines(trial: Trial) -> Iterator[Line]:
    """Yield how the scores vary over clients, and the score of those kept out of training."""
    results = trial.results
    if "test_deviation" in results:
        deviation, weighted = results["test_deviation"], results["test_weighted_accuracy"]
        spread = f"accuracies have a deviation of {deviation:.2%}"
        yield "Over clients", f"{spread}, and a mean of {weighted:.2%} if weighted by images"
    worst_key = WORST_TENTH[trial.measure]
    if results.get(worst_key) is not None:
        yield SCORE_NAMES[worst_key], f"{results[worst_key]:.2%}, the lowest-scoring 10% of clients"
    unseen_key = f"unseen_test_{trial.measure}"
    if results.get(unseen_key) is not None:
        unseen = [client["id"] for client in results["clients"] if client.get("unseen")]
        yield SCORE_NAMES[unseen_key], f"{results[unseen_key]:.2%} at {choose_from(unseen)}"
    if "unadapted_test_accuracy" in results:
        accuracy = results["unadapted_test_accuracy"]
        yield "Before adaptation", f"the global model has an accuracy of {accuracy:.2%}"


def _selection_lines(results: Mapping[str, Any]) -> Iterator[Line]:
    """Yield which round's model was scored and what fine-tuning it has, from results.json."""
    if results["selected_round"] == 0:
        yield FINE_TUNING, "none: only the network's last layer was fitted"
        return
    if "tuning_kept" in results:
        yield FINE_TUNING, fine_tuning_text(results["tuning_kept"])
    yield "Selected round", f"{results['selected_round']} of the {results['rounds']} that ran"


def _alpha_text(alpha: Mapping[str, float]) -> str:
    """Say how far α moved from uniform, given the entropies under "alpha" in results.json."""
    owners = {"entropy": "the global α", "client_entropy": "the clients' own"}
    ends = [f"{alpha[key]:.3f} in {owner}" for key, owner in owners.items() if key in alpha]
    start = f"{alpha['uniform_entropy']:.3f} (uniform)"
    return f"an edge's entropy went from {start} to {', and '.join(ends) or 'an unknown value'}"


def _privacy_text(trial: Trial) -> str | None:
    """State the run's differential-privacy guarantee, or return None if it ran without privacy."""
    results = trial.results
    if nominal := results.get("nominal_epsilon"):
        return f"none: the seed gave the noise, so epsilon {nominal:.3f} is only nominal"
    if results.get("epsilon") is None:
        return None
    text = f"epsilon {results['epsilon']:.3f} at delta {results['delta']:g}"
    if trial.settings["genotype"]:
        text += ", which does not cover the given genotype"
    return text


def _cost_text(results: Mapping[str, Any]) -> str:
    """State the run's time, the search's share of it and the traffic, from its results.json."""
    text = duration(results["seconds"])
    phases = results.get("phases", {})
    if search_seconds := sum(phases[name]["seconds"] for name in SEARCH_PHASES if name in phases):
        text += f" ({search_seconds / results['seconds']:.0%} of it the search)"
    text += f", {size(results['bytes_up'] + results['bytes_down'])} sent"
    if scoring := results.get("scoring_bytes_up", 0) + results.get("scoring_bytes_down", 0):
        text += f", and {size(scoring)} more for scoring"
    return text
