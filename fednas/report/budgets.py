"""Scores by budget: each method on the same clients, with what their networks cost."""

from collections.abc import Iterator
from statistics import fmean, stdev
from typing import NamedTuple

from fednas.report.comparison import Comparison
from fednas.report.method import Method
from fednas.report.trial import Trial


class Outcome(NamedTuple):
    """Means over seeds."""

    method: Method
    budget_macs: int
    macs: float
    accuracy: float
    deviation: float | None


def by_budget(trial: Trial) -> dict[int, list[int]]:
    """The places of each budget's clients, from the lowest budget."""
    places: dict[int, list[int]] = {}
    for at, client in enumerate(trial.results["clients"]):
        if "budget_macs" in client:
            places.setdefault(client["budget_macs"], []).append(at)
    return dict(sorted(places.items()))


def outcomes(comparison: Comparison) -> Iterator[Outcome]:
    """A method without budgets is scored on the clients of the first one's that has some."""
    budgeted = [found for each in comparison.scored if (found := by_budget(each.first))]
    if not (budgeted and comparison.first.personalized):
        return
    for method in comparison.scored:
        for most, places in (by_budget(method.first) or budgeted[0]).items():
            seeds = [seed for trial in method.scored if (seed := _on_clients(trial, places))]
            if seeds:
                costs, scores = zip(*seeds, strict=True)
                deviation = stdev(scores) if len(scores) > 1 else None
                yield Outcome(method, most, fmean(costs), fmean(scores), deviation)


def _on_clients(trial: Trial, places: list[int]) -> tuple[float, float] | None:
    clients = [each for at in places if not (each := trial.results["clients"][at]).get("unseen")]
    if not clients:
        return None
    macs = fmean(each.get("macs", trial.results["macs"]) for each in clients)
    return macs, fmean(each["test_accuracy"] for each in clients)
