"""Writing files so that a crash leaves the old one or the new one, never a part."""

import csv
import io
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fednas.errors import FedNASError

PARTIAL = ".partial"
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def write_bytes(path: Path, content: bytes) -> None:
    partial = path.with_name(path.name + PARTIAL)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise _cannot_write(path, error) from error


def write_text(path: Path, text: str) -> None:
    write_bytes(path, _encoded(text))


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    write_text(path, _csv_text(rows))


def append_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """Not atomic: for a file that is written whole again after a crash."""
    try:
        with path.open("ab") as file:
            file.write(_encoded(_csv_text(rows)))
    except OSError as error:
        raise _cannot_write(path, error) from error


def read_csv(path: Path) -> list[list[str]]:
    """The cells as `write_csv` was given them."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [[cell.removeprefix("'") for cell in row] for row in csv.reader(file)]


def require_format(found: object, known: int, path: Path) -> None:
    if found != known:
        raise FedNASError(
            f"{path} has format {found!r:.20}, and this FedNAS reads format {known}. "
            "Upgrade FedNAS."
        )


def _cannot_write(path: Path, error: OSError) -> FedNASError:
    return FedNASError(
        f"Cannot write {path}: {error.strerror or error}. What was saved before is whole. "
        "Free some space, mend the permissions or close the file, then run the command again."
    )


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", errors="backslashreplace")


def _csv_text(rows: Iterable[Sequence[Any]]) -> str:
    lines = []
    for row in rows:
        # The writer quotes a carriage return only if its line ending has one.
        line = io.StringIO()
        csv.writer(line, lineterminator="\r\n").writerow(map(_as_text, row))
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


def _as_text(cell: Any) -> Any:
    """A leading apostrophe stops a spreadsheet from running a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell
