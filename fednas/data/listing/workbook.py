"""The cells of an .xlsx file, as the text that a CSV file of it would hold."""

import re
import warnings
import zipfile
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from fednas.data.reader import Reader
from fednas.errors import FedNASError

MAX_ROWS, MAX_BYTES = 300_000, 80_000_000
MAX_TAGS = {b"</row>": MAX_ROWS, b"<row ": 2**20, b"<row/": 2**20}  # Excel may format all its rows

Cells = dict[int, dict[int, str]]  # those that have a value, by row and column


class _Parser(WorkSheetParser):
    """openpyxl's public rows pad up to any far cell, and know no merged range or lost value."""

    def parse_cell(self, element: Any) -> dict[str, Any]:
        cell = super().parse_cell(element)
        valueless = cell["value"] is None and element.get("t") != "str"  # that is an empty text
        return cell | {"lost": valueless and element.find(FORMULA_TAG) is not None}


def read_sheets(reader: Reader, path: Path, wanted: Callable[[str], bool]) -> dict[str, Cells]:
    """By name. Those that are not `wanted` are empty."""
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions
            with zipfile.ZipFile(file) as archive:
                parts = [each for each in archive.infolist() if each.filename.endswith(".xml")]
                if sum(each.file_size for each in parts) > MAX_BYTES or any(
                    xml.count(tag) > most
                    for xml in map(archive.read, parts)
                    for tag, most in MAX_TAGS.items()
                ):
                    reader.refuse(
                        f"{path} is too large. A workbook may have {MAX_ROWS:,} rows, and unpack "
                        f"to {MAX_BYTES:,} bytes. Save the sheet as CSV UTF-8."
                    )
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                sheets = book.worksheets
                return {
                    s.title: _cells(s, reader.legacy) if wanted(s.title) else {} for s in sheets
                }
    except (FedNASError, MemoryError):
        raise
    except Exception as error:  # a damaged file can make the parser raise anything
        raise FedNASError(
            f"{path} is no .xlsx workbook, or is damaged ({error}). Save the sheet as CSV UTF-8, "
            "or as .xlsx without a password."
        ) from error


def _cells(sheet: Any, legacy: bool) -> Cells:
    book, rows = sheet.parent, Cells()
    with sheet._get_source() as source:
        formats = book.epoch, book._date_formats, book._timedelta_formats
        parser = _Parser(source, sheet._shared_strings, True, *formats)
        for number, cells in parser.parse():
            parser.row_dimensions.clear()  # which would grow by every row
            for cell in cells:
                lost = cell.pop("lost") and not legacy
                if text := "#FORMULA!" if lost else _text(ReadOnlyCell(sheet, **cell)):
                    rows.setdefault(number, {})[cell["column"]] = text
    numbers = sorted(rows)
    for merged in parser.merged_cells.mergeCell if parser.merged_cells and not legacy else ():
        start, end = bisect_left(numbers, merged.min_row), bisect_right(numbers, merged.max_row)
        for number in numbers[start:end]:
            rows[number][merged.min_col] = rows.get(merged.min_row, {}).get(merged.min_col, "")
    return rows


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value == round(value):
        padded = re.fullmatch("0+", cell.number_format or "")  # 7, shown as 007
        return str(round(value)).zfill(len(padded[0]) if padded else 0)
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return "" if value is None else str(value)
