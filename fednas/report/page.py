"""Writes a report's files: each table and figure on its own, and all of them in one HTML page.

A comparison is a group of methods that had the same test images. Each is a section of the page.
"""

import base64
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import yaml

import fednas
from fednas.report.cautions import cautions
from fednas.report.comparison import Comparison
from fednas.report.figures import charts_of
from fednas.report.figures.style import paper_style
from fednas.report.tables import summary_table, tables_of
from fednas.store.files import write_text

SCREEN_DPI = 112  # a wide figure and a narrow one then share a line


class EmbeddedFigure(NamedTuple):
    """A figure as the page holds it."""

    name: str  # of its files
    caption: str
    png: str  # in base64
    width: int  # in CSS pixels


def write_page(comparisons: Sequence[Comparison], left_out: Sequence[str], path: Path) -> None:
    """Write the page at `path`, and the folders `tables` and `figures` beside it.

    Args:
        left_out: A sentence for each run that has no result.
    """
    summary = summary_table(comparisons)
    if summary.records:
        data_description = "; ".join(comparison.title for comparison in comparisons)
        summary.write(path.parent / "tables", summary.name, data_description)
    sections = [
        _write_section(comparison, f"{number}-" if len(comparisons) > 1 else "", path.parent)
        for number, comparison in enumerate(comparisons, 1)
    ]
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    page = template.render(
        runs=sum(len(comparison.trials) for comparison in comparisons),
        version=fednas.__version__,
        summary=summary,
        sections=sections,
        left_out=left_out,
    )
    write_text(path, page)


def _write_section(comparison: Comparison, prefix: str, folder: Path) -> dict[str, Any]:
    """Write one comparison's tables and figures, and return the values for the page's template.

    Args:
        prefix: The start of the files' names, which keeps several comparisons' files apart.
        folder: The report's folder.
    """
    main_tables, detail_tables = tables_of(comparison)
    for table in (*main_tables, *detail_tables):
        table.write(folder / "tables", prefix + table.name, comparison.title)
    config_text = None
    if len(comparison.trials) == 1:
        config = comparison.example.run.config
        config_text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    return {
        "title": comparison.title,
        "prefix": prefix,
        "main_tables": main_tables,
        "detail_tables": detail_tables,
        "cautions": cautions(comparison),
        "figures": _write_figures(comparison, prefix, folder / "figures"),
        "config": config_text,
    }


def _write_figures(
    comparison: Comparison, prefix: str, folder: Path
) -> dict[str, list[EmbeddedFigure]]:
    """Save each figure as PNG and PDF, with `prefix` before its name. Return them by heading."""
    folder.mkdir(exist_ok=True)
    figures: dict[str, list[EmbeddedFigure]] = {}
    with paper_style():
        for heading, chart in charts_of(comparison):
            path = folder / f"{prefix}{chart.name}.png"
            chart.save(path, path.with_suffix(".pdf"))
            png = base64.b64encode(path.read_bytes()).decode()
            width = round(chart.figure.get_figwidth() * SCREEN_DPI)
            figure = EmbeddedFigure(path.stem, chart.caption, png, width)
            figures.setdefault(heading, []).append(figure)
    return figures
