"""What a run had spent by each of its scores, and the rows' scores at equal cost."""

from collections.abc import Callable, Iterator
from statistics import fmean, stdev
from typing import Any, NamedTuple

from fednas.console import duration, size
from fednas.report.cell_text import NOTHING, count, percent
from fednas.report.comparison import Comparison
from fednas.report.method import Method
from fednas.report.table_formats import Table
from fednas.report.trial import Trial


class Cost(NamedTuple):
    name: str
    key: str  # in CSV files
    text: Callable[[float], str]


TIME = Cost("time", "seconds", duration)
COMPUTE = Cost("compute", "macs", count)
BYTES = Cost("bytes", "bytes", size)
COSTS = TIME, COMPUTE, BYTES


def spending(trial: Trial, cost: Cost) -> list[tuple[float, dict[str, Any]]]:
    """Each tested round's row, with all that was spent until then. What is unknown is left out."""
    points, spent = [], 0.0
    for row in trial.metrics:
        if cost is BYTES:
            spent += row.get("bytes_up", 0) + row.get("bytes_down", 0)
        else:
            spent += trial.times.get((row["phase"], row["round"]), {}).get(cost.key, float("nan"))
        if cost is TIME and row is trial.metrics[-1]:  # the total has the last scoring too
            spent = trial.results["seconds"]
        if "test_accuracy" in row and row["phase"] == trial.last_phase and spent >= 0:
            points.append((spent, row))
    return points


def within(trial: Trial, cost: Cost, limit: float) -> tuple[float, float] | None:
    """What it had spent by that limit, and the test accuracy that it would have ended with."""
    if not (points := [point for point in spending(trial, cost) if point[0] <= limit]):
        return None
    rows = [row for _, row in points]
    if trial.results["selected_by"] == "last":
        return points[-1][0], rows[-1]["test_accuracy"]
    return points[-1][0], max(rows, key=lambda row: row.get(trial.criterion, 0))["test_accuracy"]


def tables(comparison: Comparison) -> Iterator[Table]:
    if len(comparison.scored) < 2 or (reference := comparison.reference) is None:
        return
    limits = {
        cost: {t.seed: points[-1][0] for t in reference.scored if (points := spending(t, cost))}
        for cost in COSTS
    }
    limits = {cost: by_seed for cost, by_seed in limits.items() if by_seed}
    header, rows, records = ["Method"], [], []
    for cost in limits:
        header += [f"Within its {cost.name}", f"{cost.name.capitalize()} used"]
    for method in comparison.scored if limits else ():
        row, record = [method.label], dict[str, Any](method=method.label)
        for cost, by_seed in limits.items():
            spent, mean, deviation = _over_seeds(method, cost, by_seed)
            row += [percent(mean, deviation), NOTHING if spent is None else cost.text(spent)]
            score = f"test_accuracy_within_{cost.key}"
            record |= {score: mean, f"{score}_deviation": deviation, cost.key: spent}
        rows.append(row)
        records.append(record)
    if rows:
        legend = (
            "Test accuracy at the best-validated round that cost no more than that row's whole "
            f"run, seed by seed. {NOTHING} means that some seed had no score by then. A row that "
            "used much less could do better with more rounds. Compute is in multiply-accumulates."
        )
        yield Table(
            "equal-cost", f"At the cost of {reference.label}", header, rows, records, 1, legend
        )


def _over_seeds(method: Method, cost: Cost, limits: dict[int, float]) -> tuple[Any, Any, Any]:
    found = [within(t, cost, limits[t.seed]) for t in method.scored if t.seed in limits]
    if not found or None in found:
        return None, None, None
    spent, scores = zip(*filter(None, found), strict=True)
    return fmean(spent), fmean(scores), stdev(scores) if len(scores) > 1 else None
