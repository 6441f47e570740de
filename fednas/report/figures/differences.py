"""Each row's difference from the reference row, with its interval."""

from typing import Any

from fednas.report.comparison import Comparison
from fednas.report.differences import LEVEL, differences
from fednas.report.figures import style
from fednas.report.figures.style import Chart


def intervals(comparison: Comparison) -> Chart | None:
    found = [each for each in differences(comparison) if each.margin is not None]
    if not found or comparison.reference is None:
        return None
    labels = [style.wrapped(each.method.label, 48) for each in found]
    lines = 1.5 + max(label.count("\n") for label in labels)
    figure = style.new_figure(style.PAGE, 0.65 + len(labels) * lines * style.LINE)
    axes = figure.subplots()
    for place, each in enumerate(found):
        look: dict[str, Any] = style.look(comparison.methods.index(each.method)) | {"linestyle": ""}
        axes.errorbar(100 * each.mean, place, xerr=100 * (each.margin or 0), markersize=4.5, **look)
    axes.axvline(0, color=style.INK, linewidth=0.8)
    axes.set_yticks(range(len(labels)), labels)
    against = style.shortened(comparison.reference.label, 44)
    axes.set(
        xlabel=f"Test accuracy less that of {against} (points)", ylim=(len(labels) - 0.5, -0.5)
    )
    axes.grid(axis="x")
    caption = (
        f"Paired differences, with {LEVEL:.0%} intervals. One that crosses 0 is within the noise."
    )
    return Chart("differences", caption, figure)
