"""A table, and its forms as CSV, Markdown, LaTeX and plain text. Every cell stays text."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from rich.cells import cell_len

from fednas.store.files import write_csv, write_text

ROWS_ON_A_PAGE = 45
GAP, NOTHING = "  ", "–"
SHRINK = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{"
LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # After a row's \\, LaTeX would take [ or * for an argument.
    | {character: f"{{{character}}}" for character in "[]*`"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "α": r"$\alpha$",
        "ε": r"$\varepsilon$",
        "δ": r"$\delta$",
        "–": "--",
        "−": "$-$",
        "×": r"$\times$",
    }
)


def one_line(text: str) -> str:
    """Without line breaks, terminal codes, or the stand-ins for a file name's bad bytes."""
    return re.sub("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]+", " ", text)


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#!])", r"\\\1", one_line(text))


def latex_text(text: str) -> str:
    return re.sub("-(?=-)", "\0", one_line(text)).translate(LATEX).replace("\0", "-{}")


class Column(NamedTuple):
    key: str
    heading: str
    show: Callable[[Any], str] = str  # which marks words, and those align left

    def cell(self, record: Mapping[str, Any]) -> str:
        values = (record.get(key) for key in (self.key, f"{self.key}_deviation"))
        return " ± ".join(self.show(value) for value in values if value is not None) or NOTHING


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    records: Sequence[Mapping[str, Any]]  # the CSV file holds all of each, unrounded
    offered: Sequence[Column]  # the other forms show those that are not empty
    legend: str = ""
    bold: Collection[tuple[int, str]] = ()  # a record's place, and a key
    shrinks: bool = False  # to the width of a LaTeX page

    @cached_property
    def columns(self) -> list[Column]:
        return [c for c in self.offered if any(r.get(c.key) is not None for r in self.records)]

    def rows(self, text: Callable[[str], str] = one_line, bold: str = "%s") -> list[list[str]]:
        """The header comes first."""
        return [[text(column.heading) for column in self.columns]] + [
            [
                (bold if (at, c.key) in self.bold else "%s") % text(c.cell(record))
                for c in self.columns
            ]
            for at, record in enumerate(self.records)
        ]

    def at_most(self, rows: int) -> "Table":
        """For a page. The files hold every row."""
        if len(self.records) <= rows:
            return self
        legend = f"{self.legend} These are the first {rows:,} of {len(self.records):,} rows."
        return replace(self, records=self.records[:rows], legend=legend.strip())

    def write(self, folder: Path, stem: str, about: str = "") -> None:
        keys = list(dict.fromkeys(key for record in self.records for key in record))
        write_csv(folder / f"{stem}.csv", [keys, *(list(map(r.get, keys)) for r in self.records)])
        write_text(folder / f"{stem}.md", self.markdown())
        write_text(folder / f"{stem}.tex", self.latex(about))

    def markdown(self) -> str:
        header, *rows = self.rows(markdown_text, "**%s**")
        rule = [":--" if column.show is str else "--:" for column in self.columns]
        table = "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))
        return f"{table}\n{markdown_text(self.legend)}\n" if self.legend else table

    def latex(self, about: str = "") -> str:
        """`about` names the data, for the caption."""
        header, *rows = self.rows(latex_text, r"\textbf{%s}")
        caption = ". ".join([*dict.fromkeys(filter(None, (self.title, about))), self.legend])
        long = len(rows) > ROWS_ON_A_PAGE
        kind, package = ("longtable", ",longtable") if long else ("tabular", "")
        before = after = ""
        if self.shrinks and not long:
            package, before, after = ",graphicx", SHRINK, "}"
            header = [r"\shortstack[r]{" + each.replace(", ", r",\\") + "}" for each in header]
        lines = [
            f"% Needs \\usepackage{{booktabs{package}}}",
            f"\\gdef\\FedNASCaption{{{latex_text(caption.strip())}}}%",
            f"{before}\\begin{{{kind}}}{{{''.join('rl'[c.show is str] for c in self.columns)}}}",
            r"\toprule",
            " & ".join(header) + r" \\",
            r"\midrule\endhead" if long else r"\midrule",
            *(" & ".join(row) + r" \\" for row in rows),
            r"\bottomrule",
            f"\\end{{{kind}}}{after}%",
        ]
        return "\n".join(lines) + "\n"

    def blocks(self, width: int) -> Iterator[list[str]]:
        """Lines of text. Columns that do not fit go to a further block, after the first again."""
        first, *others = map(_padded, self.columns, zip(*self.rows(), strict=True))
        lines = first
        for column in others:
            if lines is not first and cell_len(lines[0] + GAP + column[0]) > width:
                yield lines
                lines = first
            lines = [line + GAP + cell for line, cell in zip(lines, column, strict=True)]
        yield lines


def _padded(column: Column, cells: Sequence[str]) -> list[str]:
    width = max(map(cell_len, cells))
    spaces = ((cell, " " * (width - cell_len(cell))) for cell in cells)
    return [cell + space if column.show is str else space + cell for cell, space in spaces]
