"""Accuracy against a setting that was swept: one that is tuned, or the privacy budget."""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from fednas.report import naming
from fednas.report.comparison import Comparison
from fednas.report.figures import style
from fednas.report.figures.style import Chart
from fednas.report.method import Method
from fednas.report.trial import RATES

MOST_TICKS, ACROSS = 5, 3
CROSS = 0.05  # of the height of the axes
BUDGET = ("privacy.noise", "privacy.epsilon")


def by_rate(comparison: Comparison) -> Chart | None:
    sweeps = [
        (row, method, *sweep)
        for row, method in enumerate(comparison.methods)
        for sweep in method.sweeps()
        if method.scored and all(not isinstance(value, str) for value in sweep[2])
    ]
    keys = sorted(dict.fromkeys(key for _, _, key, _, _ in sweeps), key=lambda k: k not in RATES)
    if not keys:
        return None
    across = min(len(keys), ACROSS)
    down = -(-len(keys) // across)
    figure = style.new_figure(min(style.COLUMN * across, style.PAGE), 0.4 + 2 * down)
    panels = {key: figure.add_subplot(down, across, at) for at, key in enumerate(keys, 1)}
    entries: dict[str, Artist] = {}
    failures: Counter[tuple[str, float]] = Counter()
    for row, method, key, best, line in sweeps:
        axes, look = panels[key], style.look(row)
        scores = {rate: method.tuning_scores(rates) for rate, rates in line.items()}
        means = {rate: 100 * fmean(its) if its else np.nan for rate, its in scores.items()}
        (entries[method.label],) = axes.plot(list(means), list(means.values()), **look)
        axes.plot(best, means[best], "o", markersize=8, fillstyle="none", color=look["color"])
        for rate in (rate for rate, its in scores.items() if len(its) < len(method.tuning_seeds)):
            failures[key, rate] += 1
            height, place = CROSS * failures[key, rate], axes.get_xaxis_transform()
            axes.plot(rate, height, "x", markersize=5, color=look["color"], transform=place)
    if failures:
        entries["diverged"] = Line2D([], [], color=style.INK, marker="x", markersize=5, ls="")
    balanced = all(method.first.criterion != "val_accuracy" for _, method, *_ in sweeps)
    # One scale for all panels, so that none magnifies a difference of nothing.
    lows, highs = zip(*(axes.get_ylim() for axes in panels.values()), strict=True)
    low, high = min(lows), max(highs)
    low -= 1.5 * CROSS * max(failures.values(), default=0) * (high - low)  # room for the crosses
    for key, axes in panels.items():
        _log_axis(axes, (rate for *_, swept, _, line in sweeps if swept == key for rate in line))
        axes.set_ylim(low, high)
        axes.set(xlabel=key, ylabel=f"Validation accuracy{', balanced' if balanced else ''} (%)")
    style.add_legend(figure, list(entries.items()))
    caption = (
        "Validation score by each tuned setting, with the others as chosen, on the seeds that all "
        "of a row's settings share. A ring marks the choice."
    )
    return Chart("accuracy-by-lr", caption, figure)


def by_epsilon(comparison: Comparison) -> Chart | None:
    families = _families(comparison)
    if all(len(family) < 2 for family in families.values()):
        return None
    figure = style.new_figure(style.COLUMN, 2.4)
    axes = figure.subplots()
    entries: list[tuple[str, Artist]] = []
    plain = {
        naming.name(method.first): method
        for method in reversed(comparison.scored)
        if not method.mean("epsilon")
    }
    for label, family in families.items():
        epsilons = sorted(family)
        counterpart = plain.pop(naming.name(family[epsilons[-1]].first), None)
        look = style.look(comparison.methods.index(counterpart or family[epsilons[-1]]))
        means = [100 * (family[each].mean("test_accuracy") or 0) for each in epsilons]
        errors = [100 * (family[each].deviation("test_accuracy") or 0) for each in epsilons]
        axes.errorbar(epsilons, means, errors, elinewidth=0.7, **look)
        entries.append((label, Line2D([], [], **look)))
        if counterpart:
            accuracy = 100 * (counterpart.mean("test_accuracy") or 0)
            level = axes.axhline(accuracy, color=look["color"], linestyle=":")
            entries.append((f"{counterpart.label}, no privacy", level))
    _log_axis(axes, (epsilon for family in families.values() for epsilon in family))
    axes.set(xlabel="ε", ylabel="Test accuracy (%)")
    style.add_legend(figure, entries)
    return Chart("accuracy-by-epsilon", "Test accuracy by the privacy budget ε.", figure)


def _families(comparison: Comparison) -> dict[str, dict[float, Method]]:
    """Private methods that differ in their budget alone, by ε."""
    private = {each: epsilon for each in comparison.methods if (epsilon := each.mean("epsilon"))}
    facts = [
        {key: value for key, value in each.first.method_settings.items() if key not in BUDGET}
        for each in private
    ]
    labels = naming.told_apart([naming.name(each.first) for each in private], facts)
    families: dict[str, dict[float, Method]] = {}
    for label, (method, epsilon) in zip(labels, private.items(), strict=True):
        families.setdefault(label, {})[epsilon] = method
    return families


def _log_axis(axes: Axes, values: Iterable[float]) -> None:
    """Ticks at the values that were tried, less those that would crowd the one before."""
    first, *others = sorted(set(values))
    ticks = [first]
    axes.grid()
    if first <= 0:  # which no logarithmic axis holds
        return
    for value in others:
        if value / ticks[-1] >= (others[-1] / first) ** (1 / MOST_TICKS):
            ticks.append(value)
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
    axes.minorticks_off()
