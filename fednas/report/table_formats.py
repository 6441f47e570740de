"""A report's table, and its output as CSV, Markdown, LaTeX and plain text.

A record is one row of a table, as a dictionary. Cells may hold users' names of sites and classes,
so each format escapes whatever it would otherwise take for markup.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from rich.cells import cell_len

from fednas.report.cell_text import percent
from fednas.report.score_names import SCORE_NAMES
from fednas.store.files import write_csv, write_text

ROWS_ON_A_PAGE = 45  # a longer LaTeX table runs over several pages
COLUMN_GAP = "  "
EMPTY_CELL = "–"
SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{"
LATEX_ESCAPES = str.maketrans(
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
    """Replace line breaks, terminal codes and a file name's undecodable bytes with spaces."""
    return re.sub("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]+", " ", text)


def markdown_text(text: str) -> str:
    """Escape text so that Markdown shows it as it is, on one line."""
    return re.sub(r"([\\`*_\[\]<>|&~$#!])", r"\\\1", one_line(text))


def latex_text(text: str) -> str:
    """Escape text so that LaTeX shows it as it is, on one line."""
    # LaTeX joins -- into a dash. Mark those hyphens first, since the escapes add dashes and braces.
    marked = re.sub("-(?=-)", "\0", one_line(text))
    return marked.translate(LATEX_ESCAPES).replace("\0", "-{}")


class Column(NamedTuple):
    """A column of a table: which value of each record it shows, and how."""

    key: str
    heading: str
    formatter: Callable[[Any], str] = str
    aligns_left: bool = False  # for a formatter other than `str` that also gives words

    @property
    def is_text(self) -> bool:
        """Whether the cells are words, which align left, and not numbers, which align right."""
        return self.aligns_left or self.formatter is str

    def cell(self, record: Mapping[str, Any]) -> str:
        """Format this column's value in a record, with "± deviation" if the record has one."""
        values = record.get(self.key), record.get(f"{self.key}_deviation")
        texts = [self.formatter(value) for value in values if value is not None]
        return " ± ".join(texts) or EMPTY_CELL


def score_column(key: str) -> Column:
    """Make a column of percentages for a score of results.json, under that score's one name."""
    return Column(key, SCORE_NAMES[key], percent)


@dataclass(frozen=True)
class ReportTable:
    """A table with its title and legend."""

    name: str  # of its files
    title: str
    records: Sequence[Mapping[str, Any]]  # the CSV file holds all their values, unrounded
    possible_columns: Sequence[Column]  # the other formats show those that are not empty
    legend: str = ""
    bold: Collection[tuple[int, str]] = ()  # cells, as a record's index and a column's key
    shrinks: bool = False  # whether LaTeX scales it down to the width of the page

    @cached_property
    def columns(self) -> list[Column]:
        """The columns that are shown, which are those with a value in at least one record."""
        return [
            column
            for column in self.possible_columns
            if any(record.get(column.key) is not None for record in self.records)
        ]

    def rows(self, escape: Callable[[str], str] = one_line, bold: str = "%s") -> list[list[str]]:
        """Return the text of every cell, row by row, starting with the headings.

        Args:
            escape: Makes a cell's text safe for the output's format.
            bold: That format's markup for a bold cell, with %s for the text.
        """
        rows = [[escape(column.heading) for column in self.columns]]
        for index, record in enumerate(self.records):
            cells = []
            for column in self.columns:
                text = escape(column.cell(record))
                cells.append(bold % text if (index, column.key) in self.bold else text)
            rows.append(cells)
        return rows

    def first_rows(self, max_rows: int) -> "ReportTable":
        """Return the table cut to at most `max_rows`. The legend says if any are missing."""
        if len(self.records) <= max_rows:
            return self
        legend = f"{self.legend} These are the first {max_rows:,} of {len(self.records):,} rows."
        return replace(self, records=self.records[:max_rows], legend=legend.strip())

    def write(self, folder: Path, stem: str, data_description: str = "") -> None:
        """Write the table into a folder as `stem`.csv, .md and .tex.

        Args:
            data_description: Names the dataset and the clients, for the LaTeX caption.
        """
        keys = list(dict.fromkeys(key for record in self.records for key in record))
        rows = [[record.get(key) for key in keys] for record in self.records]
        write_csv(folder / f"{stem}.csv", [keys, *rows])
        write_text(folder / f"{stem}.md", self.markdown())
        write_text(folder / f"{stem}.tex", self.latex(data_description))

    def markdown(self) -> str:
        """Render the table as Markdown, with its legend below it."""
        header, *rows = self.rows(markdown_text, "**%s**")
        alignments = [":--" if column.is_text else "--:" for column in self.columns]
        table = "".join(f"| {' | '.join(row)} |\n" for row in (header, alignments, *rows))
        return f"{table}\n{markdown_text(self.legend)}\n" if self.legend else table

    def latex(self, data_description: str = "") -> str:
        """Render the table as LaTeX in the booktabs style, and define a macro for its caption.

        Args:
            data_description: Names the dataset and the clients, for the caption.
        """
        header, *rows = self.rows(latex_text, r"\textbf{%s}")
        titles = dict.fromkeys(filter(None, (self.title, data_description)))
        caption = ". ".join([*titles, self.legend]).strip()
        alignments = "".join("l" if column.is_text else "r" for column in self.columns)
        is_long = len(rows) > ROWS_ON_A_PAGE
        environment = "longtable" if is_long else "tabular"
        packages = "booktabs,longtable" if is_long else "booktabs"
        begin, end = f"\\begin{{{environment}}}{{{alignments}}}", f"\\end{{{environment}}}"
        if self.shrinks and not is_long:
            packages += ",graphicx"
            begin, end = SHRINK_TO_FIT + begin, end + "}"
            # Break the headings at their commas, so that the table has to shrink less.
            header = [r"\shortstack[r]{" + cell.replace(", ", r",\\") + "}" for cell in header]
        lines = [
            f"% Needs \\usepackage{{{packages}}}",
            f"\\gdef\\FedNASCaption{{{latex_text(caption)}}}%",
            begin,
            r"\toprule",
            " & ".join(header) + r" \\",
            r"\midrule\endhead" if is_long else r"\midrule",
            *(" & ".join(row) + r" \\" for row in rows),
            r"\bottomrule",
            f"{end}%",
        ]
        return "\n".join(lines) + "\n"

    def text_blocks(self, width: int) -> Iterator[list[str]]:
        """Render the table for a terminal that is `width` characters wide, as lists of lines.

        Columns that do not fit go into a further block, which repeats the first column.
        """
        cells_by_column = zip(*self.rows(), strict=True)
        first_column, *other_columns = map(_pad_cells, self.columns, cells_by_column)
        lines = first_column
        for cells in other_columns:
            if lines is not first_column and cell_len(lines[0] + COLUMN_GAP + cells[0]) > width:
                yield lines
                lines = first_column
            lines = [line + COLUMN_GAP + cell for line, cell in zip(lines, cells, strict=True)]
        yield lines


def _pad_cells(column: Column, cells: Sequence[str]) -> list[str]:
    """Pad a column's cells with spaces to one width on a terminal, aligned left or right."""
    width = max(map(cell_len, cells))
    padded = []
    for cell in cells:
        spaces = " " * (width - cell_len(cell))
        padded.append(cell + spaces if column.is_text else spaces + cell)
    return padded
