"""One look for all figures: a paper's column widths, colour-blind-safe colours, plain text."""

import logging
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.ticker import MaxNLocator

from fednas.models.space import OPERATIONS
from fednas.report.table_formats import one_line

COLUMN, PAGE = 3.4, 7.0  # widths in inches
LINE = 0.15  # the height of a line of text
CHARACTER = 0.058  # and the usual width of a character
DPI = 220
INK, GREY = "#1c2430", "#8a94a0"
# Okabe and Ito's palette.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#000000")
MARKERS = "os^Dv"
DASHES = ("-", "--", "-.", ":")
# Pools are warm, separable convolutions blue and dilated ones green.
OPERATION_COLOURS = dict(
    zip(
        OPERATIONS,
        (GREY, "#d55e00", "#e69f00", "#cc79a7", "#56b4e9", "#0072b2", "#8fd19e", "#00805d"),
        strict=True,
    )
)
# For names in scripts that matplotlib's own font lacks.
FALLBACK_FONTS = ("Microsoft YaHei", "Malgun Gothic", "Arial Unicode MS", "Droid Sans Fallback")
RC: dict[str, Any] = {
    "text.parse_math": False,  # a $ in a name is a $
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "figure.constrained_layout.h_pad": 0.06,
    "figure.constrained_layout.w_pad": 0.06,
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
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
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


def new_figure(width: float, height: float) -> Figure:
    figure = Figure((width, height), dpi=DPI, layout="constrained")
    FigureCanvasAgg(figure)
    return figure


def look(row: int) -> dict[str, Any]:
    """A row looks the same in every figure."""
    return {
        "color": COLOURS[row % len(COLOURS)],
        "marker": MARKERS[row % len(MARKERS)],
        "linestyle": DASHES[row // len(COLOURS) % len(DASHES)],
    }


def add_legend(figure: Figure, entries: Sequence[tuple[str, Artist]]) -> None:
    """Below the axes, in as many columns as fit. The figure grows by its height."""
    width = figure.get_figwidth()
    labels = [wrapped(label, int((width - 0.6) / CHARACTER)) for label, _ in entries]
    widths = np.array([max(map(len, label.split("\n"))) for label in labels]) * CHARACTER + 0.35

    def fits(columns: int) -> bool:
        return sum(column.max() for column in np.array_split(widths, columns)) <= width

    rows = -(-len(labels) // max(filter(fits, range(1, len(labels) + 1)), default=1))
    legend = figure.legend(
        [handle for _, handle in entries],
        labels,
        loc="outside lower center",
        ncols=-(-len(labels) // rows),
        columnspacing=1.2,
    )
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


def whole_numbers(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def name_ticks(axis: Axis, names: Sequence[str], most: int, length: int = 22) -> list[str]:
    """Name every place, or places at even steps where there are more than `most`."""
    step = -(-len(names) // most)
    if step > 2:
        step = -(-step // 5) * 5
    labels = [shortened(name, length) for name in names[::step]]
    axis.set_ticks(range(0, len(names), step), labels)
    return labels


def shortened(name: str, length: int) -> str:
    """The middle goes, since names often differ only at their ends."""
    name, half = one_line(name), length // 2
    return name if len(name) <= length else f"{name[:half]}…{name[-(half - 1) :]}"


def wrapped(label: str, length: int) -> str:
    return textwrap.fill(one_line(label), length, max_lines=4, placeholder="…")


def operation_colour(operation: str) -> str:
    """The user's own operations share one."""
    return OPERATION_COLOURS.get(operation, INK)


def operation_name(operation: str) -> str:
    """As `search.candidates` has it. The user's own goes without its module."""
    return operation.rpartition(":")[2]
