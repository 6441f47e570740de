"""Accuracy as training goes on."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes

from fednas.report import costs
from fednas.report.comparison import Comparison
from fednas.report.figures import style
from fednas.report.figures.style import Chart
from fednas.report.trial import Trial

MANY_ROWS = 5  # whose legend needs a wide figure
SPENT = {"seconds": "Time", "macs": "Multiply-accumulates", "bytes": "Bytes sent"}


def charts(comparison: Comparison) -> Iterator[Chart]:
    if not comparison.has_curves:
        return
    name, score = comparison.score_name, comparison.score
    band = " Bands are one deviation over seeds." * (len(comparison.reference.scored) > 1)
    figure, both = style.panels(style.PAGE, 2.4, 2)
    for axes, split, title in zip(both, ("val", "test"), ("Validation", "Test"), strict=True):
        _draw(axes, comparison, "round", f"{split}_{comparison.measure}")
        axes.set(title=title, xlabel="Round")
        axes.locator_params("x", integer=True)
    both[0].set_ylabel(f"{comparison.measure.replace('_', ' ').capitalize()} (%)")
    style.add_legend(figure)
    yield Chart("accuracy-by-round", f"Scores by round, at the chosen settings.{band}", figure)
    # For one row, cost is only another scale for its rounds.
    for cost, kind, show in costs.COSTS if len(comparison.scored) > 1 else ():
        wide = len(comparison.scored) >= MANY_ROWS
        figure, (axes,) = style.panels(style.PAGE if wide else style.COLUMN, 2.4)
        _draw(axes, comparison, cost, score)
        if any(np.size(line.get_xdata()) > 1 for line in axes.lines):
            style.amounts(axes, SPENT[cost], show)
            axes.set_ylabel(f"{name} (%)")
            style.add_legend(figure)
            caption = f"{name} by {kind}, any search included, for rows that spent some.{band}"
            yield Chart(f"accuracy-by-{kind}", caption, figure)


def _curve(trial: Trial, x: str, score: str) -> dict[int, tuple[float, float]]:
    """By round."""
    if x == "round":
        points = [(row["round"], row) for row in trial.tested]
    else:
        points = [point for point in costs.spending(trial, x) if point[0]]
    return {row.get("round", 0): (at, 100 * row[score]) for at, row in points if score in row}


def _draw(axes: Axes, comparison: Comparison, x: str, score: str) -> None:
    for row, method in enumerate(comparison.scored):
        curves = [_curve(trial, x, score) for trial in method.scored]
        if rounds := sorted(set.intersection(*map(set, curves))):
            places, scores = np.array([[curve[each] for each in rounds] for curve in curves]).T
            at, mean, look = places.mean(1), scores.mean(1), style.look(row)
            axes.plot(at, mean, markevery=1 if len(at) <= 12 else 0.15, label=method.label, **look)
            if len(curves) > 1:
                low, high = (mean + np.outer((-1, 1), scores.std(1, ddof=1))).clip(0, 100)
                axes.fill_between(at, low, high, color=look["color"], alpha=0.15, linewidth=0)
