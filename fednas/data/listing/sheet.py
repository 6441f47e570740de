"""Reads the header and rows of a CSV file or an Excel workbook, with every cell as text.

The header may stand below other rows. It is found by `needed`: the names of the columns that the
table must have. `reader` holds the `dataset.*` settings.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterator
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fednas.data.reader import Reader
from fednas.errors import FedNASError

MAX_ROWS = 2_000_000
MAX_BYTES = 1_000_000_000
TOP_ROWS = 101  # the header is looked for among so many rows
DELIMITERS = ",;\t|"
WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
INVISIBLE = re.compile("[\0\ufeff\u200b\x1a]")


class Row(NamedTuple):
    """One row of a table."""

    number: int  # from 1, as a spreadsheet shows it
    cells: list[str]


class HeaderScore(NamedTuple):
    """How much a row looks like the header. Scores compare as tuples, and higher is better."""

    names_found: int  # of the needed ones
    tie_break: int


def read_sheet(
    reader: Reader, path: Path, needed: Collection[str], encoding: str | None, sheet: str | None
) -> tuple[Row, list[Row]]:
    """Read a table's header and the rows below it, without empty rows or repeats of the header.

    Args:
        reader: Holds the settings.
        path: The CSV or .xlsx file.
        needed: Column names. The header is the first row with all of them, or else the likeliest.
        encoding: That of a text file, or None to detect it.
        sheet: The sheet of a workbook, or None for the one with the needed columns.
    """
    names = {fold_header(name) for name in needed}
    with path.open("rb") as file:
        is_workbook = file.read(4) in WORKBOOK_SIGNATURES
    if is_workbook:
        if encoding:
            reader.refuse(f"dataset.encoding is not for a file such as {path.name}. Remove it.")
        header, *rows = _read_workbook(reader, path, names, sheet)
    else:
        if sheet:
            reader.refuse(f"dataset.sheet is not for a file such as {path.name}. Remove it.")
        header, *rows = _read_text_table(path, names, encoding)
    header_names = list(map(fold_header, header.cells))
    rows = [row for row in rows if row.cells and list(map(fold_header, row.cells)) != header_names]
    return header, rows


def fold_header(name: str) -> str:
    """Normalise a column's name: drop its case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", name.casefold())


def _read_workbook(reader: Reader, path: Path, needed: set[str], sheet: str | None) -> list[Row]:
    """Read the header and the following rows of one sheet of an .xlsx file.

    Args:
        reader: Holds the settings.
        path: The file.
        needed: The normalised names of the columns that the table must have.
        sheet: The sheet's name, or None for the one whose header fits best.
    """
    if find_spec("openpyxl") is None:
        raise FedNASError("A workbook needs an optional install. Run: pip install openpyxl")
    from fednas.data.listing.workbook import read_sheets

    sheets = read_sheets(
        reader, path, lambda name: not sheet or fold_header(name) == fold_header(sheet)
    )
    headers = {}
    for name, cells in sheets.items():
        if header := _find_sheet_header(cells, needed):
            headers[name] = header
    scores = {name: _header_score(header, needed) for name, header in headers.items()}
    complete = [name for name, score in scores.items() if score.names_found == len(needed)]
    if len(complete) > 1 or not headers:
        problem = "more than one sheet with these columns" if headers else "no such table"
        raise FedNASError(
            f"{path} has {problem}. Put all rows on one sheet, or choose among "
            f"{complete or list(sheets)} with dataset.sheet=NAME."
        )

    best = max(scores, key=scores.__getitem__)
    header_number = headers[best].number
    columns = sorted(sheets[best][header_number])
    rows = []
    for number, values in sorted(sheets[best].items()):
        if number >= header_number:
            under_header = [values.get(column, "") for column in columns]
            beyond_header = [value for column, value in values.items() if column > columns[-1]]
            rows.append(_make_row(number, under_header + beyond_header))
    return rows


def _find_sheet_header(cells: dict[int, dict[int, str]], needed: set[str]) -> Row | None:
    """Return the top row of a sheet that looks most like the header, or None if all are empty.

    Args:
        cells: The sheet's text, by row and column number.
        needed: The normalised names of the columns that the table must have.
    """
    top_rows = [
        _make_row(number, [values[column] for column in sorted(values)])
        for number, values in cells.items()
        if number <= TOP_ROWS
    ]
    filled = [row for row in top_rows if row.cells]
    return max(filled, key=lambda row: _header_score(row, needed), default=None)


def _read_text_table(path: Path, needed: set[str], encoding: str | None) -> Iterator[Row]:
    """Yield the header of a text table and then the rows below it, detecting the delimiter.

    Args:
        path: The file.
        needed: The normalised names of the columns that the table must have.
        encoding: The encoding to try first, instead of UTF-8.
    """
    from bs4 import UnicodeDammit

    _refuse_huge(path)
    encodings = [encoding or "utf-8", "windows-1252"]
    text = UnicodeDammit(path.read_bytes(), user_encodings=encodings).unicode_markup or ""
    lines = io.StringIO(INVISIBLE.sub("", text), newline="")
    # Line by line, so that a stray quotation mark in a title cannot swallow the header.
    top_lines = [line[: csv.field_size_limit()] for line in islice(lines, TOP_ROWS)]
    candidates = []
    for delimiter in DELIMITERS:
        for number, line in enumerate(top_lines, 1):
            record = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            candidates.append((_make_row(number, record), delimiter))
    if not any(row.cells for row, _ in candidates):
        raise FedNASError(f"{path} is empty. It needs a header, and a row for each image.")
    header, delimiter = max(candidates, key=lambda candidate: _header_score(candidate[0], needed))
    yield header

    lines.seek(0)
    below = islice(lines, header.number, None)
    number = header.number
    try:
        for record in csv.reader(below, delimiter=delimiter, skipinitialspace=True, strict=True):
            number += 1
            yield _make_row(number, record)
    except csv.Error as error:
        raise FedNASError(
            f"{path}, row {number + 1}: a quotation mark is out of place or never closed "
            f'({error}). Put a cell that holds one in quotes, and double it: "5"" disc".'
        ) from None


def _refuse_huge(path: Path) -> None:
    """Raise an error if a text table has too many bytes or lines, without loading it whole."""
    line_feeds = carriage_returns = 0
    too_large = path.stat().st_size > MAX_BYTES
    with path.open("rb") as file:
        while not too_large and (chunk := file.read(2**20)):
            line_feeds += chunk.count(b"\n")
            carriage_returns += chunk.count(b"\r")
            too_large = max(line_feeds, carriage_returns) > MAX_ROWS
    if too_large:
        raise FedNASError(
            f"{path} is too large. A table may have {MAX_ROWS:,} rows and {MAX_BYTES:,} bytes."
        )


def _header_score(row: Row, needed: set[str]) -> HeaderScore:
    """Score a row as the header, by how many of the needed column names it has.

    Among rows that have all of them, the first is best. Among others, the widest is.
    """
    names_found = len(needed & set(map(fold_header, row.cells)))
    return HeaderScore(names_found, -row.number if names_found == len(needed) else len(row.cells))


def _make_row(number: int, texts: list[str]) -> Row:
    """Make the row of this number, with its cells' texts cleaned and empty last cells dropped."""
    cells = [unicodedata.normalize("NFC", INVISIBLE.sub("", cell).strip()) for cell in texts]
    while cells and not cells[-1]:
        cells.pop()
    return Row(number, cells)
