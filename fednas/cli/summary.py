"""What the command prints when a run has ended."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from rich.text import Text

from fednas.console import console, duration, printable, size
from fednas.errors import FedNASError, some_of
from fednas.models.space import CELL_KINDS, NODES
from fednas.spaces import genotype_text
from fednas.spaces.choices import Choices
from fednas.store.stored import FAILED, StoredRun


def conclude(run: StoredRun) -> int:
    """Print the result, and give the exit code."""
    results = run.results
    unsearched = results.get("unsearched_cells", ())
    console.print()
    if any("budget_macs" in client for client in results["clients"]):
        _print_budgets(results["clients"], unsearched)
    elif results["genotype"]:
        _print_network(results["genotype"], unsearched)
    for label, value in _facts(run):
        console.print(Text.assemble((f"{label:16}", "bold"), value))
    if failure := FAILED.get(results["status"]):
        raise FedNASError(f"Training {failure}")
    return 0


def _print_budgets(clients: Sequence[Mapping[str, Any]], unsearched: Sequence[str]) -> None:
    for most in sorted({client["budget_macs"] for client in clients}, reverse=True):
        its = [client for client in clients if client["budget_macs"] == most]
        names = some_of([printable(client["id"]) for client in its])
        console.print(Text(f"Network for {names}", "bold"))
        scores = [client["test_accuracy"] for client in its if "test_accuracy" in client]
        console.print(
            f"  {its[0]['macs']:,} of {most:,} multiply-accumulates, {its[0]['parameters']:,} "
            "parameters" + (f", test accuracy {fmean(scores):.2%}" if scores else "")
        )
        _print_network(its[0]["genotype"], unsearched)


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
    yield "Model", f"{results['model']}, {results['parameters']:,} parameters"
    if nominal := results.get("nominal_epsilon"):
        yield "Privacy", f"none: the seed gave the noise, so epsilon {nominal:.3f} is only nominal"
    elif results.get("epsilon") is not None:
        given = ", which does not cover the given genotype" * bool(run.config["genotype"])
        yield "Privacy", f"epsilon {results['epsilon']:.3f} at delta {results['delta']:g}{given}"
    sent = size(results["bytes_up"] + results["bytes_down"])
    phases = results.get("phases", {})
    search = sum(phases[name]["seconds"] for name in ("shared", "evolution") if name in phases)
    share = f" ({search / results['seconds']:.0%} of it the search)" if search else ""
    yield "Cost", f"{duration(results['seconds'])}{share}, {sent} sent"
    for warning in results.get("warnings", ()):
        yield "Warning", warning
    yield "Folder", str(run.folder)


def _scores(results: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    shown = {name: f"{value:.2%}" for name, value in results.items() if isinstance(value, float)}
    rounds = f"at round {results['selected_round']} of {results['rounds']}"
    yield "Test accuracy", f"{shown['test_accuracy']} {rounds} (validation {shown['val_accuracy']})"
    auroc = "" if results["auroc"] is None else f", AUROC {results['auroc']:.3f}"
    majority = f"the majority class scores {shown['majority_accuracy']}"
    yield "Balanced", f"{shown['test_balanced_accuracy']}{auroc}; {majority}"
    if "test_deviation" in results:
        spread = f"deviation {shown['test_deviation']}, worst tenth {shown['test_worst_tenth']}"
        yield "Over clients", f"weighted mean {shown['test_weighted_accuracy']}, {spread}"
    if "unseen_test_accuracy" in results:
        yield "Unseen clients", shown["unseen_test_accuracy"]
    if "adaptation_gain" in results:
        yield "Adaptation", f"{100 * results['adaptation_gain']:+.2f} points over the global model"
