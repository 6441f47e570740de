"""Learning curves: each method's accuracy by round, and by the time, compute and bytes it spent.

A comparison is a group of methods that had the same test images, and a trial is one stored run of
a method. A curve is the mean over a method's seeds, at its chosen settings.
"""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes

from fednas.report import costs
from fednas.report.comparison import Comparison
from fednas.report.figures import style
from fednas.report.figures.style import Chart
from fednas.report.table_formats import Column
from fednas.report.trial import Trial

MANY_METHODS = 5  # whose legend needs a wide figure
AXIS_LABELS = {"seconds": "Time", "macs": "Multiply-accumulates", "bytes": "Bytes sent"}


def draw_curves(comparison: Comparison) -> Iterator[Chart]:
    """Yield the figures of accuracy by round and by each cost, if a run has several scores."""
    if not comparison.has_curves:
        return
    yield _draw_by_round(comparison)
    if len(comparison.scored) > 1:  # for one method, a cost is only another scale for its rounds
        for cost in (costs.TIME, costs.COMPUTE, costs.TRAFFIC):
            if chart := _draw_by_cost(comparison, cost):
                yield chart


def _draw_by_round(comparison: Comparison) -> Chart:
    """Plot the validation and the test score by round, side by side."""
    figure, panels = style.make_panels(style.PAGE_WIDTH, 2.4, 2)
    for axes, split, title in zip(panels, ("val", "test"), ("Validation", "Test"), strict=True):
        _plot_methods(axes, comparison, "round", f"{split}_{comparison.measure}")
        axes.set(title=title, xlabel="Round")
        axes.locator_params("x", integer=True)
    panels[0].set_ylabel(f"{comparison.measure.replace('_', ' ').capitalize()} (%)")
    style.add_legend(figure)
    caption = "Scores by round, at the settings that were chosen on validation."
    return Chart("accuracy-by-round", caption + _band_note(comparison), figure)


def _draw_by_cost(comparison: Comparison, cost: Column) -> Chart | None:
    """Plot the test score against a cost, or return None if no method has two points to join.

    Args:
        cost: The key, name and formatter of time, compute or traffic.
    """
    width = style.PAGE_WIDTH if len(comparison.scored) >= MANY_METHODS else style.COLUMN_WIDTH
    figure, (axes,) = style.make_panels(width, 2.4)
    _plot_methods(axes, comparison, cost.key, comparison.score_key)
    if not any(np.size(line.get_xdata()) > 1 for line in axes.lines):
        return None
    style.format_x_axis(axes, AXIS_LABELS[cost.key], cost.formatter)
    axes.set_ylabel(f"{comparison.score_name} (%)")
    style.add_legend(figure)
    caption = (
        f"{comparison.score_name} against the {cost.heading} used so far, any search included. "
        "A method that used none is left out."
    )
    return Chart(f"accuracy-by-{cost.heading}", caption + _band_note(comparison), figure)


def _band_note(comparison: Comparison) -> str:
    """Return the caption's sentence on the shaded bands, or "" for one seed, which has none."""
    has_bands = len(comparison.reference.scored) > 1
    return " Bands span one standard deviation over seeds." if has_bands else ""


def _trial_curve(trial: Trial, x_key: str, score_key: str) -> dict[int, tuple[float, float]]:
    """Map each tested round of one run to its point: the x value, and the score in percent.

    Args:
        x_key: "round", or a cost: "seconds", "macs" or "bytes".
        score_key: A column of metrics.csv, such as "test_accuracy".
    """
    if x_key == "round":
        points = [(row["round"], row) for row in trial.tested_rounds]
    else:
        points = [(spent, row) for spent, row in costs.cost_curve(trial, x_key) if spent]
    return {
        row.get("round", 0): (x_value, 100 * row[score_key])
        for x_value, row in points
        if score_key in row
    }


def _plot_methods(axes: Axes, comparison: Comparison, x_key: str, score_key: str) -> None:
    """Plot each method's mean curve with a band of one deviation, over the rounds all seeds have.

    Args:
        x_key: "round", or a cost: "seconds", "macs" or "bytes".
        score_key: A column of metrics.csv, such as "test_accuracy".
    """
    for index, method in enumerate(comparison.scored):
        curves = [_trial_curve(trial, x_key, score_key) for trial in method.scored]
        rounds = sorted(set.intersection(*map(set, curves)))
        if not rounds:
            continue
        # Each is rounds × seeds.
        x_values, scores = np.array([[curve[round] for round in rounds] for curve in curves]).T
        mean_x, mean_score = x_values.mean(1), scores.mean(1)
        line_style = style.line_style(index)
        marker_spacing = 1 if len(rounds) <= 12 else 0.15
        axes.plot(mean_x, mean_score, markevery=marker_spacing, label=method.label, **line_style)
        if len(curves) > 1:
            deviation = scores.std(1, ddof=1)
            low, high = np.clip([mean_score - deviation, mean_score + deviation], 0, 100)
            axes.fill_between(mean_x, low, high, color=line_style["color"], alpha=0.15, linewidth=0)
