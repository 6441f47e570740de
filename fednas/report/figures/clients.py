"""Two heat maps of classes: how many images each client holds, and which classes are confused.

A comparison is a group of methods that had the same test images. Both maps show its example run,
which is the reference method on its lowest seed.
"""

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from fednas.report.comparison import Comparison
from fednas.report.figures import style
from fednas.report.figures.style import Chart

# It starts well above white, so that a single image shows.
BLUES = ListedColormap(colormaps["Blues"](np.linspace(0.15, 1, 128)))


def draw_partition(comparison: Comparison) -> Chart | None:
    """Draw the image counts by client and class, or return None for one client or lost counts."""
    partition = comparison.example.read_optional("partition")
    if partition is None:
        return None
    clients, classes, counts = partition
    if len(clients) < 2 or counts.shape != (len(clients), len(classes)):
        return None
    caption = (
        f"How many images of each class each client holds, on seed {comparison.example.seed}. "
        "White means none."
    )
    if len(clients) > style.MAX_TICK_NAMES:  # too many to look one up, so show the pattern
        order = np.lexsort((-counts.sum(1), counts.argmax(1)))
        clients = [clients[index] for index in order]
        counts = counts[order]
        caption += " Clients are sorted by their commonest class."
    figure = _heat_map(np.ma.masked_equal(counts, 0), clients, classes, "Images")
    return Chart("partition", caption, figure)


def draw_confusion(comparison: Comparison) -> Chart | None:
    """Draw the confusion matrix in percent of each true class, or return None if there is none."""
    trial = comparison.example
    if trial.failed or not trial.results.get("confusion"):
        return None
    classes = trial.results["classes"]
    counts = np.zeros((len(classes), len(classes) + 1))  # the last column counts outputs of NaN
    for label, predicted, images in trial.results["confusion"]:
        counts[label, predicted] = images
    percentages = 100 * np.ma.masked_equal(counts, 0) / counts.sum(1, keepdims=True)
    caption = (
        f"The test predictions of {comparison.reference.label}, on seed {trial.seed}. A row is the "
        "true class, and a column the predicted class."
    )
    figure = _heat_map(percentages[:, :-1], classes, classes, "Of the true class (%)")
    return Chart("confusion", caption, figure)


def _heat_map(
    values: np.ndarray, row_names: list[str], column_names: list[str], colour_bar_label: str
) -> Figure:
    """Draw a rows × columns array in shades of blue, with masked values in white."""
    width = style.COLUMN_WIDTH if len(column_names) <= 12 else style.PAGE_WIDTH
    height = 1.6 + 0.13 * min(len(row_names), style.MAX_TICK_NAMES)
    figure, (axes,) = style.make_panels(width, height)
    figure.colorbar(axes.imshow(values, cmap=BLUES, vmin=0, aspect="auto"), label=colour_bar_label)
    style.name_ticks(axes.yaxis, row_names)
    style.name_ticks(axes.xaxis, column_names)
    return figure
