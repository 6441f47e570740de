"""The user's images, listed in a table with their labels, and perhaps clients and groups."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import field_validator

from fednas.data.annotations import SPLIT_NAMES
from fednas.data.class_columns import exclusive_and_all, label_advice, marked_class, setting
from fednas.data.faults import listed, warn
from fednas.data.files.finding import find_files, locator
from fednas.data.files.listing import Texts
from fednas.data.files.spreadsheet import Row, Sheet, folded, read_sheet
from fednas.data.labels import ONE_LABEL
from fednas.data.own import Entry, OwnImages
from fednas.errors import FedNASError
from fednas.options import Options

log = logging.getLogger(__name__)


class Columns(Options):
    """The header of each column. None ignores it."""

    path: str = "path"
    label: str | tuple[str, ...] = "label"  # or a column for each class
    client: str | None = "client"
    group: str | None = "group"
    split: str | None = "split"

    @field_validator("label")
    @classmethod
    def _several_classes(cls, label: str | tuple[str, ...]) -> str | tuple[str, ...]:
        if not isinstance(label, str) and len(set(map(folded, label))) < max(2, len(label)):
            raise ValueError("should be one column, or list two or more, each once")
        return label

    @property
    def classes(self) -> tuple[str, ...]:
        return () if isinstance(self.label, str) else self.label


class Table(OwnImages):
    columns: Columns = Columns()
    encoding: str | None = None
    sheet: str | None = None
    images: Texts = ()

    def entries(self) -> list[Entry]:
        table = self.existing_root()
        if not table.is_file():
            raise FedNASError(
                f"dataset=table needs a CSV or .xlsx file as dataset.root, and {table} is none. "
                "For images sorted into folders, use dataset=folder."
            )
        needed = [self.columns.path, *(self.columns.classes or [str(self.columns.label)])]
        header, rows = sheet = read_sheet(table, needed, self.encoding, self.sheet)
        places, classes = self._places(table, sheet)
        if not rows:
            raise FedNASError(f"{table} has no rows below its header. Add one for each image.")
        paths = _column(rows, places["path"])
        files = self._files(table, paths)
        kept = self.not_ignored([files[each] for each in paths], table.parent.absolute())
        rows = [rows[position] for position in kept]
        if not rows:
            raise FedNASError(f"dataset.ignore leaves out every row of {table}. Narrow it.")
        entries, faults = _parse(rows, places, classes, len(header.cells), files)
        if faults:
            several = any("two labels" in each or "several labels" in each for each in faults)
            raise FedNASError(
                f"These rows of {table} cannot be used:\n{listed(faults, '  ')}\n"
                + (ONE_LABEL if several else "Correct or remove them.")
            )
        if repeats := len(rows) - len(entries):
            log.warning("%s rows of %s repeat an earlier one, and count once.", repeats, table)
        if not classes and len({entry.label for entry in entries}) == 2:
            _warn_if_one_of_many(sheet, header.cells[places["label"]])
        _offer_unused(header, places, classes)
        return entries

    def advice(self, entry: Entry) -> str:
        return "Check dataset.columns.label and the split column, and remove rows without a class."

    def remedy(self, missing: int, readable: int) -> str:
        elsewhere = "If they are in other folders, name those with dataset.images=[FOLDER,…]. "
        return f"{elsewhere if missing else ''}{super().remedy(missing, readable)}"

    def _files(self, table: Path, paths: Sequence[str]) -> dict[str, Path]:
        """By the path as it is written."""
        faulty = {each: Path(each) for each in paths if not each or "\0" in each}  # refused by row
        written = [each for each in dict.fromkeys(paths) if each not in faulty]
        if self.version == 1 and not self.images:
            return faulty | dict(zip(written, map(locator(table.parent), written), strict=True))
        folders = [_image_folder(table, Path(each).expanduser()) for each in self.images]
        return faulty | find_files(written, table.parent, folders, self.ignore)

    def _places(self, table: Path, sheet: Sheet) -> tuple[dict[str, int], dict[str, int]]:
        """Of the columns by their role, and of any that stand for a class by its name."""
        header, where = sheet.header, f"{table}, row {sheet.header.number}"
        names = self.columns.model_dump(exclude_none=True)
        wanted = [(role, name) for role, name in names.items() if isinstance(name, str)]
        places, classes = {}, {}
        for role, name in (*wanted, *(("class", name) for name in self.columns.classes)):
            found = [i for i, cell in enumerate(header.cells) if folded(cell) == folded(name)]
            if len(found) > 1:
                raise FedNASError(f"{where}: {len(found)} columns are called {name!r}. Keep one.")
            if found and role == "class":
                classes[header.cells[found[0]]] = found[0]
            elif found:
                places[role] = found[0]
            elif role in ("path", "label", "class") or name != role:
                key = "label" if role == "class" else role
                advice = label_advice(_columns(sheet)) if key == "label" else None
                raise FedNASError(
                    f"{where}: there is no column {name!r} among {header.cells!r:.300}. "
                    + (advice or f"Rename one, or set dataset.columns.{key}=NAME.")
                )
        return places, classes


def _image_folder(table: Path, given: Path) -> Path:
    for folder in (table.parent / given, given):
        if folder.is_dir():
            return Path(os.path.abspath(folder))
    raise FedNASError(
        f"dataset.images: there is no folder {given}, from the table's folder or from here. "
        "Check the path."
    )


def _column(rows: Sequence[Row], place: int) -> list[str]:
    return [cells[place] if place < len(cells) else "" for _, cells in rows]


def _columns(sheet: Sheet) -> dict[str, Sequence[str]]:
    return {name: _column(sheet.rows, place) for place, name in enumerate(sheet.header.cells)}


def _warn_if_one_of_many(sheet: Sheet, label: str) -> None:
    exclusive, _ = exclusive_and_all(_columns(sheet))
    if label in exclusive and len(exclusive) > 2:
        warn(
            f"The classes are {label!r} against all the rest, though the table has a column for "
            f"each of {len(exclusive)} classes. To tell them all apart, set {setting(exclusive)}."
        )


def _offer_unused(header: Row, places: dict[str, int], classes: dict[str, int]) -> None:
    used = {*places.values(), *classes.values()}
    unused = [name for place, name in enumerate(header.cells) if name and place not in used]
    lacking = [role for role in ("client", "group", "split") if role not in places]
    if unused and lacking:
        log.info(
            "Columns not used: %s. To use one, set %s.",
            ", ".join(map(repr, unused)),
            " or ".join(f"dataset.columns.{role}=NAME" for role in lacking),
        )


def _parse(
    rows: list[Row],
    places: dict[str, int],
    classes: dict[str, int],
    width: int,
    files: dict[str, Path],
) -> tuple[list[Entry], list[str]]:
    filled = {"path", "label"} | {role for role in places if any(_column(rows, places[role]))}
    first: dict[Path, tuple[int, Entry]] = {}
    faults = []
    for number, cells in rows:
        padded, fault = cells + [""] * (width - len(cells)), None
        record = {role: padded[place] for role, place in places.items()}
        if classes:
            record["label"], fault = marked_class(
                {name: padded[at] for name, at in classes.items()}
            )
        if len(cells) > width:
            fault = f"it has {len(cells)} cells, and the header has {width}"
        problems = [fault] if fault else list(_problems(record, filled))
        if not problems:
            split = SPLIT_NAMES.get(record.pop("split", "").lower(), "")
            entry = Entry(files[record.pop("path")], **record, split=split)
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
