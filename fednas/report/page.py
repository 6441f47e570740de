"""Drafts a report: each table and figure as files, and all of them in one page."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import yaml

import fednas
from fednas.report.cautions import cautions
from fednas.report.comparison import Comparison
from fednas.report.figures import charts_of
from fednas.report.figures.style import paper_style
from fednas.report.install import FIGURES, PAGE, TABLES
from fednas.report.tables import further_tables, leading_tables
from fednas.store.files import write_text

SCREEN_DPI = 112  # a wide figure and a narrow one then share a line
MOST_ROWS = 1000


def write_page(comparisons: Sequence[Comparison], left_out: Sequence[str], folder: Path) -> None:
    sections = [
        _section(comparison, f"{number}-" if len(comparisons) > 1 else "", folder)
        for number, comparison in enumerate(comparisons, 1)
    ]
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    page = template.render(
        sections=sections,
        left_out=left_out,
        runs=sum(len(comparison.trials) for comparison in comparisons),
        version=fednas.__version__,
    )
    write_text(folder / PAGE, page)


def _section(comparison: Comparison, prefix: str, folder: Path) -> dict[str, Any]:
    leading, further = leading_tables(comparison), list(further_tables(comparison))
    for table in (*leading, *further):
        replace(table, about=comparison.title).write(folder / TABLES, prefix + table.name)
    (folder / FIGURES).mkdir(exist_ok=True)
    groups: dict[str, list[dict[str, Any]]] = {}
    with paper_style():
        for heading, chart in charts_of(comparison):
            path = folder / FIGURES / (prefix + chart.name)
            chart.save(path.with_suffix(".png"), path.with_suffix(".pdf"))
            figure = {
                "name": path.name,
                "caption": chart.caption,
                "png": base64.b64encode(path.with_suffix(".png").read_bytes()).decode(),
                "width": round(chart.figure.get_figwidth() * SCREEN_DPI),
            }
            groups.setdefault(heading, []).append(figure)
    config = comparison.first.run.config if len(comparison.trials) == 1 else None
    return {
        "title": comparison.title,
        "prefix": prefix,
        "leading": leading,
        "further": [table.at_most(MOST_ROWS) for table in further],
        "cautions": cautions(comparison),
        "groups": groups,
        "config": config and yaml.safe_dump(config, sort_keys=False, allow_unicode=True),
    }
