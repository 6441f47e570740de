"""What the clients hold, and which classes are confused."""

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import ListedColormap

from fednas.report.comparison import Comparison
from fednas.report.figures import style
from fednas.report.figures.style import Chart

# It starts well above white, so that a single image shows.
BLUES = ListedColormap(colormaps["Blues"](np.linspace(0.15, 1, 128)))


def partition(comparison: Comparison) -> Chart | None:
    clients, classes, counts = comparison.example.optional("partition") or ([], [], np.zeros(0))
    if len(clients) < 2 or counts.shape != (len(clients), len(classes)):
        return None
    caption = f"Images by client and class, on seed {comparison.example.seed}. White is none."
    if len(clients) > style.NAMED:  # too many to look one up, so show the pattern
        order = np.lexsort((-counts.sum(1), counts.argmax(1)))
        clients, counts = [clients[at] for at in order], counts[order]
        caption += " Clients are sorted by their commonest class."
    return _map("partition", caption, np.ma.masked_equal(counts, 0), clients, classes, "Images")


def confusion(comparison: Comparison) -> Chart | None:
    trial = comparison.example
    if trial.failed or not trial.results.get("confusion"):
        return None
    classes = trial.results["classes"]
    counts = np.zeros((len(classes), len(classes) + 1))  # the last is for outputs of no number
    for true, named, images in trial.results["confusion"]:
        counts[true, named] = images
    shares = 100 * np.ma.masked_equal(counts, 0) / counts.sum(1, keepdims=True)
    caption = (
        f"{comparison.reference.label} on seed {trial.seed}: a row is a true class, and a column "
        "the class that was named."
    )
    return _map("confusion", caption, shares[:, :-1], classes, classes, "Of the true class (%)")


def _map(
    name: str, caption: str, values: np.ndarray, down: list[str], across: list[str], unit: str
) -> Chart:
    width = style.COLUMN if len(across) <= 12 else style.PAGE
    figure, (axes,) = style.panels(width, 1.6 + 0.13 * min(len(down), style.NAMED))
    figure.colorbar(axes.imshow(values, cmap=BLUES, vmin=0, aspect="auto"), label=unit)
    style.name_ticks(axes.yaxis, down)
    style.name_ticks(axes.xaxis, across)
    return Chart(name, caption, figure)
