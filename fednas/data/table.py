"""The user's images, listed in a table with their labels, and perhaps clients and groups."""

import codecs
import logging
import os
import re
from pathlib import Path

from pydantic import field_validator

from fednas.data.faults import listed
from fednas.data.images import ImageSet
from fednas.data.labels.annotations import Annotations, Entry, relabelled
from fednas.data.labels.columns import Columns, split_names
from fednas.data.labels.combinations import ONE_LABEL
from fednas.data.listing.finding import find_files, locator, path_in_address
from fednas.data.listing.sheet import folded, read_sheet
from fednas.data.listing.walk import Texts, not_ignored
from fednas.data.own_files import OwnFiles
from fednas.errors import FedNASError

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
ADVICE = "Check dataset.columns.label and the split column, and remove rows without a class."

log = logging.getLogger(__name__)


class TableColumns(Columns):
    path: str = "path"  # or a pattern, as patches/{slide}/{x}_{y}.png
    label: str | tuple[str, ...] = "label"  # or a column for each class

    @field_validator("label")
    @classmethod
    def _several_classes(cls, label: str | tuple[str, ...]) -> str | tuple[str, ...]:
        if not isinstance(label, str) and len(set(map(folded, label))) < max(2, len(label)):
            raise ValueError("should be one column, or list two or more, each once")
        return label


class Table(OwnFiles):
    columns: TableColumns = TableColumns()
    encoding: str | None = None
    sheet: str | None = None
    images: Texts = ()
    ignore: Texts = ()

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            return name and codecs.lookup(name) and name
        except LookupError:
            raise ValueError("is no encoding. Try cp1252") from None

    def read(self) -> ImageSet:
        # In one order, so that sorting the table does not change a run.
        entries = sorted(self.entries(), key=lambda entry: entry.source.as_posix())
        declared = type(self.columns.label) is tuple
        entries = relabelled(self, entries, declared)
        annotations = Annotations.of(self, entries, declared)
        annotations.require_matching_names(self)
        patients = bool(self.columns.group) and annotations.groups is None
        files, folder = [entry.source for entry in entries], self.existing_root().parent.absolute()
        paths = [
            file.relative_to(folder) if file.is_relative_to(folder) else file for file in files
        ]
        names = [path.as_posix() for path in paths]
        return self.image_set(annotations, files, names, lambda _: ADVICE, patients)

    def entries(self) -> list[Entry]:
        table, label, pattern = self.existing_root(), self.columns.label, self.columns.path
        if not table.is_file():
            raise FedNASError(
                f"dataset=table needs a CSV or .xlsx file as dataset.root, and {table} is none. "
                "For images sorted into folders, use dataset=folder."
            )
        parts = [] if self.legacy else PLACEHOLDER.findall(pattern)
        needed = [*(parts or [pattern]), *([label] if isinstance(label, str) else label)]
        header, rows = read_sheet(self, table, needed, self.encoding, self.sheet)
        if not rows:
            raise FedNASError(f"{table} has no rows below its header. Add one for each image.")

        def column(name: str) -> list[str]:
            place = header.cells.index(name)
            return [cells[place] if place < len(cells) else "" for _, cells in rows]

        first = dict(zip(header.cells, rows[0].cells, strict=False))
        roles = self.columns.among(
            self, header.cells, lambda name: first.get(name, ""), {"path": parts}, folded
        )
        template = PLACEHOLDER.sub("{}", pattern) if parts else "{}"
        paths = list(map(template.format, *map(column, roles["path"])))
        located = self._files(table, paths)
        files = [located[each] for each in paths]
        kept = not_ignored(files, table.parent.absolute(), self.ignore)
        if not (rows := [rows[position] for position in kept]):
            raise FedNASError(f"dataset.ignore leaves out every row of {table}. Narrow it.")
        if wide := [row for row in rows if len(row.cells) > len(header.cells)]:
            raise FedNASError(
                f"{table}, row {wide[0].number}: it has {len(wide[0].cells)} cells, and the header "
                f"has {len(header.cells)}. Correct or remove the {len(wide):,} such rows."
            )
        cells = {name: column(name) for names in roles.values() for name in names}
        cells |= {name: list(split_names(name, cells[name])) for name in roles.get("split", ())}
        places = [f"row {row.number}" for row in rows]
        entries = self.columns.entries(self, roles, cells, places, f"Correct them in {table}.")
        return _once([each._replace(source=files[kept[each.source]]) for each in entries], places)

    def remedy(self, missing: int, readable: int) -> str:
        elsewhere = "If they are in other folders, name those with dataset.images=[FOLDER,…]. "
        return f"{elsewhere if missing else ''}{super().remedy(missing, readable)}"

    def _files(self, table: Path, paths: list[str]) -> dict[str, Path]:
        """By the path as it is written."""
        written = list(dict.fromkeys(filter(None, paths)))
        if self.version == 1 and not self.images:
            found = dict(zip(written, map(locator(table.parent), written), strict=True))
        else:
            folders = [_image_folder(table, Path(each).expanduser()) for each in self.images]
            found = find_files(written, table.parent, folders, self.ignore)
            if self.own_rules:
                found |= self._by_address(found, table, folders)
        return found | {"": Path()}  # which is refused by row

    def _by_address(
        self, files: dict[str, Path], table: Path, folders: list[Path]
    ) -> dict[str, Path]:
        """Look again for the missing files, in case the table holds web addresses."""
        missing = [written for written, file in files.items() if not os.path.isfile(file)]
        paths = {written: path_in_address(written) for written in missing}
        paths = {written: path for written, path in paths.items() if path and path != written}
        located = find_files(set(paths.values()), table.parent, folders, self.ignore)
        return {written: located[path] for written, path in paths.items()}


def _image_folder(table: Path, given: Path) -> Path:
    for folder in (table.parent / given, given):
        if folder.is_dir():
            return Path(os.path.abspath(folder))
    raise FedNASError(f"dataset.images: there is no folder {given}, from the table's or from here.")


def _once(entries: list[Entry], places: list[str]) -> list[Entry]:
    """A row may repeat another, but not contradict it."""
    first: dict[Path, tuple[str, Entry]] = {}
    faults = []
    for place, entry in zip(places, entries, strict=True):
        before, earlier = first.setdefault(entry.source, (place, entry))
        faults += [
            f"{place}: {entry.source} has two {role}s, {here!r} here and {there!r} in {before}."
            for role, here, there in zip(Entry._fields, entry, earlier, strict=True)
            if here != there
        ]
    if faults:
        fix = ONE_LABEL if "two labels" in faults[0] else "Correct or remove them."
        raise FedNASError(f"These rows cannot be used:\n{listed(faults, '  ')}\n{fix}")
    if repeats := len(entries) - len(first):
        log.info("%s rows of the table repeat an earlier one, and count once.", repeats)
    return [entry for _, entry in first.values()]
