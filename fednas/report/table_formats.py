"""A table, and its forms as CSV, Markdown, LaTeX and plain text. Every cell stays text."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from fednas.store.files import write_csv, write_text

ROWS_ON_A_PAGE = 45
GAP = "  "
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


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    records: Sequence[Mapping[str, Any]] = ()  # unrounded, for the CSV file in the rows' place
    words: int = 1  # the leading columns that align left
    legend: str = ""
    about: str = ""  # the data, for the caption of a table whose title does not state them

    def at_most(self, rows: int) -> "Table":
        """For a page. The files hold every row."""
        if len(self.rows) <= rows:
            return self
        legend = f"{self.legend} These are the first {rows:,} of {len(self.rows):,} rows."
        return replace(self, rows=self.rows[:rows], legend=legend.strip())

    def write(self, folder: Path, stem: str) -> None:
        write_csv(folder / f"{stem}.csv", self.data())
        write_text(folder / f"{stem}.md", self.markdown())
        write_text(folder / f"{stem}.tex", self.latex())

    def data(self) -> list[Sequence[Any]]:
        if not self.records:
            return [self.header, *self.rows]
        keys = list(dict.fromkeys(key for record in self.records for key in record))
        return [keys, *([record.get(key) for key in keys] for record in self.records)]

    def markdown(self) -> str:
        header, *rows = ([markdown_text(cell) for cell in row] for row in self._all_rows())
        rule = [":--" if at < self.words else "--:" for at in range(len(header))]
        table = "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))
        return f"{table}\n{markdown_text(self.legend)}\n" if self.legend else table

    def latex(self) -> str:
        header, *rows = (" & ".join(map(latex_text, row)) + r" \\" for row in self._all_rows())
        caption = ". ".join([*dict.fromkeys(filter(None, (self.title, self.about))), self.legend])
        long = len(rows) > ROWS_ON_A_PAGE
        kind = "longtable" if long else "tabular"
        lines = [
            f"% Needs \\usepackage{{booktabs{',longtable' if long else ''}}}",
            *([f"% {one_line(self.legend)}"] if self.legend else []),
            f"\\gdef\\FedNASCaption{{{latex_text(caption.strip())}}}%",
            f"\\begin{{{kind}}}{{{('l' * self.words).ljust(len(self.header), 'r')}}}",
            r"\toprule",
            header,
            r"\midrule\endhead" if long else r"\midrule",
            *rows,
            r"\bottomrule",
            f"\\end{{{kind}}}",
        ]
        return "\n".join(lines) + "\n"

    def blocks(self, width: int) -> Iterator[list[str]]:
        """Lines of text. Columns that do not fit go to a further block, after the first again."""
        columns = enumerate(zip(*self._all_rows(), strict=True))
        first, *others = (_padded(cells, left=at < self.words) for at, cells in columns)
        lines = first
        for column in others:
            if lines is not first and cell_len(lines[0] + GAP + column[0]) > width:
                yield lines
                lines = first
            lines = [line + GAP + cell for line, cell in zip(lines, column, strict=True)]
        yield lines

    def _all_rows(self) -> list[Sequence[str]]:
        return [self.header, *self.rows]


def _padded(cells: Sequence[str], left: bool) -> list[str]:
    cells = [one_line(cell) for cell in cells]
    width = max(map(cell_len, cells))
    spaces = ((cell, " " * (width - cell_len(cell))) for cell in cells)
    return [cell + space if left else space + cell for cell, space in spaces]
