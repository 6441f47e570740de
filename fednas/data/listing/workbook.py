"""Reads the cells of an .xlsx file, as the text that a CSV file of it would hold."""

import re
import warnings
import zipfile
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import IO, Any

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from fednas.data.reader import Reader
from fednas.errors import FedNASError

MAX_ROWS = 300_000
MAX_BYTES = 80_000_000  # unpacked
MAX_TAGS = {b"</row>": MAX_ROWS, b"<row ": 2**20, b"<row/": 2**20}  # Excel may format all its rows

Cells = dict[int, dict[int, str]]  # those that have a value, by row and column


class _Parser(WorkSheetParser):
    """A sheet parser that also tells which formulas have no saved value.

    It is used directly because openpyxl's public rows pad up to any far cell, and know no merged
    ranges.
    """

    def parse_cell(self, element: Any) -> dict[str, Any]:
        """Parse a cell's XML element, and add "lost": whether it is a formula without a value."""
        cell = super().parse_cell(element)
        valueless = cell["value"] is None and element.get("t") != "str"  # that is an empty text
        return cell | {"lost": valueless and element.find(FORMULA_TAG) is not None}


def read_sheets(reader: Reader, path: Path, wanted: Callable[[str], bool]) -> dict[str, Cells]:
    """Read the cells of a workbook's sheets, and return them by the sheets' names.

    Args:
        reader: Holds the `dataset.*` settings.
        path: The .xlsx file.
        wanted: Tells by its name whether to read a sheet. Any other is returned empty.
    """
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions
            if _is_too_large(file):
                reader.refuse(
                    f"{path} is too large. A workbook may have {MAX_ROWS:,} rows, and unpack "
                    f"to {MAX_BYTES:,} bytes. Save the sheet as CSV UTF-8."
                )
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                return {
                    sheet.title: _read_cells(sheet, reader.legacy) if wanted(sheet.title) else {}
                    for sheet in book.worksheets
                }
    except (FedNASError, MemoryError):
        raise
    except Exception as error:  # a damaged file can make the parser raise anything
        raise FedNASError(
            f"{path} is no .xlsx workbook, or is damaged ({error}). Save the sheet as CSV UTF-8, "
            "or as .xlsx without a password."
        ) from error


def _is_too_large(file: IO[bytes]) -> bool:
    """Tell whether an open .xlsx file has too many bytes or rows, without parsing its XML."""
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".xml")]
        if sum(member.file_size for member in members) > MAX_BYTES:
            return True
        for xml in map(archive.read, members):
            if any(xml.count(tag) > limit for tag, limit in MAX_TAGS.items()):
                return True
    return False


def _read_cells(sheet: Any, legacy: bool) -> Cells:
    """Read the text of a sheet's filled cells. Each row of a merged range gets its value.

    Args:
        sheet: A read-only sheet of openpyxl.
        legacy: Whether to read as old stored runs did: without merged ranges, and with an empty
            cell instead of "#FORMULA!" for a formula that has no saved value.
    """
    book = sheet.parent
    rows = Cells()
    with sheet._get_source() as source:
        formats = book.epoch, book._date_formats, book._timedelta_formats
        parser = _Parser(source, sheet._shared_strings, True, *formats)
        for number, cells in parser.parse():
            parser.row_dimensions.clear()  # which would grow by every row
            for cell in cells:
                lost = cell.pop("lost") and not legacy
                text = "#FORMULA!" if lost else _cell_text(ReadOnlyCell(sheet, **cell))
                if text:
                    rows.setdefault(number, {})[cell["column"]] = text
    if parser.merged_cells and not legacy:
        numbers = sorted(rows)
        for merged in parser.merged_cells.mergeCell:
            value = rows.get(merged.min_row, {}).get(merged.min_col, "")
            start, end = bisect_left(numbers, merged.min_row), bisect_right(numbers, merged.max_row)
            for number in numbers[start:end]:
                rows[number][merged.min_col] = value
    return rows


def _cell_text(cell: Any) -> str:
    """Return an openpyxl cell's value as text, keeping the leading zeros that its format shows."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value == round(value):
        padded = re.fullmatch("0+", cell.number_format or "")  # 7, shown as 007
        return str(round(value)).zfill(len(padded[0]) if padded else 0)
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return "" if value is None else str(value)
