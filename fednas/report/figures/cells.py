"""Figures of a DARTS search: the cells that it found, how α moved, and each client's choices.

A cell is a small graph with two inputs and four nodes, each of which sums two operations on earlier
nodes. α is the weights by which the search mixes operations on each edge. A genotype lists the
edges that were kept in the normal and the reduction cell. A trial is one stored run.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from fednas.models.space import EDGES, INPUTS, NODES, OPERATIONS
from fednas.report.figures import style
from fednas.report.figures.style import Chart
from fednas.report.trial import Trial

TITLES = {"normal": "Normal cell", "reduce": "Reduction cell"}
# Pools are warm, separable convolutions blue and dilated ones green. The user's own are black.
PALETTE = style.GREY, "#d55e00", "#e69f00", "#cc79a7", "#56b4e9", "#0072b2", "#8fd19e", "#00805d"
COLOURS = dict(zip(OPERATIONS, PALETTE, strict=True))
CENTRED_TEXT: dict[str, Any] = {"ha": "center", "va": "center", "size": 7}


class DrawnEdge(NamedTuple):
    """An edge of a cell, from one node's number to another's."""

    operation: str
    colour: str
    source: int
    target: int


def _edges(cell: list[Any]) -> Iterator[DrawnEdge]:
    """Yield the edges of a cell, which is stored as two (operation, source) pairs for each node."""
    for index, (operation, source) in enumerate(cell):
        short_name = operation.rpartition(":")[2]  # a user's operation is "module:name"
        yield DrawnEdge(short_name, COLOURS.get(operation, style.INK), source, NODES[index // 2])


def draw_cells(trial: Trial) -> Chart | None:
    """Draw the cells of a run's genotype as graphs, or return None if it has no DARTS cells."""
    genotype = trial.results["genotype"] or {}
    if "normal" not in genotype:
        return None
    kinds = [kind for kind in TITLES if kind not in trial.results.get("unsearched_cells", ())]
    figure, panels = style.make_panels(style.PAGE_WIDTH, 2.8, len(kinds), per_row=1)
    for axes, kind in zip(panels, kinds, strict=True):
        _draw_cell(axes, genotype[kind])
        axes.set_title(TITLES[kind])
    subject = "The cells of the global α" if trial.scores_supernet else "The network's cells"
    caption = (
        f"{subject}, read from left to right. k−2 and k−1 are the outputs of the two cells before. "
        "Each numbered node sums the two operations that end at it, and the cell's output "
        "concatenates those four nodes."
    )
    return Chart("cells", caption, figure)


def _draw_cell(axes: Axes, cell: list[Any]) -> None:
    """Draw a stored cell's nodes in a row, each with one labelled arc above and one below."""
    angles = np.linspace(0, np.pi)
    for index, edge in enumerate(_edges(cell)):
        middle, span = (edge.source + edge.target) / 2, edge.target - edge.source
        # A longer arc is higher, so that no two labels lie in one place.
        height = (span + 0.4) * (-1) ** index
        axes.plot(middle + span / 2 * np.cos(angles), height * np.sin(angles), color=edge.colour)
        box = {"boxstyle": "round", "fc": "w", "ec": edge.colour}
        axes.text(middle, height, edge.operation, bbox=box, **CENTRED_TEXT)
    for node, name in enumerate(("k−2", "k−1", *map(str, NODES))):
        circle = {"boxstyle": "circle", "fc": style.INK if node >= INPUTS else style.GREY, "lw": 0}
        axes.text(node, 0, name, color="w", bbox=circle, **CENTRED_TEXT)
    axes.set(xlim=(-0.2, NODES[-1] + 0.2), ylim=(-6, 6))
    axes.set_axis_off()


def draw_alpha(trial: Trial) -> Chart | None:
    """Plot each operation's mean weight by round, or return None if α had no chance to move."""
    rows = [row for row in trial.metrics if any(key.startswith("normal/") for key in row)]
    if len(rows) < 2 or not trial.settings["alpha_lr"]:
        return None
    figure, panels = style.make_panels(style.PAGE_WIDTH, 2.2, 2)
    operations = [key.partition("/")[2] for key in rows[0] if key.startswith("normal/")]
    rounds = [row["round"] for row in rows]
    uniform = 1 / len(operations)
    for axes, (kind, title) in zip(panels, TITLES.items(), strict=True):
        for operation in operations:
            weights = [row.get(f"{kind}/{operation}", np.nan) for row in rows]
            axes.plot(rounds, weights, color=COLOURS.get(operation, style.INK), label=operation)
        axes.axhline(uniform, color=style.INK, linestyle=":", label="uniform")
        axes.set(title=title, xlabel="Round")
        axes.locator_params("x", integer=True)
    # The axis starts at 0, so that a flat search looks flat.
    top = max(2 * uniform, *panels[-1].get_ylim())
    panels[0].set(ylabel="Mean of softmax(α)", ylim=(0, top))
    style.add_legend(figure)
    caption = (
        "The weight that the search gave each operation, by round, averaged over a cell's edges. "
        "Lines that stay near the uniform weight mean that it found no preference."
    )
    return Chart("alpha", caption, figure)


def draw_client_choices(trial: Trial) -> Chart | None:
    """Draw a grid of clients by edges, coloured by operation, or return None if all chose alike."""
    genotypes = {
        client_id: client["genotype"]
        for client_id, client in trial.clients.items()
        if "normal" in (client.get("genotype") or {})
    }
    distinct_count = len(set(map(str, genotypes.values())))
    if distinct_count < 2:
        return None
    client_ids = sorted(genotypes, key=lambda name: str(genotypes[name]))  # equal ones lie together
    height = 1.2 + 0.13 * min(len(client_ids), style.MAX_TICK_NAMES)
    figure, panels = style.make_panels(style.PAGE_WIDTH, height, 2)
    for axes, (kind, title) in zip(panels, TITLES.items(), strict=True):
        picture = np.ones((len(client_ids), len(EDGES), 3))  # white, in RGB
        colours = {}  # by operation
        for row, client_id in enumerate(client_ids):
            for edge in _edges(genotypes[client_id][kind]):
                colours[edge.operation] = to_rgb(edge.colour)
                picture[row, EDGES.index((edge.source, edge.target))] = colours[edge.operation]
        for operation in sorted(colours):  # empty lines, only for the legend
            axes.plot([], [], "s", color=colours[operation], markersize=6, label=operation)
        axes.imshow(picture, aspect="auto", interpolation="nearest")
        style.name_ticks(axes.xaxis, [f"{source}→{target}" for source, target in EDGES])
        style.name_ticks(axes.yaxis, client_ids)
        axes.set(title=title, xlabel="Edge (0 and 1 are the inputs)")
    style.add_legend(figure)
    caption = (
        "The operation that each client chose on each edge. White means that it dropped the edge. "
        f"The clients chose {distinct_count:,} different architectures."
    )
    return Chart("operations", caption, figure)
