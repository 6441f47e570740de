"""The user's images, listed in a CSV file with their labels, and perhaps clients and groups."""

import logging
import os
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from fednas.data.annotations import SPLIT_NAMES
from fednas.data.faults import listed
from fednas.data.files.spreadsheet import Row, folded, read_sheet
from fednas.data.own import Entry, OwnImages
from fednas.errors import FedNASError
from fednas.options import Options

log = logging.getLogger(__name__)


class Columns(Options):
    """The header of each column. None ignores it."""

    path: str = "path"
    label: str = "label"
    client: str | None = "client"
    group: str | None = "group"
    split: str | None = "split"


class Table(OwnImages):
    columns: Columns = Columns()
    encoding: str | None = None

    def entries(self) -> list[Entry]:
        table = self.existing_root()
        if not table.is_file():
            raise FedNASError(
                f"dataset=table needs a CSV file as dataset.root, and {table} is none. "
                "For images sorted into folders, use dataset=folder."
            )
        header, rows = read_sheet(table, [self.columns.path, self.columns.label], self.encoding)
        places = self._places(table, header)
        if not rows:
            raise FedNASError(f"{table} has no rows below its header. Add one for each image.")
        entries, faults = _parse(rows, places, len(header.cells), _locator(table.parent))
        if faults:
            raise FedNASError(f"Correct or remove these rows of {table}:\n{listed(faults, '  ')}")
        if repeats := len(rows) - len(entries):
            log.warning("%s rows of %s repeat an earlier one, and count once.", repeats, table)
        unused = [name for place, name in enumerate(header.cells) if place not in places.values()]
        lacking = [role for role in ("client", "group", "split") if role not in places]
        if any(unused) and lacking:
            log.info(
                "Columns not used: %s. To use one, set %s.",
                ", ".join(repr(name) for name in unused if name),
                " or ".join(f"dataset.columns.{role}=NAME" for role in lacking),
            )
        return entries

    def _places(self, table: Path, header: Row) -> dict[str, int]:
        places, where = {}, f"{table}, row {header.number}"
        for role, name in self.columns.model_dump(exclude_none=True).items():
            found = [i for i, cell in enumerate(header.cells) if folded(cell) == folded(name)]
            if len(found) > 1:
                raise FedNASError(f"{where}: {len(found)} columns are called {name!r}. Keep one.")
            if found:
                places[role] = found[0]
            elif role in ("path", "label") or name != role:
                raise FedNASError(
                    f"{where}: there is no column {name!r} among {header.cells!r:.300}. "
                    f"Rename one, or set dataset.columns.{role}=NAME."
                )
        return places


def _parse(
    rows: list[Row], places: dict[str, int], width: int, locate: Callable[[str], Path]
) -> tuple[list[Entry], list[str]]:
    records = [
        {role: cells[place] if place < len(cells) else "" for role, place in places.items()}
        for _, cells in rows
    ]
    filled = {"path", "label"} | {role for role in places if any(r[role] for r in records)}
    first: dict[Path, tuple[int, Entry]] = {}
    faults = []
    for (number, cells), record in zip(rows, records, strict=True):
        if len(cells) > width:
            problems = [f"it has {len(cells)} cells, and the header has {width}"]
        else:
            problems = list(_problems(record, filled))
        if not problems:
            split = SPLIT_NAMES.get(record.pop("split", "").lower(), "")
            entry = Entry(locate(record.pop("path")), **record, split=split)
            problems = list(_clashes(entry, *first.setdefault(entry.file, (number, entry))))
        faults += [f"row {number}: {'; '.join(problems)}."] if problems else []
    return [entry for _, entry in first.values()], faults


def _problems(record: dict[str, str], filled: set[str]) -> Iterator[str]:
    split = SPLIT_NAMES.get(record.get("split", "").lower())
    for role, value in record.items():
        optional = role not in filled or (role == "client" and split in ("val", "test"))
        if not value and not optional:
            yield f"the {role} is empty"
        elif any(character in value for character in "\r\n\0"):
            yield f"the {role} {value!r:.60} holds a line break or a null character"
        elif role == "split" and value and split is None:
            yield f"the split {value!r:.60} is not train, val or test"


def _clashes(entry: Entry, number: int, earlier: Entry) -> Iterator[str]:
    for role, here, there in zip(Entry._fields, entry, earlier, strict=True):
        if here != there:
            yield f"{entry.file} has two {role}s, {here!r} here and {there!r} in row {number}"


def _locator(base: Path) -> Callable[[str], Path]:
    """Finds a path as Windows and macOS would, whatever its slashes, case and accents."""

    def plain(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    @cache
    def contents(folder: Path) -> dict[str, set[str]]:
        names: dict[str, set[str]] = {}
        try:
            for name in os.listdir(folder):
                names.setdefault(plain(name), set()).add(name)
        except (OSError, ValueError):
            pass  # its images will be listed as missing
        return names

    def locate(written: str) -> Path:
        found = base
        for name in Path(os.path.normpath(os.path.expanduser(written.replace("\\", "/")))).parts:
            alike = contents(found).get(plain(name), set())
            found /= next(iter(alike)) if len(alike) == 1 else name
        return found

    base = base.absolute()
    return locate
