"""Accuracy as training goes on."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from fednas.report import costs
from fednas.report.comparison import Comparison
from fednas.report.figures import style
from fednas.report.figures.style import Chart
from fednas.report.method import Method
from fednas.report.trial import Trial

Curve = dict[int, tuple[float, float]]  # x and accuracy, by round
MANY_ROWS = 5  # whose legend needs a wide figure
BAND = " Bands and bars are one standard deviation over seeds."


def by_round(comparison: Comparison) -> Chart | None:
    panels = {
        "Validation": partial(_by_round, score="val_accuracy"),
        "Test": partial(_by_round, score="test_accuracy"),
    }
    if not any(_curves(method, panels["Test"]) for method in comparison.methods):
        return None
    searching = partial(_by_round, score="val_accuracy", final=False)
    if any(_curves(method, searching) for method in comparison.methods):
        panels = {"Validation, during the search": searching} | panels
    figure = style.new_figure(style.PAGE, 2.4)
    all_axes = figure.subplots(1, len(panels), sharey=True)
    for axes, (title, curve_of) in zip(all_axes, panels.items(), strict=True):
        for row, method in enumerate(comparison.methods):
            _draw(axes, _curves(method, curve_of), row)
        axes.set(title=title, xlabel="Round")
        axes.grid()
        style.whole_numbers(axes.xaxis)
    all_axes[0].set_ylabel("Accuracy (%)")
    style.add_legend(figure, list(_entries(comparison)))
    caption = "Accuracy by round, at the chosen settings." + _band(comparison)
    return Chart("accuracy-by-round", caption, figure)


def by_time(comparison: Comparison) -> Chart | None:
    return _by_cost(comparison, costs.TIME, "Time", "the time spent on training and scoring")


def by_compute(comparison: Comparison) -> Chart | None:
    what = "what the clients computed in training and scoring"
    return _by_cost(comparison, costs.COMPUTE, "Multiply-accumulates", what)


def by_bytes(comparison: Comparison) -> Chart | None:
    return _by_cost(comparison, costs.BYTES, "Sent", "the bytes sent up and down")


def _by_cost(comparison: Comparison, cost: costs.Cost, label: str, what: str) -> Chart | None:
    curves = [_curves(method, partial(_spending, cost=cost)) for method in comparison.methods]
    if not any(curves):
        return None
    figure = style.new_figure(style.COLUMN if len(curves) < MANY_ROWS else style.PAGE, 2.4)
    axes = figure.subplots()
    caption = f"Test accuracy by {what}, any search included." + _band(comparison)
    for row, method in enumerate(comparison.methods):
        _draw(axes, curves[row], row)
        if cost is costs.BYTES and method.mean("bytes_up") == 0:
            accuracy = method.mean("test_accuracy") or 0
            axes.axhline(100 * accuracy, **style.look(row)).set_marker("")
            axes.update_datalim([(0, 100 * accuracy)], updatex=False)
            caption += f" {method.label} sends nothing: its level is its result."
    spent = [x for its in curves for curve in its for x, _ in curve.values()]
    if max(spent) > 30 * min(spent):
        axes.set_xscale("log")
        axes.xaxis.set(major_locator=LogLocator(numticks=6), minor_formatter=NullFormatter())
    else:
        axes.set_xlim(0, 1.05 * max(spent))
        style.whole_numbers(axes.xaxis)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: cost.text(x) if x > 0 else "0"))
    axes.set(xlabel=label, ylabel="Test accuracy (%)")
    axes.grid()
    style.add_legend(figure, list(_entries(comparison)))
    return Chart(f"accuracy-by-{cost.name}", caption, figure)


def _by_round(trial: Trial, score: str, final: bool = True) -> Curve:
    return {row["round"]: (row["round"], row[score]) for row in trial.rows(final) if score in row}


def _spending(trial: Trial, cost: costs.Cost) -> Curve:
    points = costs.spending(trial, cost)
    return {row["round"]: (spent, row["test_accuracy"]) for spent, row in points if spent}


def _curves(method: Method, curve_of: Callable[[Trial], Curve]) -> list[Curve]:
    return [curve for trial in method.scored if (curve := curve_of(trial))]


def _draw(axes: Axes, curves: list[Curve], row: int) -> None:
    rounds = sorted(set.intersection(*map(set, curves))) if curves else []
    if not rounds:
        return
    points = np.array([[curve[round] for round in rounds] for curve in curves])
    x, percent = points[..., 0].mean(0), 100 * points[..., 1]
    mean, look = percent.mean(0), style.look(row)
    axes.plot(x, mean, markevery=1 if len(x) <= 12 else 0.15, **look)
    if len(curves) > 1:
        deviation = percent.std(0, ddof=1)
        low, high = (mean - deviation).clip(0), (mean + deviation).clip(max=100)
        if len(x) == 1:
            axes.vlines(x, low, high, color=look["color"], alpha=0.5, linewidth=0.8)
        axes.fill_between(x, low, high, color=look["color"], alpha=0.15, linewidth=0)


def _entries(comparison: Comparison) -> Iterator[tuple[str, Artist]]:
    for row, method in enumerate(comparison.methods):
        if any(trial.metrics for trial in method.scored):
            yield method.label, Line2D([], [], **style.look(row))


def _band(comparison: Comparison) -> str:
    return BAND if any(len(method.scored) > 1 for method in comparison.methods) else ""
