"""The cells of a table, however a spreadsheet saved it. Every cell stays text."""

import codecs
import csv
import io
import logging
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fednas.data.files import workbook
from fednas.errors import FedNASError

MAX_ROWS = 2_000_000
MAX_BYTES = 1_000_000_000
ROWS_ABOVE_HEADER = 100
DELIMITERS = ",;\t|"
WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which it begins with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
INVISIBLE = re.compile("[\ufeff\u200b\x1a]")

log = logging.getLogger(__name__)


class Row(NamedTuple):
    number: int  # as a spreadsheet shows it
    cells: list[str]


class Sheet(NamedTuple):
    header: Row
    rows: list[Row]


def read_sheet(
    path: Path, needed: Collection[str], encoding: str | None = None, sheet: str | None = None
) -> Sheet:
    """The header is the first row with the `needed` names, or else the likeliest one."""
    names = {folded(name) for name in needed}
    with path.open("rb") as file:
        if file.read(4) in WORKBOOKS:
            return _of_workbook(path, names, sheet)
    if sheet is not None:
        raise FedNASError(f"{path} is text, and has no sheets. Remove dataset.sheet.")
    _refuse_huge(path)
    text = _text(path, path.read_bytes(), encoding)
    delimiter, header, end = _find_header(path, text, names)
    below = io.StringIO(text[end:], newline="")
    records = csv.reader(below, delimiter=delimiter, skipinitialspace=True, strict=True)
    return _below(path, header, records)


def _below(path: Path, header: Row, records: Iterable[list[str]]) -> Sheet:
    rows, repeated, number = [], list(map(folded, header.cells)), header.number
    try:
        for number, record in enumerate(records, header.number + 1):
            cells = _cleaned(record)
            if cells and (len(cells) != len(repeated) or list(map(folded, cells)) != repeated):
                rows.append(Row(number, cells))
    except csv.Error as error:
        raise FedNASError(
            f"{path}, row {number + 1}: a quotation mark is out of place or never closed "
            f'({error}). Put a cell that holds one in quotes, and double it: "5"" disc".'
        ) from None
    return Sheet(header, rows)


def _of_workbook(path: Path, needed: set[str], chosen: str | None) -> Sheet:
    with workbook.open_sheets(path, MAX_BYTES) as sheets:
        headers = {}
        for name in (each for each in sheets if chosen is None or folded(each) == folded(chosen)):
            top = islice(workbook.records(sheets[name]), ROWS_ABOVE_HEADER + 1)
            rows = [Row(number, _cleaned(record)) for number, record in enumerate(top, 1)]
            if rows := [row for row in rows if row.cells]:
                headers[name] = max(rows, key=lambda row: _likeness(row, needed))
        fitting = [
            name for name, row in headers.items() if _likeness(row, needed)[0] == len(needed)
        ]
        if len(fitting) > 1 or not headers:
            fault = "more than one sheet with these columns" if headers else "no such table"
            raise FedNASError(
                f"{path} has {fault}. Put all rows on one sheet, or choose among "
                f"{fitting or list(sheets)} with dataset.sheet=NAME."
            )
        name = max(headers, key=lambda each: _likeness(headers[each], needed))
        below = islice(workbook.records(sheets[name]), headers[name].number, None)
        return _below(path, headers[name], below)


def folded(name: str) -> str:
    """A column's name without its case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", name.casefold())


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


def _text(path: Path, raw: bytes, encoding: str | None) -> str:
    # charset-normalizer (3.5) guesses by language, and a table is too little of that. Even when
    # held to these encodings, it finds none for some short Windows-1252 and UTF-16 tables, and it
    # takes UTF-8 with one stray byte for Windows-1252, which changes every accented label.
    known = next((MARKS[mark] for mark in MARKS if raw.startswith(mark)), encoding)
    if known is None and raw[:200].count(0) > len(raw[:200]) // 4:
        known = "utf-16-le" if raw[1:200:2].count(0) > raw[0:200:2].count(0) else "utf-16-be"
    try:
        return raw.decode(known or "utf-8").rstrip("\0")
    except LookupError:
        raise FedNASError(f"dataset.encoding={encoding} is no encoding. Try cp1252.") from None
    except UnicodeError as error:
        line = len((raw[: getattr(error, "start", 0)] + b".").splitlines())
        # Where UTF-8 characters occur as well, two files were joined, and any one guess is wrong.
        if known is None and raw.decode("utf-8", "ignore").isascii():
            log.warning(
                "%s is not UTF-8, and was read as Windows-1252. If names come out wrong, save it "
                "as CSV UTF-8, or set dataset.encoding.",
                path,
            )
            return raw.decode("cp1252", "replace")
        raise FedNASError(
            f"{path}, line {line}: this is not {known or 'utf-8'} text. Save the table as "
            "CSV UTF-8, or set dataset.encoding, such as to cp1252."
        ) from None


def _find_header(path: Path, text: str, needed: set[str]) -> tuple[str, Row, int]:
    """The delimiter, the header, and where in the text the rows begin."""
    best, best_score = None, (0, 0)
    for delimiter in DELIMITERS:
        for row, end in _top_rows(text, delimiter):
            score = _likeness(row, needed)
            if row.cells and score > best_score:
                best, best_score = (delimiter, row, end), score
    if best is None:
        raise FedNASError(f"{path} is empty. It needs a header, and a row for each image.")
    return best


def _likeness(row: Row, needed: set[str]) -> tuple[int, int]:
    """To a header. Of those with all names the first is best, and of the others the widest."""
    found = len(needed & set(map(folded, row.cells)))
    return found, -row.number if found == len(needed) else len(row.cells)


def _top_rows(text: str, delimiter: str) -> Iterator[tuple[Row, int]]:
    """Line by line, so that a stray quotation mark in a title cannot swallow the header."""
    lines = islice(re.finditer(r"[^\r\n]*(?:\r\n?|\n|$)", text), ROWS_ABOVE_HEADER + 1)
    for number, line in enumerate(lines, 1):
        shown = INVISIBLE.sub("", line[0][: csv.field_size_limit()])
        record = next(csv.reader([shown], delimiter=delimiter, skipinitialspace=True), [])
        yield Row(number, _cleaned(record)), line.end()


def _cleaned(record: list[str]) -> list[str]:
    cells = [unicodedata.normalize("NFC", INVISIBLE.sub("", cell).strip()) for cell in record]
    while cells and not cells[-1]:
        cells.pop()
    return cells
