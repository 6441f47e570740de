"""What a run had spent by each of its scores, and the rows' scores at equal cost."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from fednas.console import duration, size
from fednas.report.cell_text import count, percent
from fednas.report.comparison import Comparison
from fednas.report.method import over_seeds
from fednas.report.table_formats import NOTHING, Column, Table
from fednas.report.trial import Trial

COSTS = (
    Column("seconds", "time", duration),
    Column("macs", "compute", count),
    Column("bytes", "bytes", size),
)
CPU_TIME = Column("cpu_seconds", "CPU time", duration)


def time_measure(trials: Sequence[Trial]) -> str:
    """Give the key of the results by which those runs' times compare.

    On a CPU that is CPU time, which does not grow while other programs have the cores.
    """
    all_results = [trial.results for trial in trials]
    if all(x.get("device") == "cpu" and x.get(CPU_TIME.key) is not None for x in all_results):
        return CPU_TIME.key
    return "seconds"


def spending(trial: Trial, cost: str) -> list[tuple[float, dict[str, Any]]]:
    """Each tested round's row, with all that was spent until then. What is unknown is left out."""
    times, tested = trial.optional("times"), {row["round"] for row in trial.tested}
    points, spent = [], 0.0
    for row in trial.metrics:
        if cost == "bytes":
            spent += row.get("bytes_up", 0) + row.get("bytes_down", 0)
        elif times:
            spent += times.get((row["phase"], row["round"]), {cost: 0}).get(cost, math.nan)
        else:
            spent = math.nan
        if cost == "seconds" and row is trial.metrics[-1]:  # the total has the last scoring too
            spent = trial.results["seconds"]
        if row["phase"] == trial.metrics[-1]["phase"] and row["round"] in tested:
            points.append((spent, row))
    if trial.metrics and not tested:  # a model that needed no round
        points.append((spent, trial.results))
    return [point for point in points if not math.isnan(point[0])]


def _within(trial: Trial, cost: str, limit: float) -> tuple[float, dict[str, Any]] | None:
    """What it had spent by that limit, and the scores that it would have ended with."""
    every = spending(trial, cost)
    if not (points := [point for point in every if point[0] <= limit]):
        return None
    spent, last = points[-1]
    if len(points) == len(every):
        return spent, trial.results
    best = max((row for _, row in points), key=lambda row: row.get(f"val_{trial.measure}", 0))
    return spent, last if trial.results["selected_by"] == "last" else best


def table(comparison: Comparison) -> Table:
    methods = comparison.scored if len(comparison.scored) > 1 else []
    records: list[dict[str, Any]] = [{"method": method.label} for method in methods]
    columns, score = [Column("method", "Method")], comparison.score
    time, *others = COSTS
    if time_measure([trial for method in methods for trial in method.scored]) == CPU_TIME.key:
        time = CPU_TIME
    for cost, name, show in (time, *others):
        key = f"{score}_within_{cost}"
        columns += [Column(key, f"Within its {name}", percent), Column(cost, "Used", show)]
        limits = [spending(trial, cost) for trial in comparison.reference.scored]
        for method, record in zip(methods if all(limits) else (), records, strict=False):
            pairs = zip(method.scored, limits, strict=True)
            found = [its for t, limit in pairs if (its := _within(t, cost, limit[-1][0]))]
            found *= len(found) == len(limits)
            record |= over_seeds(key, (scores.get(score) for _, scores in found))
            record[cost] = fmean(spent for spent, _ in found) if found else None
    legend = (
        f"{comparison.score_name} at the best-validated round that cost no more than that row's "
        f"whole run, seed by seed. {NOTHING} means that some seed had no score by then. "
        "Compute is in multiply-accumulates."
    )
    title = f"At the cost of {comparison.reference.label}"
    return Table("equal-cost", title, records, columns, legend)
