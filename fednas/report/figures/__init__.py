"""The report's figures. Draw and save them inside `style.paper_style()`.

A function gives None where its figure would show nothing that a table does not.
"""

from collections.abc import Iterator

from fednas.report.comparison import Comparison
from fednas.report.figures import cells, clients, curves, privacy, search
from fednas.report.figures.style import Chart


def charts_of(comparison: Comparison) -> Iterator[tuple[str, Chart]]:
    """Each figure under its heading."""
    charts = search.by_budget(comparison), *curves.charts(comparison), privacy.chart(comparison)
    yield from (("Accuracy", chart) for chart in charts if chart)
    yield from pictures_of(comparison)


def pictures_of(comparison: Comparison) -> Iterator[tuple[str, Chart]]:
    """Those that show one run."""
    for row, method in enumerate(comparison.methods, 1):
        for draw in (search.candidates, cells.drawing, cells.alpha, cells.choices):
            if method.scored and (chart := draw(method.scored[0])):
                chart.name += f"-row-{row}" if len(comparison.methods) > 1 else ""
                yield f"Architecture: {method.label}, seed {method.scored[0].seed}", chart
    charts = clients.confusion(comparison), clients.partition(comparison)
    yield from (("Classes", chart) for chart in charts if chart)
