"""Which classes are confused, and whether a model's confidence can be believed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from fednas.report.comparison import Comparison
from fednas.report.figures import style
from fednas.report.figures.style import Chart
from fednas.report.sites import Site, calibration_error
from fednas.report.trial import Trial

SITES_SHOWN, ACROSS, NAMED_CLASSES = 7, 4, 12
FEWEST_IN_A_BIN = 5


def confusion(comparison: Comparison) -> Chart | None:
    if comparison.reference is None:
        return None
    trial = comparison.reference.scored[0]
    if "confusion" not in trial.results:
        return None
    sites, which = _sites_shown(trial)
    panels = [("All test images", trial.results), *((_name(site), site) for site in sites)]
    across, classes = min(ACROSS, len(panels)), trial.results["classes"]
    down = -(-len(panels) // across)
    side = 1.5 if across > 2 else 2.3
    figure = style.new_figure(1 + side * across, 0.7 + (side + 0.1) * down)
    grid = figure.subplots(down, across, squeeze=False)
    for at, (axes, (title, scores)) in enumerate(zip(grid.flat, panels, strict=False)):
        shares = recall_matrix(scores["confusion"], len(classes))
        image = axes.imshow(100 * shares, cmap="Blues", vmin=0, vmax=100, interpolation="nearest")
        axes.set(title=title, facecolor="#d9dde2")
        axes.spines[:].set(visible=True, color=style.GREY)
        for axis in (axes.xaxis, axes.yaxis):
            style.name_ticks(axis, classes, NAMED_CLASSES, 12)
        axes.tick_params(
            labelleft=at % across == 0, labelbottom=at + across >= len(panels), length=0
        )
        axes.tick_params("x", rotation=90)
    for axes in grid.flat[len(panels) :]:
        axes.remove()
    figure.colorbar(
        image, ax=grid.flat[: len(panels)], label="Of the class (%)", aspect=30, shrink=0.7
    )
    caption = (
        f"{comparison.reference.label} on seed {trial.seed}: a row is a true class, and a column "
        f"the class that was named. A grey row has no test images.{which}"
    )
    return Chart("confusion", caption, figure)


def recall_matrix(pairs: Sequence[Sequence[int]], classes: int) -> np.ndarray:
    counts = np.zeros((classes, classes + 1))  # the last column is for outputs that are no number
    for true, named, images in pairs:
        counts[true, named] = images
    totals = counts.sum(1, keepdims=True)
    return counts[:, :classes] / np.where(totals, totals, np.nan)


def calibration(comparison: Comparison) -> Chart | None:
    reference = comparison.reference
    if reference is None or "calibration" not in (trial := reference.scored[0]).results:
        return None
    rows = [
        (method.label, each.results, style.look(comparison.methods.index(method)))
        for method in comparison.scored
        for each in method.scored
        if each.seed == trial.seed and "calibration" in each.results
    ]
    sites, which = _sites_shown(trial)
    figure = style.new_figure(style.PAGE if sites else style.COLUMN, 2.6)
    pooled, *by_site = figure.subplots(1, 1 + bool(sites), squeeze=False)[0]
    entries = _reliability(pooled, "All test images", rows)
    for axes in by_site:
        # Not the rows' looks, which mean a method in every figure.
        shades = [{"color": each} for each in colormaps["viridis"](np.linspace(0, 0.9, len(sites)))]
        lines = _reliability(
            axes, "By site", list(zip(map(_name, sites), sites, shades, strict=True))
        )
        names = [name for name, _ in lines]
        axes.legend([line for _, line in lines], names, loc="center left", bbox_to_anchor=(1, 0.5))
        which = f" The sites are those of {reference.label}.{which}"
    style.add_legend(figure, entries)
    caption = (
        f"Calibration on seed {trial.seed}. Below the diagonal, a model is surer than it is right. "
        f"Brackets hold the mean gap, in points. Bins of under {FEWEST_IN_A_BIN} images are not "
        f"drawn.{which}"
    )
    return Chart("calibration", caption, figure)


def _reliability(
    axes: Axes, title: str, curves: Sequence[tuple[str, Any, dict[str, Any]]]
) -> list[tuple[str, Artist]]:
    axes.plot([0, 100], [0, 100], color=style.GREY, linewidth=0.6)
    entries: list[tuple[str, Artist]] = []
    for name, scores, look in curves:
        bins = np.array(scores["calibration"])
        _, confidence, accuracy = 100 * bins[bins[:, 0] >= FEWEST_IN_A_BIN].T
        (line,) = axes.plot(confidence, accuracy, **look, linewidth=0.9, clip_on=False)
        entries.append((f"{name} [{100 * calibration_error(bins.tolist()):.1f}]", line))
    axes.set(
        title=title, xlabel="Confidence (%)", ylabel="Accuracy (%)", xlim=(0, 100), ylim=(0, 100)
    )
    axes.grid()
    return entries


def _sites_shown(trial: Trial) -> tuple[list[Site], str]:
    """Those that train first. With a sentence for the caption, if some are left out."""
    sites = trial.results.get("sites", [])
    which = f" Of {len(sites):,} sites, these are the {SITES_SHOWN} that score lowest."
    if len(sites) > SITES_SHOWN:
        sites = sorted(sites, key=lambda site: site["test_accuracy"])[:SITES_SHOWN]
    else:
        which = ""
    return sorted(sites, key=lambda site: site["unseen"]), which


def _name(site: Site) -> str:
    return ("Unseen " if site["unseen"] else "Site ") + style.shortened(site["id"], 16)
