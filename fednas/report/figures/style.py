"""One look for all figures: a paper's column widths, colour-blind-safe colours, plain text."""

import logging
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.ticker import LogLocator, NullFormatter

from fednas.report.table_formats import one_line

COLUMN, PAGE = 3.4, 7.0  # widths in inches
CHARACTER = 0.058  # the usual width of a character
DPI = 220
NAMED = 40  # the most names along an axis
INK, GREY = "#1c2430", "#8a94a0"
# Okabe and Ito's palette.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#000000")
MARKERS = "os^Dv"
DASHES = ("-", "--", "-.", ":")
# For names in scripts that matplotlib's own font lacks.
FALLBACK_FONTS = ("Microsoft YaHei", "Malgun Gothic", "Arial Unicode MS", "Droid Sans Fallback")
RC: dict[str, Any] = {
    "text.parse_math": False,  # a $ in a name is a $
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "font.size": 8,
    "axes.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "grid.color": "#e6e9ed",
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.2,
}


@dataclass
class Chart:
    name: str
    caption: str
    figure: Figure

    def save(self, *paths: Path) -> None:
        if engine := self.figure.get_layout_engine():  # once, and not again for each format
            engine.execute(self.figure)
            self.figure.set_layout_engine(None)
        for path in paths:
            undated = {"CreationDate": None} if path.suffix == ".pdf" else None
            self.figure.savefig(path, dpi=DPI, metadata=undated)


@contextmanager
def paper_style() -> Iterator[None]:
    """Also sets the user's own matplotlib settings aside, as they may ask for LaTeX."""
    installed = set(fontManager.get_font_names())
    family = ["DejaVu Sans", *(font for font in FALLBACK_FONTS if font in installed)]
    logging.getLogger("fontTools").setLevel(logging.ERROR)
    styles: list[Any] = ["default", RC | {"font.family": family}]
    with matplotlib.style.context(styles), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        yield


def panels(width: float, height: float, count: int = 1, across: int = 3) -> tuple[Figure, Any]:
    """They share one scale, so that none magnifies a difference of nothing."""
    down = -(-count // across)
    figure = Figure((width, height * down), dpi=DPI, layout="constrained")
    FigureCanvasAgg(figure)
    grid = list(figure.subplots(down, min(count, across), sharey=True, squeeze=False).flat)
    for spare in grid[count:]:
        spare.remove()
    return figure, grid[:count]


def look(row: int) -> dict[str, Any]:
    """A row looks the same in every figure."""
    return {
        "color": COLOURS[row % len(COLOURS)],
        "marker": MARKERS[row % len(MARKERS)],
        "linestyle": DASHES[row // len(COLOURS) % len(DASHES)],
    }


def add_legend(figure: Figure) -> None:
    """Of all that has a label, in as many columns as fit. The figure grows by its height."""
    room = int((figure.get_figwidth() - 0.6) / CHARACTER)
    entries = {
        textwrap.fill(one_line(label), room, max_lines=4): handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    columns = max(1, room // (max(map(len, entries), default=0) + 8))
    legend = figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


def amounts(axes: Axes, label: str, show: Callable[[float], str]) -> None:
    """Call it after drawing: the x axis is logarithmic if the amounts span a wide range."""
    least, most = axes.dataLim.intervalx
    if 0 < 10 * least < most:
        axes.set_xscale("log")
        ticks = LogLocator(subs=(1, 3) if most < 300 * least else (1,), numticks=7)
        axes.xaxis.set(major_locator=ticks, minor_formatter=NullFormatter())
    else:
        axes.locator_params("x", nbins=4, integer=most >= 2)
    axes.xaxis.set_major_formatter(lambda x, _: show(x) if x > 0 else "0" * int(x == 0))
    axes.set_xlabel(label)


def name_ticks(axis: Axis, names: Sequence[str]) -> None:
    """Every name, or names at even steps. A long one loses its middle, as ends differ more."""
    step = -(-len(names) // NAMED)
    shown = [one_line(name) for name in names[::step]]
    labels = [name if len(name) <= 22 else f"{name[:11]}…{name[-10:]}" for name in shown]
    crowded = axis is axis.axes.xaxis and len(labels) * max(map(len, labels)) > 25
    axis.set_ticks(range(0, len(names), step), labels, rotation=90 * crowded)
    axis.grid(False)
