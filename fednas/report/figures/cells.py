"""Drawings of a genotype's two cells."""

from collections.abc import Sequence
from itertools import accumulate

from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import FancyBboxPatch, PathPatch
from matplotlib.path import Path

from fednas.models.space import CELL_KINDS, INPUTS
from fednas.report.figures import style
from fednas.report.figures.cell_layout import Layout, Place, lay_out
from fednas.report.figures.search import CELL_TITLES
from fednas.report.figures.style import Chart
from fednas.report.trial import Trial
from fednas.spaces import genotype_text

# All in inches.
ROW, BOX = 0.27, 0.19
END_WIDTH, OPERATION_WIDTH, NODE_WIDTH = 0.42, 0.8, BOX
WIDEST_GAP, MARGIN, TITLE = 0.6, 0.05, 0.3
LINE_COLOUR = "#5b6675"

Edges = Sequence[tuple[str, int, int]]


def drawing(trial: Trial) -> Chart | None:
    if "normal" not in (trial.results["genotype"] or {}):
        return None
    genotype = genotype_text.from_json(trial.results["genotype"])
    kinds = [kind for kind in CELL_KINDS if kind not in trial.results.get("unsearched_cells", ())]
    edges = {kind: list(genotype.edges(kind)) for kind in kinds}
    layouts = {kind: lay_out(edges[kind]) for kind in kinds}
    figure = style.new_figure(style.PAGE, 1)
    figure.set_layout_engine(None)
    axes = figure.add_axes((0, 0, 1, 1))
    top = right = 0.0
    for kind, layout in layouts.items():
        axes.text(MARGIN, top + TITLE / 2, CELL_TITLES[kind], fontsize=9, va="center")
        end, top = _draw_cell(axes, edges[kind], layout, top + TITLE)
        right = max(right, end)
    axes.set(xlim=(0, right + MARGIN), ylim=(top + MARGIN, 0))
    axes.set_axis_off()
    figure.set_size_inches(right + MARGIN, top + MARGIN)
    whose = "The cells of the global α" if trial.searches and not trial.retrains else "The cells"
    caption = (
        f"{whose}. Each node sums its two operations, and cell k joins the four nodes' channels. "
        "Its inputs, nodes 0 and 1, are cells k−2 and k−1."
    )
    return Chart("cells", caption, figure)


def _draw_cell(axes: Axes, edges: Edges, layout: Layout, top: float) -> tuple[float, float]:
    """Gives the drawing's right and lower ends."""
    inner = max(place.column for place in layout.heights) - 1
    widths = [END_WIDTH, *(OPERATION_WIDTH, NODE_WIDTH) * (inner // 2), END_WIDTH]
    gap = min(WIDEST_GAP, (style.PAGE - 2 * MARGIN - sum(widths)) / (len(widths) - 1))
    lefts = list(accumulate((width + gap for width in widths), initial=MARGIN))
    highest = min(layout.heights.values())
    y = {place: top + BOX / 2 + ROW * (at - highest) for place, at in layout.heights.items()}
    for start, end in layout.links:
        x0, x1 = lefts[start.column] + widths[start.column], lefts[end.column]
        middle = (x0 + x1) / 2
        points = [(x0, y[start]), (middle, y[start]), (middle, y[end]), (x1, y[end])]
        codes = [Path.MOVETO, *[Path.CURVE4] * 3]
        if end.kind == "line":
            points.append((x1 + widths[end.column], y[end]))
            codes.append(Path.LINETO)
        axes.add_artist(PathPatch(Path(points, codes), fill=False, color=LINE_COLOUR, lw=0.8))
    boxes = [place for place in layout.heights if place.kind != "line"]
    tips = [(lefts[place.column] - 0.025, y[place]) for place in boxes if place.column]
    axes.plot(*zip(*tips, strict=True), ">", color=LINE_COLOUR, markersize=3, markeredgewidth=0)
    for place in boxes:
        _draw_box(axes, place, edges, lefts[place.column], y[place], widths[place.column])
    return lefts[-1] - gap, max(y.values()) + BOX / 2


def _draw_box(axes: Axes, place: Place, edges: Edges, left: float, y: float, width: float) -> None:
    fill: str | tuple[float, float, float]
    if place.kind == "operation":
        operation = edges[place.number][0]
        text, ink, rounding = style.operation_name(operation), style.INK, 0.03
        outline = style.operation_colour(operation)
        red, green, blue = (0.75 + 0.25 * part for part in to_rgb(outline))
        fill = red, green, blue
    elif place.kind == "node" and place.number >= INPUTS:
        text, ink, rounding, outline, fill = str(place.number), style.INK, BOX / 2, style.INK, "w"
    else:
        text = "cell k" if place.kind == "output" else f"k−{INPUTS - place.number}"
        ink, rounding, outline, fill = "white", 0.03, style.INK, style.INK
    shape = f"round,pad=0,rounding_size={rounding}"
    corner = left, y - BOX / 2
    axes.add_artist(FancyBboxPatch(corner, width, BOX, shape, fc=fill, ec=outline, lw=0.8))
    axes.text(left + width / 2, y, text, color=ink, fontsize=7, ha="center", va="center_baseline")
