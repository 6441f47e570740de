"""Accuracy against what a network costs: a search's candidates, and each method by budget.

Scores from different clients never share a panel, where harder sites would look like dearer
networks doing worse.
"""

from collections.abc import Iterable
from typing import Any

from matplotlib.axes import Axes

from fednas.report import budgets
from fednas.report.cell_text import UNITS, count, limits
from fednas.report.comparison import Comparison
from fednas.report.figures import style
from fednas.report.figures.style import Chart
from fednas.report.trial import Trial

MOST_PANELS = 12  # the tables hold the rest
DROPPED = {"label": "dropped on fewer images", "color": "#c3c9d1"}
CANDIDATE = {"label": "candidate", "color": style.COLOURS[0]}
CHOSEN = {"label": "chosen", "s": 70, "facecolors": "none", "edgecolors": style.COLOURS[3]}


def candidates(trial: Trial) -> Chart | None:
    # A network that goes on to more images is scored again, and its last score is the surest.
    every = trial.results.get("candidates") or ()
    last = {(each["network"], each.get("budget_macs")): each for each in every}.values()
    by_accuracy = any(each.get("val_accuracy") is not None for each in last)
    score, scale = ("val_accuracy", 100) if by_accuracy else ("error", 1)
    if len(scored := [each for each in last if each.get(score) is not None]) < 2:
        return None
    genotypes = trial.results["genotype"], *(c.get("genotype") for c in trial.clients.values())
    winners = {each.get("text") for each in genotypes if each}
    views = _views(trial, scored)[:MOST_PANELS]
    figure, all_axes = style.panels(style.PAGE, 2.5, len(views))
    for axes, (title, cost, marks, members) in zip(all_axes, views, strict=True):
        final = max(each["generation"] if "images" in each else 0 for each in members)
        dropped = [each for each in members if each.get("generation", 0) < final]
        kept = [each for each in members if each not in dropped]
        chosen = [each for each in members if each["network"] in winners]
        layers: Any = (DROPPED, dropped), (CANDIDATE, kept), (CHOSEN, chosen)
        for look, its in layers:
            if its:
                axes.scatter([c[cost] for c in its], [scale * c[score] for c in its], **look)
        _finish(axes, title, cost, marks)
    all_axes[0].set_ylabel("Validation accuracy (%)" if by_accuracy else "Validation squared error")
    all_axes[0].yaxis.set_inverted(not by_accuracy)
    style.add_legend(figure)
    return Chart("candidates", "The search's candidates. Higher up is better.", figure)


def _views(trial: Trial, scored: list[Any]) -> list[tuple[str, str, Iterable[float], list[Any]]]:
    """A panel for each budget that had its own candidates, and for each cost of the others."""
    views: list[Any] = []
    for most in sorted({each.get("budget_macs") or 0 for each in scored} - {0}):
        own = [each for each in scored if each.get("budget_macs") == most]
        views.append((f"Clients within {limits({'macs': most})}", "macs", [most], own))
    for cost in UNITS:
        marks = {budget[cost] for budget in trial.budgets.values() if cost in budget}
        shared = [each for each in scored if each.get(cost) and not each.get("budget_macs")]
        if shared and (marks or cost == "macs"):
            views.append(("", cost, marks, shared))
    return views


def by_budget(comparison: Comparison) -> Chart | None:
    if len(comparison.scored) < 2 or not (records := list(budgets.records(comparison))):
        return None
    titles = list(dict.fromkeys(each["budget"] for each in records))[:MOST_PANELS]
    figure, all_axes = style.panels(style.PAGE, 2.5, len(titles))
    rows, score = [method.label for method in comparison.scored], comparison.score
    for axes, title in zip(all_axes, titles, strict=True):
        own = [each for each in records if each["budget"] == title]
        limited = (c for c in UNITS if own[0][f"budget_{c}"] and all(each[c] for each in own))
        cost = next(limited, "macs")
        for each in own:
            look = style.look(rows.index(each["method"])) | {"linestyle": "", "markersize": 5}
            mean, deviation = 100 * each[score], 100 * (each[f"{score}_deviation"] or 0)
            axes.errorbar(each[cost], mean, deviation, label=each["method"], **look)
        _finish(axes, f"Clients within {title}", cost, filter(None, [own[0][f"budget_{cost}"]]))
    all_axes[0].set_ylabel(f"{comparison.score_name} (%)")
    style.add_legend(figure)
    caption = "Each method's mean on one budget's clients. Bars are one deviation over seeds."
    return Chart("accuracy-by-cost", caption, figure)


def _finish(axes: Axes, title: str, cost: str, marks: Iterable[float]) -> None:
    for limit in marks:
        axes.axvline(limit, color=style.INK, linewidth=0.8, linestyle=":", label="budget")
    style.amounts(axes, budgets.COSTS[cost], count)
    axes.grid(False, axis="x")
    axes.set_title(title)
