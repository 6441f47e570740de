"""What the clients hold, and how evenly the methods serve them."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm, PowerNorm
from matplotlib.image import AxesImage
from matplotlib.ticker import LogLocator

from fednas.report.comparison import Comparison
from fednas.report.figures import style
from fednas.report.figures.style import Chart
from fednas.report.trial import Trial

NAMED_CLIENTS, NAMED_CLASSES = 40, 36
COUNTED_CLIENTS, COUNTED_CLASSES = 30, 14  # up to which a cell has room for its number
PIXELS = 1000  # about, along a side of the heat map
GOLDEN_RATIO = 0.6180339887


def spread(comparison: Comparison) -> Chart | None:
    if not comparison.first.personalized or not comparison.scored:
        return None
    labels = [style.wrapped(method.label, 40) for method in comparison.scored]
    lines = max(2.2, 1.5 + max(label.count("\n") for label in labels))
    figure = style.new_figure(style.PAGE, 0.55 + len(labels) * lines * style.LINE)
    axes = figure.subplots()
    for place, method in enumerate(comparison.scored):
        clients = [client for trial in method.scored for client in trial.results["clients"]]
        scores = np.array([100 * c["test_accuracy"] for c in clients if not c.get("unseen")])
        jitter = 0.6 * (np.arange(1, len(scores) + 1) * GOLDEN_RATIO % 1 - 0.5)
        crowded = len(scores) > 300
        axes.scatter(
            scores,
            place + jitter,
            s=2 if crowded else 9,
            color=style.look(comparison.methods.index(method))["color"],
            alpha=0.3 if crowded else 0.6,
            linewidths=0,
            rasterized=crowded,
        )
        low, first, median, third, high = np.percentile(scores, (10, 25, 50, 75, 90))
        axes.hlines([place] * 2, [low, third], [first, high], color=style.INK, linewidth=0.7)
        axes.barh(place, third - first, 0.62, first, fill=False, edgecolor=style.INK, linewidth=0.7)
        axes.vlines(median, place - 0.31, place + 0.31, color=style.INK, linewidth=1.6)
    axes.use_sticky_edges = False
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel="A client's test accuracy (%)", ylim=(len(labels) - 0.5, -0.5))
    axes.grid(axis="x")
    caption = (
        "The spread over clients: a dot for each client on each seed. "
        "Boxes show the quartiles, and whiskers the 10th and 90th percentiles."
    )
    return Chart("accuracy-by-client", caption, figure)


def heat_map(trial: Trial) -> Chart | None:
    if trial.partition is None:
        return None
    clients, classes, counts = trial.partition
    caption = f"Images by client and class, on seed {trial.seed}."
    if len(clients) > NAMED_CLIENTS:  # too many to look one up, so show the pattern
        order = np.lexsort((-counts.sum(1), counts.argmax(1)))
        clients, counts = [clients[at] for at in order], counts[order]
        caption += " Clients are sorted by their commonest class."
    figure = style.new_figure(style.PAGE, 0.9 + 0.16 * min(max(len(clients), 5), NAMED_CLIENTS))
    axes, totals = figure.subplots(1, 2, width_ratios=(6, 1))
    if len(clients) <= COUNTED_CLIENTS and len(classes) <= COUNTED_CLASSES:
        _draw_with_numbers(axes, counts)
    else:
        figure.colorbar(
            _draw_small_cells(axes, counts),
            ax=totals,
            label="Images of a class (white: none)",
            ticks=LogLocator(subs=(1, 3)),
            format="{x:g}",
            aspect=40,
            fraction=0.2,
        ).minorticks_off()
    style.name_ticks(axes.yaxis, clients, NAMED_CLIENTS)
    labels = style.name_ticks(axes.xaxis, classes, NAMED_CLASSES)
    if (longest := max(map(len, labels))) * len(labels) > 70:
        slanted = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
        for label in axes.get_xticklabels():
            label.set(**slanted if len(labels) <= 20 else {"rotation": 90})
        figure.set_figheight(figure.get_figheight() + longest * style.CHARACTER)
    axes.set(xlabel=f"Class ({len(classes):,})", ylabel=f"Client ({len(clients):,})")
    axes.spines[:].set(visible=True, color=style.GREY)
    _draw_totals(totals, counts.sum(1))
    return Chart("partition", caption, figure)


def _draw_small_cells(axes: Axes, counts: np.ndarray) -> AxesImage:
    """A logarithmic scale that starts well above white, so that a single image shows."""
    colours = ListedColormap(colormaps["Blues"](np.linspace(0.3, 1, 128)))
    scale = LogNorm(1, max(2, counts.max()))
    # With more rows than pixels, nearest neighbours would drop some.
    blend = "antialiased" if max(counts.shape) > PIXELS else "nearest"
    return axes.imshow(counts, cmap=colours, norm=scale, aspect="auto", interpolation=blend)


def _draw_with_numbers(axes: Axes, counts: np.ndarray) -> None:
    scale = PowerNorm(0.5, vmin=0, vmax=max(1, counts.max()))
    axes.imshow(counts, cmap="Blues", norm=scale, aspect="auto", interpolation="nearest")
    for client, label in zip(*counts.nonzero(), strict=True):
        count = counts[client, label]
        colour = "white" if count > 0.4 * counts.max() else style.INK
        text = axes.text(label, client, str(count), color=colour, fontsize=6.5)
        text.set(ha="center", va="center_baseline", in_layout=False)


def _draw_totals(axes: Axes, totals: np.ndarray) -> None:
    if len(totals) <= NAMED_CLIENTS:
        axes.barh(range(len(totals)), totals, color=style.GREY)
    else:
        edges = np.arange(len(totals) + 1) - 0.5
        axes.stairs(totals, edges, orientation="horizontal", fill=True, color=style.GREY)
    axes.set(xlabel="Images", yticks=[], ylim=(len(totals) - 0.5, -0.5))
    axes.locator_params("x", nbins=2, integer=True)
