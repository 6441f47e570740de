"""The one look of all the report's matplotlib figures, and helpers for their axes and legends.

Figures have a paper's column widths and colour-blind-safe colours, and show names as plain text.
"""

import logging
import math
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

COLUMN_WIDTH, PAGE_WIDTH = 3.4, 7.0  # in inches
CHARACTER_WIDTH = 0.058  # on average, in inches
DPI = 220
MAX_TICK_NAMES = 40  # along one axis
INK, GREY = "#1c2430", "#8a94a0"
# Okabe and Ito's palette.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#000000")
MARKERS = "os^Dv"
DASHES = ("-", "--", "-.", ":")
# For names in scripts that matplotlib's own font lacks.
FALLBACK_FONTS = ("Microsoft YaHei", "Malgun Gothic", "Arial Unicode MS", "Droid Sans Fallback")
RC_PARAMS: dict[str, Any] = {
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
    """A figure with its caption."""

    name: str  # of its files
    caption: str
    figure: Figure

    def save(self, *paths: Path) -> None:
        """Lay the figure out once, and save it to each path in the format of that path's suffix."""
        if engine := self.figure.get_layout_engine():
            engine.execute(self.figure)
            self.figure.set_layout_engine(None)
        for path in paths:
            # Without a date, the same figure gives the same bytes.
            metadata = {"CreationDate": None} if path.suffix == ".pdf" else None
            self.figure.savefig(path, dpi=DPI, metadata=metadata)


@contextmanager
def paper_style() -> Iterator[None]:
    """Use the report's matplotlib style inside the block, and hide warnings of missing glyphs.

    The user's own matplotlib settings are set aside, as they may ask for LaTeX.
    """
    installed = set(fontManager.get_font_names())
    family = ["DejaVu Sans", *(font for font in FALLBACK_FONTS if font in installed)]
    logging.getLogger("fontTools").setLevel(logging.ERROR)
    styles: list[Any] = ["default", RC_PARAMS | {"font.family": family}]
    with matplotlib.style.context(styles), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        yield


def make_panels(
    width: float, row_height: float, count: int = 1, per_row: int = 3
) -> tuple[Figure, Any]:
    """Make a figure with a grid of panels, and return it with the list of their axes.

    The panels share their y axis, so that none magnifies a tiny difference.

    Args:
        width: Of the whole figure, in inches.
        row_height: Of each row of panels, in inches.
        count: How many panels to make.
        per_row: How many panels stand side by side.
    """
    row_count = math.ceil(count / per_row)
    figure = Figure((width, row_height * row_count), dpi=DPI, layout="constrained")
    FigureCanvasAgg(figure)
    grid = list(figure.subplots(row_count, min(count, per_row), sharey=True, squeeze=False).flat)
    for spare in grid[count:]:
        spare.remove()
    return figure, grid[:count]


def line_style(index: int) -> dict[str, Any]:
    """Return the colour, marker and dashes that the method with that index has in all figures."""
    return {
        "color": COLOURS[index % len(COLOURS)],
        "marker": MARKERS[index % len(MARKERS)],
        "linestyle": DASHES[index // len(COLOURS) % len(DASHES)],
    }


def add_legend(figure: Figure) -> None:
    """Add one legend for all panels below them, in as many columns as fit, and grow the figure."""
    max_characters = int((figure.get_figwidth() - 0.6) / CHARACTER_WIDTH)
    handles = {  # by label, which merges the entries that panels share
        textwrap.fill(one_line(label), max_characters, max_lines=4): handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    column_count = max(1, max_characters // (max(map(len, handles), default=0) + 8))
    legend = figure.legend(
        handles.values(), handles, loc="outside lower center", ncols=column_count
    )
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


def format_x_axis(axes: Axes, label: str, formatter: Callable[[float], str]) -> None:
    """Label an x axis of positive amounts, and make it logarithmic if they span a wide range.

    Call it after plotting, since it reads the range of the data.

    Args:
        formatter: Turns a tick's value into its text.
    """

    def tick_text(value: float, _position: float) -> str:
        if value > 0:
            return formatter(value)
        return "0" if value == 0 else ""

    smallest, largest = axes.dataLim.intervalx
    if 0 < 10 * smallest < largest:
        axes.set_xscale("log")
        ticks = LogLocator(subs=(1, 3) if largest < 300 * smallest else (1,), numticks=7)
        axes.xaxis.set(major_locator=ticks, minor_formatter=NullFormatter())
    else:
        axes.locator_params("x", nbins=4, integer=largest >= 2)
    axes.xaxis.set_major_formatter(tick_text)
    axes.set_xlabel(label)


def name_ticks(axis: Axis, names: Sequence[str]) -> None:
    """Label positions 0, 1, 2 and so on of an axis with names, at even steps if there are many.

    A long name loses its middle, because names differ more at their ends.
    """
    step = math.ceil(len(names) / MAX_TICK_NAMES)
    shown = [one_line(name) for name in names[::step]]
    labels = [name if len(name) <= 22 else f"{name[:11]}…{name[-10:]}" for name in shown]
    is_crowded = axis is axis.axes.xaxis and len(labels) * max(map(len, labels)) > 25
    axis.set_ticks(range(0, len(names), step), labels, rotation=90 if is_crowded else 0)
    axis.grid(False)
