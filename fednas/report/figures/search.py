"""How α moved, and what each client made of it."""

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from fednas.models.space import CELL_KINDS, EDGES, NODES, OPERATIONS, is_own, rows_into
from fednas.report.figures import style
from fednas.report.figures.clients import NAMED_CLIENTS
from fednas.report.figures.style import Chart
from fednas.report.trial import Trial
from fednas.spaces import genotype_text

CELL_TITLES = {"normal": "Normal cell", "reduce": "Reduction cell"}


def alpha(trial: Trial) -> Chart | None:
    rows = [row for row in trial.metrics if any(key.startswith("normal/") for key in row)]
    if not rows:
        return None
    figure = style.new_figure(style.PAGE, 2.2)
    all_axes = figure.subplots(1, 2, sharey=True)
    rounds, lines = [row["round"] for row in rows], {}
    uniform = 1 / sum(key.startswith("normal/") for key in rows[0])
    weights = [row[key] for row in rows for key in row if key.startswith(("normal/", "reduce/"))]
    for axes, kind in zip(all_axes, CELL_KINDS, strict=True):
        for at, operation in enumerate(_operations(trial)):
            if (key := f"{kind}/{operation}") in rows[0]:
                (lines[style.operation_name(operation)],) = axes.plot(
                    rounds,
                    [row.get(key, np.nan) for row in rows],
                    color=style.operation_colour(operation),
                    marker=style.MARKERS[at % len(style.MARKERS)],
                    markevery=1 if len(rows) <= 12 else 0.15,
                )
        level = axes.axhline(uniform, color=style.INK, linestyle=":", linewidth=0.9)
        axes.set(title=CELL_TITLES[kind], xlabel="Round")
        axes.grid()
        style.whole_numbers(axes.xaxis)
    # From 0, so that a flat search looks flat.
    all_axes[0].set(ylabel="Mean of softmax(α)", ylim=(0, max(2 * uniform, 1.05 * max(weights))))
    style.add_legend(figure, [*lines.items(), ("uniform", level)])
    furthest = max(abs(weight / uniform - 1) for weight in weights)
    caption = (
        "The weight of each operation by round, averaged over edges. None is ever more than "
        f"{furthest:.0%} from the uniform weight."
    )
    return Chart("alpha", caption, figure)


def choices(trial: Trial) -> Chart | None:
    if "normal" not in next(iter(trial.client_genotypes.values()), {}):
        return None
    clients, chosen = list(trial.client_genotypes), chosen_operations(trial)
    distinct = len(np.unique(chosen, axis=0))
    caption = (
        "The operation that each client chose on each edge; white where it dropped the edge. "
        f"Different genotypes: {distinct:,}."
    )
    if len(clients) > NAMED_CLIENTS:
        order = np.lexsort(chosen.reshape(len(clients), -1).T[::-1])
        clients, chosen = [clients[at] for at in order], chosen[order]
        caption += " Clients are sorted by genotype."
    figure = style.new_figure(style.PAGE, 0.9 + 0.14 * min(max(len(clients), 4), NAMED_CLIENTS))
    all_axes = figure.subplots(1, 2, sharey=True)
    operations = _operations(trial)
    colours = ListedColormap(["white", *map(style.operation_colour, operations[1:])])
    for at, (axes, kind) in enumerate(zip(all_axes, CELL_KINDS, strict=True)):
        axes.imshow(colours(chosen[:, at]), aspect="auto", interpolation="nearest")
        axes.set_xticks(range(len(EDGES)), [f"{a}→{b}" for a, b in EDGES], rotation=90)
        axes.set(title=CELL_TITLES[kind], xlabel="Edge (0 and 1 are the inputs)")
        axes.spines[:].set(visible=True, color=style.GREY)
        if len(clients) <= NAMED_CLIENTS:
            axes.hlines(np.arange(1, len(clients)) - 0.5, -0.5, len(EDGES) - 0.5, "white", lw=0.8)
        for node in NODES[1:]:
            axes.axvline(rows_into(node).start - 0.5, color=style.GREY, linewidth=0.6)
    style.name_ticks(all_axes[0].yaxis, clients, NAMED_CLIENTS)
    all_axes[0].set_ylabel(f"Client ({len(clients):,})")
    all_axes[1].tick_params(left=False)
    used = [operations[number] for number in np.unique(chosen) if number]
    patches = [(style.operation_name(o), Patch(color=style.operation_colour(o))) for o in used]
    style.add_legend(figure, patches)
    return Chart("operations", caption, figure)


def chosen_operations(trial: Trial) -> np.ndarray:
    """By client, kind of cell and edge, the operation's number. A dropped edge has zero's."""
    genotypes = [genotype_text.from_json(each) for each in trial.client_genotypes.values()]
    operations = _operations(trial)
    chosen = np.zeros((len(genotypes), len(CELL_KINDS), len(EDGES)), dtype=int)
    for client, genotype in enumerate(genotypes):
        for at, kind in enumerate(CELL_KINDS):
            for operation, source, node in genotype.edges(kind):
                chosen[client, at, EDGES.index((source, node))] = operations.index(operation)
    return chosen


def _operations(trial: Trial) -> list[str]:
    return [*OPERATIONS, *filter(is_own, trial.settings.get("search.candidates", ()))]
