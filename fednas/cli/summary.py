"""What the command prints when a run has ended."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.text import Text

from fednas.console import console, duration, size
from fednas.models.space import CELL_KINDS, NODES
from fednas.spaces import genotype_text
from fednas.store.stored import StoredRun


def print_summary(run: StoredRun) -> None:
    results = run.results
    console.print()
    if results["genotype"]:
        _print_cells(results["genotype"])
    for label, value in _facts(run):
        console.print(Text.assemble((f"{label:16}", "bold"), value))


def _print_cells(fields: Mapping[str, Any]) -> None:
    genotype = genotype_text.from_json(fields)
    for kind in CELL_KINDS:
        console.print(Text(f"{kind.capitalize()} cell", "bold"))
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
    if results.get("epsilon") is not None:
        yield "Privacy", f"epsilon {results['epsilon']:.3f} at delta {results['delta']:g}"
    sent = size(results["bytes_up"] + results["bytes_down"])
    yield "Cost", f"{duration(results['seconds'])}, {sent} sent"
    yield "Folder", str(run.folder)


def _scores(results: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield (
        "Test accuracy",
        f"{results['test_accuracy']:.2%} at round {results['selected_round']} of "
        f"{results['rounds']} (validation {results['val_accuracy']:.2%})",
    )
    auroc = "" if results["auroc"] is None else f", AUROC {results['auroc']:.3f}"
    yield (
        "Balanced",
        f"{results['test_balanced_accuracy']:.2%}{auroc}; "
        f"the majority class scores {results['majority_accuracy']:.2%}",
    )
    if "test_deviation" in results:
        yield (
            "Over clients",
            f"weighted mean {results['test_weighted_accuracy']:.2%}, deviation "
            f"{results['test_deviation']:.2%}, worst tenth {results['test_worst_tenth']:.2%}",
        )
    if "unseen_test_accuracy" in results:
        yield "Unseen clients", f"{results['unseen_test_accuracy']:.2%}"
    if "adaptation_gain" in results:
        yield "Adaptation", f"{100 * results['adaptation_gain']:+.2f} points over the global model"
