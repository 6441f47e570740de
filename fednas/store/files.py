"""Reads and writes a run's text files. A file is written atomically: whole or not at all."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError

from fednas.atomic import cannot_write, write_bytes
from fednas.errors import Damaged

# A cell that starts so gets an apostrophe before it. A spreadsheet would run most as formulas.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
# The limits on parsed JSON and YAML: its levels of nesting, and the values on any one level.
MAX_DEPTH = 20
MAX_WIDTH = 5_000_000
# What parsing or using a file's content raises if that content is not as expected.
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def write_text(path: Path, text: str) -> None:
    """Write text as UTF-8. A character that cannot be encoded becomes a backslash escape."""
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, content: Any) -> None:
    """Write `content` as indented JSON. NaN and infinity are refused."""
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """Write rows of cells as CSV, so that no spreadsheet runs a text cell as a formula."""
    write_text(path, _csv_text(rows))


def append_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """Append rows of cells to a CSV file.

    This is not atomic, so it is only for a file that is written whole again after a crash.
    """
    try:
        with path.open("ab") as file:
            file.write(_csv_text(rows).encode(errors="backslashreplace"))
    except OSError as error:
        raise cannot_write(path, error) from error


def read_csv(path: Path) -> list[list[str]]:
    """Read a CSV file's rows as text, without the apostrophes that `write_csv` has added."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [[cell.removeprefix("'") for cell in row] for row in csv.reader(file)]


@contextmanager
def reading(path: Path, remedy: str) -> Iterator[None]:
    """Within this context, turn any error of reading or parsing into `Damaged`.

    Args:
        path: The file that is being read, which the error names.
        remedy: A sentence for the error, which tells the user what to do.
    """
    try:
        yield
    except (OSError, csv.Error, yaml.YAMLError, SafetensorError, *UNREADABLE) as error:
        raise Damaged(path, remedy) from error


def require_shallow(content: Any) -> Any:
    """Return parsed JSON or YAML unchanged, or raise RecursionError if it is too deep or too wide.

    Deep nesting, or YAML's aliases, would otherwise fail later and far from the file.
    """
    level = [content]
    for _ in range(MAX_DEPTH):
        level = list(islice(chain.from_iterable(map(_children, level)), MAX_WIDTH + 1))
        if not level:
            return content
        if len(level) > MAX_WIDTH:
            break
    raise RecursionError("nested too deeply")


def _children(value: Any) -> Iterable[Any]:
    """Return the values directly inside a dict, list or tuple. Any other value has none."""
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


def _csv_text(rows: Iterable[Sequence[Any]]) -> str:
    """Format rows of cells as CSV, with a line feed after each row and no cell as a formula."""
    lines = []
    for row in rows:
        # The writer quotes a carriage return only if its line ending has one.
        line = io.StringIO()
        csv.writer(line, lineterminator="\r\n").writerow(map(_escape_formula, row))
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


def _escape_formula(cell: Any) -> Any:
    """Put an apostrophe before a text cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell
