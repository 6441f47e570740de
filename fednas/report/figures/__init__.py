"""The report's figures. Draw and save them inside `style.paper_style()`."""

from collections.abc import Iterator

from fednas.report.comparison import Comparison
from fednas.report.figures import (
    cells,
    clients,
    curves,
    differences,
    errors,
    networks,
    search,
    tuning,
)
from fednas.report.figures.style import Chart


def charts_of(comparison: Comparison) -> Iterator[tuple[str, Chart]]:
    """Each figure that the runs give cause for, under its heading. One is drawn at a time."""
    for draw in (
        differences.intervals,
        networks.by_cost,
        curves.by_round,
        curves.by_time,
        curves.by_compute,
        curves.by_bytes,
        tuning.by_rate,
        tuning.by_epsilon,
    ):
        if chart := draw(comparison):
            yield "Accuracy", chart
    for chart in (clients.spread(comparison), clients.heat_map(comparison.example)):
        if chart:
            yield "Clients", chart
    for draw in (errors.confusion, errors.calibration):
        if chart := draw(comparison):
            yield "Errors", chart
    for row, method in enumerate(comparison.methods, 1):
        for trial in method.scored[:1]:
            for draw_run in (search.alpha, cells.drawing, networks.drawing, search.choices):
                if chart := draw_run(trial):
                    chart.name += f"-row-{row}" if len(comparison.methods) > 1 else ""
                    yield f"Architecture: {method.label}, seed {trial.seed}", chart
