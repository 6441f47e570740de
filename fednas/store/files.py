"""A run's text files: JSON and CSV, each written whole or not at all."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError

from fednas.atomic import cannot_write, write_bytes
from fednas.errors import Damaged

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
DEEPEST, WIDEST = 20, 5_000_000
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    write_text(path, _csv_text(rows))


def append_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """Not atomic: for a file that is written whole again after a crash."""
    try:
        with path.open("ab") as file:
            file.write(_csv_text(rows).encode(errors="backslashreplace"))
    except OSError as error:
        raise cannot_write(path, error) from error


def read_csv(path: Path) -> list[list[str]]:
    """The cells as `write_csv` was given them."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [[cell.removeprefix("'") for cell in row] for row in csv.reader(file)]


@contextmanager
def reading(path: Path, remedy: str) -> Iterator[None]:
    """Whatever goes wrong inside is that file's fault."""
    try:
        yield
    except (OSError, csv.Error, yaml.YAMLError, SafetensorError, *UNREADABLE) as error:
        raise Damaged(path, remedy) from error


def shallow(content: Any) -> Any:
    """Raises RecursionError at once, where nesting or YAML's aliases would raise it later."""
    level = [content]
    for _ in range(DEEPEST):
        nested = (each for each in level if isinstance(each, dict | list | tuple))
        inside = (x for each in nested for x in (each.values() if isinstance(each, dict) else each))
        if not (level := list(islice(inside, WIDEST + 1))):
            return content
        if len(level) > WIDEST:
            break
    raise RecursionError("nested too deeply")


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
