"""Scores by budget: each method on the same clients, with what their networks cost."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from fednas.report.cell_text import count, limits, percent
from fednas.report.comparison import Comparison
from fednas.report.method import over_seeds
from fednas.report.table_formats import Column, Table
from fednas.report.trial import Trial

COSTS = {"macs": "MACs", "parameters": "Parameters"}
COSTS |= {"megabytes": "Size (MB)", "latency_ms": "Latency (ms)"}
COST_COLUMNS = [Column(*each, count) for each in COSTS.items()]


def records(comparison: Comparison) -> Iterator[dict[str, Any]]:
    """A method without budgets is scored on the clients of the first one's that has some."""
    budgeted = [m.scored[0].budgets for m in comparison.scored if m.scored[0].budgets]
    for method in comparison.scored if budgeted and comparison.example.personalized else ():
        groups: dict[tuple[float, ...], list[str]] = {}
        budgets = method.scored[0].budgets or budgeted[0]
        for name, budget in budgets.items():
            groups.setdefault(tuple(budget.get(cost, 0) for cost in COSTS), []).append(name)
        for _, names in sorted(groups.items()):
            budget, score = budgets[names[0]], comparison.score
            record = {"method": method.label, "budget_macs": budget.get("macs")}
            for key in ("macs", score, "parameters", "megabytes", "latency_ms"):
                means = over_seeds(key, (_mean(trial, names, key) for trial in method.scored))
                record |= means if key == score else {key: means[key]}
            if record[score] is not None:
                record |= {f"budget_{cost}": budget.get(cost) for cost in COSTS}
                yield record | {"budget": limits(budget)}


def _mean(trial: Trial, names: list[str], key: str) -> float | None:
    """Clients without a cost of their own have the run's network."""
    clients = (trial.clients.get(name, {}) for name in names)
    scored = [c for c in clients if c.get("test_accuracy") is not None and not c.get("unseen")]
    values: list[Any] = [each.get(key, trial.results.get(key)) for each in scored]
    return fmean(values) if values and None not in values else None


def table(comparison: Comparison) -> Table:
    columns = [Column("method", "Method"), Column("budget", "Clients' budget"), *COST_COLUMNS]
    columns.append(Column(comparison.score, comparison.score_name, percent))
    legend = "Means over a budget's clients. A method without budgets is scored on the same ones."
    return Table("budgets", "Accuracy by budget", list(records(comparison)), columns, legend)
