"""The table of scores by budget: each method on the same clients, with what their networks cost.

A budget is a client's limits on its network, such as multiply-accumulates (MACs) or latency. A
comparison is the methods that share a table, and a trial is one stored run of a method.
"""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from fednas.report.cell_text import abbreviate, budget_text, percent
from fednas.report.comparison import Comparison
from fednas.report.method_runs import mean_and_deviation
from fednas.report.table_formats import Column, ReportTable
from fednas.report.trial import Trial

NETWORK_COSTS = {  # the heading of each key of results.json
    "macs": "MACs",
    "parameters": "Parameters",
    "megabytes": "Size (MB)",
    "latency_ms": "Latency (ms)",
}
COST_COLUMNS = [Column(key, heading, abbreviate) for key, heading in NETWORK_COSTS.items()]


def table(comparison: Comparison) -> ReportTable:
    """Make the table with a row for each method and budget."""
    columns = [
        Column("method", "Method"),
        Column("budget", "Clients' budget"),
        *COST_COLUMNS,
        Column(comparison.score_key, comparison.score_name, percent),
    ]
    legend = (
        "Each figure is the mean over the clients that have that budget. A method that ran without "
        "budgets is scored on the same groups of clients."
    )
    return ReportTable("budgets", "Accuracy by budget", list(records(comparison)), columns, legend)


def records(comparison: Comparison) -> Iterator[dict[str, Any]]:
    """Yield the mean score and costs of each method on the clients of each budget.

    A method without budgets takes the groups of clients from the first method that has budgets.
    Nothing is yielded unless some method has budgets and each client has a model of its own.
    """
    all_budgets = [method.scored[0].budgets for method in comparison.scored]
    default_budgets = next(filter(None, all_budgets), None)
    if not (default_budgets and comparison.example.personalized):
        return
    score_key = comparison.score_key
    for method in comparison.scored:
        budgets = method.scored[0].budgets or default_budgets
        for client_ids in _group_by_budget(budgets):
            budget = budgets[client_ids[0]]
            record = {"method": method.label, "budget_macs": budget.get("macs")}
            for key in ("macs", score_key, "parameters", "megabytes", "latency_ms"):
                by_seed = (_mean_over_clients(trial, client_ids, key) for trial in method.scored)
                statistics = mean_and_deviation(key, by_seed)
                record |= statistics if key == score_key else {key: statistics[key]}
            if record[score_key] is not None:
                record |= {f"budget_{cost}": budget.get(cost) for cost in NETWORK_COSTS}
                yield record | {"budget": budget_text(budget)}


def _group_by_budget(budgets: Mapping[str, Mapping[str, float]]) -> list[list[str]]:
    """Group the ids of clients with equal budgets, given budgets by id. The smallest come first."""
    groups: dict[tuple[float, ...], list[str]] = {}
    for client_id, budget in budgets.items():
        limits = tuple(budget.get(cost, 0) for cost in NETWORK_COSTS)
        groups.setdefault(limits, []).append(client_id)
    return [groups[limits] for limits in sorted(groups)]


def _mean_over_clients(trial: Trial, client_ids: Sequence[str], key: str) -> float | None:
    """Average a key of results.json over those of the clients that trained and were tested.

    A client without a value of its own has the run's. The mean is None if neither exists.
    """
    values: list[Any] = []
    for client_id in client_ids:
        client = trial.clients.get(client_id, {})
        if client.get("test_accuracy") is not None and not client.get("unseen"):
            values.append(client.get(key, trial.results.get(key)))
    return fmean(values) if values and None not in values else None
