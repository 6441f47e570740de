"""Drafts a report: each table and figure as files, and all of them in one page."""

import base64
from collections.abc import Sequence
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
from fednas.report.tables import summary, tables_of
from fednas.store.files import write_text

SCREEN_DPI = 112  # a wide figure and a narrow one then share a line


def write_page(comparisons: Sequence[Comparison], left_out: Sequence[str], path: Path) -> None:
    if (overview := summary(comparisons)).records:
        about = "; ".join(each.title for each in comparisons)
        overview.write(path.parent / "tables", overview.name, about)
    sections = [
        _section(comparison, f"{number}-" if len(comparisons) > 1 else "", path.parent)
        for number, comparison in enumerate(comparisons, 1)
    ]
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    facts = {"runs": sum(len(each.trials) for each in comparisons), "version": fednas.__version__}
    write_text(
        path,
        template.render(facts, summary=overview, sections=sections, left_out=left_out, str=str),
    )


def _section(comparison: Comparison, prefix: str, folder: Path) -> dict[str, Any]:
    leading, further = tables_of(comparison)
    for table in (*leading, *further):
        table.write(folder / "tables", prefix + table.name, comparison.title)
    (folder / "figures").mkdir(exist_ok=True)
    groups: dict[str, list[tuple[str, str, str, int]]] = {}
    with paper_style():
        for heading, chart in charts_of(comparison):
            path = folder / "figures" / f"{prefix}{chart.name}.png"
            chart.save(path, path.with_suffix(".pdf"))
            png = base64.b64encode(path.read_bytes()).decode()
            width = round(chart.figure.get_figwidth() * SCREEN_DPI)
            groups.setdefault(heading, []).append((path.stem, chart.caption, png, width))
    config = comparison.example.run.config if len(comparison.trials) == 1 else None
    return {
        "title": comparison.title,
        "prefix": prefix,
        "leading": leading,
        "further": further,
        "cautions": cautions(comparison),
        "groups": groups,
        "config": config and yaml.safe_dump(config, sort_keys=False, allow_unicode=True),
    }
