"""The report's figures. Draw and save them inside `style.paper_style()`.

A comparison is a group of methods that had the same test images, and a chart is a matplotlib figure
with a name and a caption. A drawing function returns None where it would add nothing to the tables.
"""

from collections.abc import Iterator

from fednas.report.comparison import Comparison
from fednas.report.figures import cells, clients, curves, privacy, search
from fednas.report.figures.style import Chart

ARCHITECTURE_CHARTS = (
    search.draw_candidates,
    cells.draw_cells,
    cells.draw_alpha,
    cells.draw_client_choices,
)


def charts_of(comparison: Comparison) -> Iterator[tuple[str, Chart]]:
    """Draw all of a comparison's figures, and yield each after its heading on the page."""
    accuracy_charts = (
        search.draw_accuracy_by_budget(comparison),
        *curves.draw_curves(comparison),
        privacy.draw_accuracy_by_epsilon(comparison),
    )
    yield from (("Accuracy", chart) for chart in accuracy_charts if chart)
    yield from single_run_charts(comparison)


def single_run_charts(comparison: Comparison) -> Iterator[tuple[str, Chart]]:
    """Draw the figures that each show one run, and yield each after its heading on the page."""
    for row_number, method in enumerate(comparison.methods, 1):
        if not method.scored:
            continue
        trial = method.scored[0]
        for draw in ARCHITECTURE_CHARTS:
            if chart := draw(trial):
                if len(comparison.methods) > 1:
                    chart.name += f"-row-{row_number}"
                yield f"Architecture: {method.label}, seed {trial.seed}", chart
    class_charts = clients.draw_confusion(comparison), clients.draw_partition(comparison)
    yield from (("Classes", chart) for chart in class_charts if chart)
