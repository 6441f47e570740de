"""The cells of an .xlsx file, as the text that a CSV file of it would hold."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from fednas.errors import FedNASError


@contextmanager
def open_sheets(path: Path, most_bytes: int) -> Iterator[dict[str, Any]]:
    """By name. Whatever goes wrong while they are read is put down to the file."""
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions
            with zipfile.ZipFile(file) as archive:
                if sum(member.file_size for member in archive.infolist()) > most_bytes:
                    raise FedNASError(
                        f"{path} is too large. A table may have {most_bytes:,} bytes."
                    )
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                yield {sheet.title: sheet for sheet in book.worksheets}
    except (FedNASError, MemoryError):
        raise
    except Exception as error:  # a damaged file can make the parser raise anything
        raise FedNASError(
            f"{path} is no .xlsx workbook, or is damaged ({error}). Save the sheet as CSV UTF-8, "
            "or as .xlsx without a password."
        ) from error


def records(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some programs state too few rows
    return ([_text(cell) for cell in row] for row in sheet.iter_rows())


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
