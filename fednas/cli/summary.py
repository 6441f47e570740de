"""What the command prints when a run has ended."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from rich.table import Table
from rich.text import Text

from fednas.console import console, duration, printable, size
from fednas.errors import FedNASError, choose_from, some_of
from fednas.models.space import CELL_KINDS, NODES
from fednas.spaces import genotype_text
from fednas.spaces.budget import UNITS
from fednas.spaces.choices import Choices
from fednas.store.stored import FAILED, StoredRun

LISTED = 30  # networks, and sites. The report has them all.
TRAFFIC = ("bytes_up", "bytes_down", "scoring_bytes_up", "scoring_bytes_down")
SEARCHES = ("shared", "evolution", "budgets", "halving")


def conclude(run: StoredRun) -> int:
    """Print the result, and give the exit code."""
    results = run.results
    unsearched = results.get("unsearched_cells", ())
    console.print()
    if any(client.keys() & {"budget", "budget_macs"} for client in results["clients"]):
        _print_budgets(results["clients"], unsearched)
    elif results["genotype"]:
        _print_network(results["genotype"], unsearched)
    compares = run.config["baseline"]["name"] != "local" and any(
        "alone_test_accuracy" in client for client in results["clients"]
    )
    has_testing_site = not all(client["train"] for client in results["clients"])
    if "sites" in results and (compares or has_testing_site or "unscored" in results):
        _print_sites(results, compares)
    for label, value in _facts(run):
        console.print(Text.assemble((f"{label:16}", "bold"), value))
    if failure := FAILED.get(results["status"]):
        raise FedNASError(f"Training {failure}")
    return 0


def _print_budgets(clients: Sequence[Mapping[str, Any]], unsearched: Sequence[str]) -> None:
    groups = defaultdict(list)
    for client in sorted(clients, key=lambda each: -each.get("budget_macs", math.inf)):
        groups[
            str(client.get("budget") or client.get("budget_macs")), str(client["genotype"])
        ].append(client)
    for its in list(groups.values())[:LISTED]:
        names = some_of([printable(client["id"]) for client in its])
        console.print(Text(f"Network for {names}", "bold"))
        scores = [client["test_accuracy"] for client in its if "test_accuracy" in client]
        budget, facts = its[0].get("budget") or {"macs": its[0].get("budget_macs")}, []
        for name in filter(its[0].get, UNITS):
            most = f" of {budget[name]:,}" if budget.get(name) else ""
            facts.append(f"{round(its[0][name], 2):,}{most} {UNITS[name]}")
        if scores:
            at_some = "" if len(scores) == len(its) else f" at {len(scores)} of these {len(its)}"
            facts.append(f"test accuracy {fmean(scores):.2%}{at_some}")
        console.print(f"  {', '.join(facts)}")
        _print_network(its[0]["genotype"], unsearched)


def _print_sites(results: Mapping[str, Any], compares: bool) -> None:
    """Print each site's score by the measure that selects, and if it `compares`, its gain."""
    measure = "balanced_accuracy" if results["selected_by"] == "balanced_accuracy" else "accuracy"
    headings = ["Site", f"Test {measure.replace('_', ' ')}"]
    table = Table(*headings, *(["Alone", "Gain"] if compares else []), box=None)
    clients = {client["id"]: client for client in results["clients"]}
    for site in results["sites"][:LISTED]:
        joined = site[f"test_{measure}"]
        alone = clients[site["id"]].get(f"alone_test_{measure}")
        cells = ["not scored" if joined is None else f"{joined:.2%}"]
        if compares and alone is not None:
            cells += [f"{alone:.2%}", f"{100 * (joined - alone):+.2f}"]
        table.add_row(printable(site["id"]), *cells)
    console.print(table)


def _print_network(fields: Mapping[str, Any], unsearched: Sequence[str]) -> None:
    genotype = genotype_text.from_json(fields)
    if isinstance(genotype, Choices):
        console.print(f"  {printable(str(genotype))}")
        return
    for kind in CELL_KINDS:
        console.print(Text(f"{kind.capitalize()} cell", "bold"))
        if kind in unsearched:
            console.print("  not searched: a network of one or two cells has none")
            continue
        for node in NODES:
            terms = (f"{op}({source})" for op, source, to in genotype.edges(kind) if to == node)
            console.print(f"  node {node} = {' + '.join(terms)}")


def _facts(run: StoredRun) -> Iterator[tuple[str, str]]:
    results = run.results
    if results["status"] == "diverged":
        yield "Diverged", f"in round {results['rounds']}"
    if results["test_accuracy"] is not None:
        yield from _scores(results)
    elif "unscored" in results:
        yield "Test accuracy", f"incomplete: {choose_from(results['unscored'])} missed the scoring"
    yield "Model", f"{results['model']}, {results['parameters']:,} parameters"
    if "alpha" in results:
        yield "α moved", _alpha_movement(results["alpha"])
    if nominal := results.get("nominal_epsilon"):
        yield "Privacy", f"none: the seed gave the noise, so epsilon {nominal:.3f} is only nominal"
    elif results.get("epsilon") is not None:
        given = ", which does not cover the given genotype" * bool(run.config["genotype"])
        yield "Privacy", f"epsilon {results['epsilon']:.3f} at delta {results['delta']:g}{given}"
    sent = size(sum(results.get(name, 0) for name in TRAFFIC))
    phases = results.get("phases", {})
    search = sum(phases[name]["seconds"] for name in SEARCHES if name in phases)
    share = f" ({search / results['seconds']:.0%} of it the search)" if search else ""
    yield "Cost", f"{duration(results['seconds'])}{share}, {sent} sent"
    for warning in results.get("warnings", ()):
        yield "Warning", warning
    yield "Folder", str(run.folder)


def _alpha_movement(alpha: Mapping[str, float]) -> str:
    owners = {"entropy": "the global α", "client_entropy": "the clients' own"}
    ends = [f"{alpha[key]:.3f} in {owner}" for key, owner in owners.items() if key in alpha]
    start = f"{alpha['uniform_entropy']:.3f} (uniform)"
    return f"an edge's entropy went from {start} to {', and '.join(ends) or 'an unknown value'}"


def _scores(results: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    shown = {name: f"{value:.2%}" for name, value in results.items() if isinstance(value, float)}
    rounds = f"at round {results['selected_round']} of {results['rounds']}"
    validation = shown.get("val_accuracy", "withheld by the sites")
    yield "Test accuracy", f"{shown['test_accuracy']} {rounds} (validation {validation})"
    auroc = "" if results["auroc"] is None else f", AUROC {results['auroc']:.3f}"
    majority = f"the majority class scores {shown['majority_accuracy']}"
    yield "Balanced", f"{shown['test_balanced_accuracy']}{auroc}; {majority}"
    if "test_deviation" in results:
        spread = f"deviation {shown['test_deviation']}, worst tenth {shown['test_worst_tenth']}"
        yield "Over clients", f"weighted mean {shown['test_weighted_accuracy']}, {spread}"
    if "unseen_test_accuracy" in results:
        yield "Unseen clients", shown["unseen_test_accuracy"]
    if "tuning_kept" in results:
        kept = results["tuning_kept"]
        yield "Tuning kept", "none: the closed-form head alone" if kept == "head" else kept
    if "adaptation_gain" in results:
        yield "Adaptation", f"{100 * results['adaptation_gain']:+.2f} points over the global model"
