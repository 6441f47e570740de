"""The equal-cost table: what each method scores if it may spend only what the reference spent.

A cost is time, compute in multiply-accumulates, or bytes sent. A comparison is the methods that
share a table, one of which is the reference. A trial is one stored run of a method, on one seed.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from fednas.console import duration, size
from fednas.report.cell_text import abbreviate, percent
from fednas.report.comparison import Comparison
from fednas.report.method_runs import mean_and_deviation
from fednas.report.table_formats import EMPTY_CELL, Column, ReportTable
from fednas.report.trial import Trial

TIME = Column("seconds", "time", duration)
CPU_TIME = Column("cpu_seconds", "CPU time", duration)
COMPUTE = Column("macs", "compute", abbreviate)
TRAFFIC = Column("bytes", "bytes", size)


class ScoresAtCost(NamedTuple):
    """A run's scores at some round, and all that it had spent until then."""

    spent: float
    scores: dict[str, Any]  # a row of metrics.csv, or the run's results


def choose_time_key(trials: Sequence[Trial]) -> str:
    """Choose the key of results.json by which to compare the trials' times.

    If all ran on a CPU, that is "cpu_seconds", which does not grow while other programs have the
    cores. Otherwise it is "seconds", the wall time.
    """
    have_cpu_time = all(
        trial.results.get("device") == "cpu" and trial.results.get(CPU_TIME.key) is not None
        for trial in trials
    )
    return CPU_TIME.key if have_cpu_time else TIME.key


def cost_curve(trial: Trial, cost: str) -> list[ScoresAtCost]:
    """List the scores of each tested round, with the total cost so far, any search included.

    Rounds whose cost was not recorded are left out.

    Args:
        trial: The run.
        cost: "seconds", "cpu_seconds", "macs" or "bytes".
    """
    times = trial.read_optional("times")
    tested_rounds = {row["round"] for row in trial.tested_rounds}
    curve = []
    spent = 0.0
    for row in trial.metrics:
        if cost == TRAFFIC.key:
            spent += row.get("bytes_up", 0) + row.get("bytes_down", 0)
        elif not times:
            spent = math.nan
        elif (row["phase"], row["round"]) in times:
            spent += times[row["phase"], row["round"]].get(cost, math.nan)
        if cost == TIME.key and row is trial.metrics[-1]:
            spent = trial.results["seconds"]  # the total includes the final scoring
        if row["phase"] == trial.metrics[-1]["phase"] and row["round"] in tested_rounds:
            curve.append(ScoresAtCost(spent, row))
    if trial.metrics and not tested_rounds:  # a model that was tested only once, at the end
        curve.append(ScoresAtCost(spent, trial.results))
    return [point for point in curve if not math.isnan(point.spent)]


def _stop_at(trial: Trial, cost: str, limit: float) -> ScoresAtCost | None:
    """Find what a run would have spent and scored, had it stopped before `cost` passed `limit`.

    Returns:
        None if the run had not been tested by then.
    """
    curve = cost_curve(trial, cost)
    affordable = [point for point in curve if point.spent <= limit]
    if not affordable:
        return None
    last = affordable[-1]
    if len(affordable) == len(curve):
        return ScoresAtCost(last.spent, trial.results)
    if trial.results["selected_by"] == "last":
        return last
    best = max(affordable, key=lambda point: point.scores.get(f"val_{trial.measure}", 0))
    return ScoresAtCost(last.spent, best.scores)


def _stop_every_seed(
    trials: Sequence[Trial], cost: str, limits: Sequence[float]
) -> list[ScoresAtCost]:
    """Stop each trial at its own limit on `cost`. The list is empty if any had no score by then."""
    stops = []
    for trial, limit in zip(trials, limits, strict=True):
        stop = _stop_at(trial, cost, limit)
        if stop is None:
            return []
        stops.append(stop)
    return stops


def table(comparison: Comparison) -> ReportTable:
    """Make the equal-cost table. It has no rows unless at least two methods have a score."""
    methods = comparison.scored if len(comparison.scored) > 1 else []
    records: list[dict[str, Any]] = [{"method": method.label} for method in methods]
    columns = [Column("method", "Method")]
    trials = [trial for method in methods for trial in method.scored]
    clock = CPU_TIME if choose_time_key(trials) == CPU_TIME.key else TIME
    for cost in (clock, COMPUTE, TRAFFIC):
        key = f"{comparison.score_key}_within_{cost.key}"
        columns.append(Column(key, f"At equal {cost.heading}", percent))
        columns.append(Column(cost.key, "Used", cost.formatter))
        reference_curves = [cost_curve(trial, cost.key) for trial in comparison.reference.scored]
        if not all(reference_curves):
            continue
        limits = [curve[-1].spent for curve in reference_curves]
        for method, record in zip(methods, records, strict=True):
            stops = _stop_every_seed(method.scored, cost.key, limits)
            scores = (stop.scores.get(comparison.score_key) for stop in stops)
            record |= mean_and_deviation(key, scores)
            record[cost.key] = fmean(stop.spent for stop in stops) if stops else None
    reference = comparison.reference.label
    legend = (
        f"{comparison.score_name} in percent, had each method stopped once it had spent as much as "
        f"the whole run of {reference} on the same seed. It is that of the best round so far on "
        f"validation. {EMPTY_CELL} means that some seed had not been tested by then. Compute is in "
        "multiply-accumulates."
    )
    return ReportTable("equal-cost", f"At the cost of {reference}", records, columns, legend)
