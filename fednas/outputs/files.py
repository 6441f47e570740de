"""Writing files so that a crash leaves the old one or the new one, never a part."""

import csv
import io
import json
import os
from collections.abc import Iterable, Sequence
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
        if os.path.isfile(partial):
            partial.unlink()
        raise FedNASError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is whole. "
            "Free some space or mend the permissions, then run the same command again."
        ) from error


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8", errors="backslashreplace"))


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_as_text, row) for row in rows)
    write_text(path, text.getvalue())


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


def _as_text(cell: Any) -> Any:
    """A leading apostrophe stops a spreadsheet from running a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell
