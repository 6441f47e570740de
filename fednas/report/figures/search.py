"""Figures of accuracy against a network's cost: a search's candidates, and each method by budget.

A candidate is a network that a search scored, as a dictionary from results.json. A budget is a
client's limits on its network's costs, such as multiply-accumulates (MACs). A trial is one stored
run, and a comparison is the methods that share a table. Scores from different clients never share a
panel, where harder sites would look like more expensive networks doing worse.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from matplotlib.axes import Axes

from fednas.report import budgets
from fednas.report.cell_text import UNITS, abbreviate, budget_text
from fednas.report.comparison import Comparison
from fednas.report.figures import style
from fednas.report.figures.style import Chart
from fednas.report.trial import Trial

MAX_PANELS = 12  # the tables hold the rest
# Arguments of `scatter` for the three kinds of point.
DROPPED = {"label": "dropped on fewer images", "color": "#c3c9d1"}
CANDIDATE = {"label": "candidate", "color": style.COLOURS[0]}
CHOSEN = {"label": "chosen", "s": 70, "facecolors": "none", "edgecolors": style.COLOURS[3]}

Candidate = dict[str, Any]


class CandidatePanel(NamedTuple):
    """What one panel of the figure of candidates shows."""

    title: str
    cost: str  # the key of the cost along the x axis
    limits: Iterable[float]  # the budgets to mark on that axis
    candidates: list[Candidate]


def draw_candidates(trial: Trial) -> Chart | None:
    """Plot each candidate's validation score against its cost. None for fewer than two."""
    # A network that goes on to more images is scored again, and its last score is the surest.
    latest = {
        (candidate["network"], candidate.get("budget_macs")): candidate
        for candidate in trial.results.get("candidates") or ()
    }
    has_accuracy = any(candidate.get("val_accuracy") is not None for candidate in latest.values())
    score_key, scale = ("val_accuracy", 100) if has_accuracy else ("error", 1)
    scored = [candidate for candidate in latest.values() if candidate.get(score_key) is not None]
    if len(scored) < 2:
        return None
    genotypes = [results.get("genotype") for results in (trial.results, *trial.clients.values())]
    chosen_networks = {genotype.get("text") for genotype in genotypes if genotype}

    contents = _plan_panels(trial, scored)[:MAX_PANELS]
    figure, panels = style.make_panels(style.PAGE_WIDTH, 2.5, len(contents))
    for axes, panel in zip(panels, contents, strict=True):
        dropped, finalists = _split_off_dropped(panel.candidates)
        chosen = [point for point in panel.candidates if point["network"] in chosen_networks]
        layers: Any = (DROPPED, dropped), (CANDIDATE, finalists), (CHOSEN, chosen)
        for marker_style, points in layers:
            if points:
                scores = [scale * point[score_key] for point in points]
                axes.scatter([point[panel.cost] for point in points], scores, **marker_style)
        _finish_panel(axes, panel.title, panel.cost, panel.limits)
    panels[0].set_ylabel("Validation accuracy (%)" if has_accuracy else "Validation squared error")
    panels[0].yaxis.set_inverted(not has_accuracy)
    style.add_legend(figure)
    caption = (
        "Each network that the search tried: its validation score against its cost. Higher up is "
        "better."
    )
    return Chart("candidates", caption, figure)


def _split_off_dropped(candidates: list[Candidate]) -> tuple[list[Candidate], list[Candidate]]:
    """Split candidates into those that successive halving dropped early, and the others.

    Only that search records a candidate's number of "images". Other searches drop none.
    """
    halved = [candidate["generation"] for candidate in candidates if "images" in candidate]
    last_generation = max(halved, default=0)
    dropped = [point for point in candidates if point.get("generation", 0) < last_generation]
    return dropped, [point for point in candidates if point not in dropped]


def _plan_panels(trial: Trial, candidates: list[Candidate]) -> list[CandidatePanel]:
    """Divide a run's candidates among panels.

    Each budget that had candidates of its own gets a panel. The candidates that all clients shared
    get one for MACs, and one for each further cost that some budget limits.
    """
    panels = []
    for max_macs in sorted({candidate.get("budget_macs") or 0 for candidate in candidates} - {0}):
        members = [point for point in candidates if point.get("budget_macs") == max_macs]
        title = f"Clients within {budget_text({'macs': max_macs})}"
        panels.append(CandidatePanel(title, "macs", [max_macs], members))
    for cost in UNITS:
        limits = {budget[cost] for budget in trial.budgets.values() if cost in budget}
        shared = [point for point in candidates if point.get(cost) and not point.get("budget_macs")]
        if shared and (limits or cost == "macs"):
            panels.append(CandidatePanel("", cost, limits, shared))
    return panels


def draw_accuracy_by_budget(comparison: Comparison) -> Chart | None:
    """Plot each method's test score against its networks' cost, in a panel for each budget.

    Returns:
        None without budgets, or with fewer than two methods.
    """
    records = list(budgets.records(comparison))
    if len(comparison.scored) < 2 or not records:
        return None
    budget_names = list(dict.fromkeys(record["budget"] for record in records))[:MAX_PANELS]
    figure, panels = style.make_panels(style.PAGE_WIDTH, 2.5, len(budget_names))
    labels = [method.label for method in comparison.scored]
    score_key = comparison.score_key
    for axes, budget_name in zip(panels, budget_names, strict=True):
        points = [record for record in records if record["budget"] == budget_name]
        cost = _limited_cost(points)
        for point in points:
            marker_style = style.line_style(labels.index(point["method"]))
            marker_style |= {"linestyle": "", "markersize": 5}
            mean, deviation = 100 * point[score_key], 100 * (point[f"{score_key}_deviation"] or 0)
            axes.errorbar(point[cost], mean, deviation, label=point["method"], **marker_style)
        limit = points[0][f"budget_{cost}"]
        _finish_panel(axes, f"Clients within {budget_name}", cost, [limit] if limit else [])
    panels[0].set_ylabel(f"{comparison.score_name} (%)")
    style.add_legend(figure)
    caption = (
        "Each panel is the clients of one budget, and shows each method's mean score there against "
        "what its networks cost. Bars span one standard deviation over seeds."
    )
    return Chart("accuracy-by-cost", caption, figure)


def _limited_cost(records: list[dict[str, Any]]) -> str:
    """Choose the x axis for one budget's records: a cost that it limits and all have, else MACs."""
    for cost in UNITS:
        if records[0][f"budget_{cost}"] and all(record[cost] for record in records):
            return cost
    return "macs"


def _finish_panel(axes: Axes, title: str, cost: str, limits: Iterable[float]) -> None:
    """Title a panel, label its x axis for that key of a cost, and mark each limit with a line."""
    for limit in limits:
        axes.axvline(limit, color=style.INK, linewidth=0.8, linestyle=":", label="budget")
    style.format_x_axis(axes, budgets.NETWORK_COSTS[cost], abbreviate)
    axes.grid(False, axis="x")
    axes.set_title(title)
