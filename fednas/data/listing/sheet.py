"""The cells of a table, however a spreadsheet saved it. Every cell stays text."""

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

MAX_ROWS, MAX_BYTES = 2_000_000, 1_000_000_000
TOP_ROWS = 101  # one of which is the header
DELIMITERS = ",;\t|"
WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
INVISIBLE = re.compile("[\0\ufeff\u200b\x1a]")


class Row(NamedTuple):
    number: int  # as a spreadsheet shows it
    cells: list[str]


def read_sheet(
    reader: Reader, path: Path, needed: Collection[str], encoding: str | None, sheet: str | None
) -> tuple[Row, list[Row]]:
    """The header, which is the first row with the `needed` names or else the likeliest one."""
    names = {folded(name) for name in needed}
    with path.open("rb") as file:
        is_workbook = file.read(4) in WORKBOOKS
    if encoding if is_workbook else sheet:
        key = "encoding" if is_workbook else "sheet"
        reader.refuse(f"dataset.{key} is not for a file such as {path.name}. Remove it.")
    if is_workbook:
        header, *rows = _of_workbook(reader, path, names, sheet)
    else:
        header, *rows = _of_text(path, names, encoding)
    repeated = list(map(folded, header.cells))
    return header, [row for row in rows if row.cells and list(map(folded, row.cells)) != repeated]


def folded(name: str) -> str:
    """A column's name without its case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", name.casefold())


def _of_workbook(reader: Reader, path: Path, needed: set[str], chosen: str | None) -> list[Row]:
    if find_spec("openpyxl") is None:
        raise FedNASError("A workbook needs an optional install. Run: pip install openpyxl")
    from fednas.data.listing.workbook import read_sheets

    sheets = read_sheets(reader, path, lambda name: folded(name) == folded(chosen or name))
    tables = {}
    for name, cells in sheets.items():
        top = [_row(n, [its[c] for c in sorted(its)]) for n, its in cells.items() if n <= TOP_ROWS]
        if top := [row for row in top if row.cells]:
            header = max(top, key=lambda row: _likeness(row, needed))
            tables[name] = _likeness(header, needed), header.number
    fitting = [name for name, ((found, _), _) in tables.items() if found == len(needed)]
    if len(fitting) > 1 or not tables:
        fault = "more than one sheet with these columns" if tables else "no such table"
        raise FedNASError(
            f"{path} has {fault}. Put all rows on one sheet, or choose among "
            f"{fitting or list(sheets)} with dataset.sheet=NAME."
        )
    name = max(tables, key=lambda each: tables[each][0])
    columns = sorted(sheets[name][start := tables[name][1]])
    return [
        _row(n, [*(its.get(c, "") for c in columns), *(its[c] for c in its if c > columns[-1])])
        for n, its in sorted(sheets[name].items())
        if n >= start
    ]


def _of_text(path: Path, needed: set[str], encoding: str | None) -> Iterator[Row]:
    from bs4 import UnicodeDammit

    _refuse_huge(path)
    encodings = [encoding or "utf-8", "windows-1252"]
    text = UnicodeDammit(path.read_bytes(), user_encodings=encodings).unicode_markup or ""
    lines = io.StringIO(INVISIBLE.sub("", text), newline="")
    # Line by line, so that a stray quotation mark in a title cannot swallow the header.
    top = [line[: csv.field_size_limit()] for line in islice(lines, TOP_ROWS)]
    candidates = [
        (_row(number, next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])), mark)
        for mark in DELIMITERS
        for number, line in enumerate(top, 1)
    ]
    if not any(row.cells for row, _ in candidates):
        raise FedNASError(f"{path} is empty. It needs a header, and a row for each image.")
    header, mark = max(candidates, key=lambda each: _likeness(each[0], needed))
    yield header
    lines.seek(0)
    below, number = islice(lines, header.number, None), header.number
    try:
        for record in csv.reader(below, delimiter=mark, skipinitialspace=True, strict=True):
            yield _row(number := number + 1, record)
    except csv.Error as error:
        raise FedNASError(
            f"{path}, row {number + 1}: a quotation mark is out of place or never closed "
            f'({error}). Put a cell that holds one in quotes, and double it: "5"" disc".'
        ) from None


def _refuse_huge(path: Path) -> None:
    feeds = returns = 0
    too_large = path.stat().st_size > MAX_BYTES
    with path.open("rb") as file:
        while not too_large and (chunk := file.read(2**20)):
            feeds, returns = feeds + chunk.count(b"\n"), returns + chunk.count(b"\r")
            too_large = max(feeds, returns) > MAX_ROWS
    if too_large:
        raise FedNASError(
            f"{path} is too large. A table may have {MAX_ROWS:,} rows and {MAX_BYTES:,} bytes."
        )


def _likeness(row: Row, needed: set[str]) -> tuple[int, int]:
    """To a header. Of those with all names the first is best, and of the others the widest."""
    found = len(needed & set(map(folded, row.cells)))
    return found, -row.number if found == len(needed) else len(row.cells)


def _row(number: int, record: list[str]) -> Row:
    cells = [unicodedata.normalize("NFC", INVISIBLE.sub("", cell).strip()) for cell in record]
    while cells and not cells[-1]:
        cells.pop()
    return Row(number, cells)
