"""DARTS's cells: a drawing, how α moved, and what each client made of it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.colors import to_rgb

from fednas.models.space import EDGES, INPUTS, NODES, OPERATIONS
from fednas.report.figures import style
from fednas.report.figures.style import Chart
from fednas.report.trial import Trial

TITLES = {"normal": "Normal cell", "reduce": "Reduction cell"}
# Pools are warm, separable convolutions blue and dilated ones green. The user's own are black.
PALETTE = style.GREY, "#d55e00", "#e69f00", "#cc79a7", "#56b4e9", "#0072b2", "#8fd19e", "#00805d"
COLOURS = dict(zip(OPERATIONS, PALETTE, strict=True))


def _edges(cell: list[Any]) -> Iterator[tuple[str, str, int, int]]:
    """Each one's name, colour, source and node."""
    for at, (operation, source) in enumerate(cell):
        colour = COLOURS.get(operation, style.INK)
        yield operation.rpartition(":")[2], colour, source, NODES[at // 2]


def drawing(trial: Trial) -> Chart | None:
    """Nodes in a row, each with one arc above and one below. No two arcs share a summit."""
    if "normal" not in (genotype := trial.results["genotype"] or {}):
        return None
    kinds = [kind for kind in TITLES if kind not in trial.results.get("unsearched_cells", ())]
    figure, all_axes = style.panels(style.PAGE, 2.8, len(kinds), across=1)
    turn, text = np.linspace(0, np.pi), {"ha": "center", "va": "center", "size": 7}
    for axes, kind in zip(all_axes, kinds, strict=True):
        for at, (name, colour, source, node) in enumerate(_edges(genotype[kind])):
            middle, span = (source + node) / 2, node - source
            height = (span + 0.4) * (-1) ** at
            axes.plot(middle + span / 2 * np.cos(turn), height * np.sin(turn), color=colour)
            axes.text(
                middle, height, name, bbox={"boxstyle": "round", "fc": "w", "ec": colour}, **text
            )
        for node, name in enumerate(("k−2", "k−1", *map(str, NODES))):
            fill = style.INK if node >= INPUTS else style.GREY
            axes.text(
                node, 0, name, color="w", bbox={"boxstyle": "circle", "fc": fill, "lw": 0}, **text
            )
        axes.set(title=TITLES[kind], xlim=(-0.2, NODES[-1] + 0.2), ylim=(-6, 6))
        axes.set_axis_off()
    whose = "The cells of the global α" if trial.searches and not trial.retrains else "The cells"
    caption = (
        f"{whose}, read from left to right. The inputs are cells k−2 and k−1. Each numbered node "
        "sums the two operations that end at it, and the cell's output joins those four nodes."
    )
    return Chart("cells", caption, figure)


def alpha(trial: Trial) -> Chart | None:
    rows = [row for row in trial.metrics if any(key.startswith("normal/") for key in row)]
    if len(rows) < 2 or not trial.settings["alpha_lr"]:
        return None
    figure, all_axes = style.panels(style.PAGE, 2.2, 2)
    operations = [key.partition("/")[2] for key in rows[0] if key.startswith("normal/")]
    rounds, uniform = [row["round"] for row in rows], 1 / len(operations)
    for axes, (kind, title) in zip(all_axes, TITLES.items(), strict=True):
        for operation in operations:
            weights = [row.get(f"{kind}/{operation}", np.nan) for row in rows]
            axes.plot(rounds, weights, color=COLOURS.get(operation, style.INK), label=operation)
        axes.axhline(uniform, color=style.INK, linestyle=":", label="uniform")
        axes.set(title=title, xlabel="Round")
        axes.locator_params("x", integer=True)
    # From 0, so that a flat search looks flat.
    all_axes[0].set(ylabel="Mean of softmax(α)", ylim=(0, max(2 * uniform, *axes.get_ylim())))
    style.add_legend(figure)
    return Chart("alpha", "The weight of each operation by round, averaged over edges.", figure)


def choices(trial: Trial) -> Chart | None:
    own = {
        n: c["genotype"] for n, c in trial.clients.items() if "normal" in (c.get("genotype") or {})
    }
    if (distinct := len(set(map(str, own.values())))) < 2:
        return None
    clients = sorted(own, key=lambda name: str(own[name]))  # equal ones lie together
    figure, all_axes = style.panels(style.PAGE, 1.2 + 0.13 * min(len(clients), style.NAMED), 2)
    for axes, (kind, title) in zip(all_axes, TITLES.items(), strict=True):
        picture, used = np.ones((len(clients), len(EDGES), 3)), {}
        for row, client in enumerate(clients):
            for name, colour, source, node in _edges(own[client][kind]):
                picture[row, EDGES.index((source, node))] = used[name] = to_rgb(colour)
        for name in sorted(used):
            axes.plot([], [], "s", color=used[name], markersize=6, label=name)
        axes.imshow(picture, aspect="auto", interpolation="nearest")
        style.name_ticks(axes.xaxis, [f"{source}→{node}" for source, node in EDGES])
        style.name_ticks(axes.yaxis, clients)
        axes.set(title=title, xlabel="Edge (0 and 1 are the inputs)")
    style.add_legend(figure)
    caption = (
        "The operation that each client chose on each edge; white where it dropped the edge. "
        f"Different genotypes: {distinct:,}."
    )
    return Chart("operations", caption, figure)
