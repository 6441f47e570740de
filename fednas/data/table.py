"""Reads the user's images from a CSV or Excel table that lists their paths and labels.

The table may also give each image's client (its site), group (such as its patient) and split. An
`Entry` holds those for one image, with its file as `source`. `self.version` is that of the reading
rules, which a stored run keeps.
"""

import codecs
import logging
import os
import re
from pathlib import Path

from pydantic import field_validator

from fednas.data.faults import format_lines
from fednas.data.images import ImageSet
from fednas.data.labels.annotations import Annotations, Entry, relabel
from fednas.data.labels.columns import Columns, to_split_names
from fednas.data.labels.combinations import ONE_LABEL_ADVICE
from fednas.data.listing.finding import find_files, make_locator, path_in_address
from fednas.data.listing.sheet import Row, fold_header, read_sheet
from fednas.data.listing.walk import StringList, positions_not_ignored
from fednas.data.own_files import OwnFiles
from fednas.errors import FedNASError

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
LABEL_ADVICE = "Check dataset.columns.label and the split column, and remove rows without a class."

log = logging.getLogger(__name__)


class TableColumns(Columns):
    """The `dataset.columns.*` settings of a table: the names of the columns to read."""

    path: str = "path"  # or a pattern, as patches/{slide}/{x}_{y}.png
    label: str | tuple[str, ...] = "label"  # or a column for each class

    @field_validator("label")
    @classmethod
    def _several_classes(cls, label: str | tuple[str, ...]) -> str | tuple[str, ...]:
        """Validate `dataset.columns.label`: a list must name two or more different columns."""
        if not isinstance(label, str) and len(set(map(fold_header, label))) < max(2, len(label)):
            raise ValueError("should be one column, or list two or more, each once")
        return label


class Table(OwnFiles):
    """The reader of `dataset=table`, whose `root` is the table's file."""

    columns: TableColumns = TableColumns()
    encoding: str | None = None  # of a text table
    sheet: str | None = None  # of a workbook
    images: StringList = ()  # the folders that hold the images, if not the table's own
    ignore: StringList = ()  # patterns of files and folders to leave out

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        """Validate `dataset.encoding`: return the name unchanged if Python knows that encoding."""
        if name:
            try:
                codecs.lookup(name)
            except LookupError:
                raise ValueError("is no encoding. Try cp1252") from None
        return name

    def read(self) -> ImageSet:
        """Read the table, and decode the images that it lists."""
        # In one order, so that sorting the table does not change a run.
        entries = sorted(self.read_entries(), key=lambda entry: entry.source.as_posix())
        declared = type(self.columns.label) is tuple  # a column for each class
        entries = relabel(self, entries, declared)
        annotations = Annotations.from_entries(self, entries, declared)
        annotations.require_matching_names(self)
        use_patient_ids = bool(self.columns.group) and annotations.groups is None
        files = [entry.source for entry in entries]
        folder = self.existing_root().parent.absolute()
        paths = [
            file.relative_to(folder) if file.is_relative_to(folder) else file for file in files
        ]
        names = [path.as_posix() for path in paths]
        return self.build_image_set(
            annotations, files, names, lambda _: LABEL_ADVICE, use_patient_ids
        )

    def read_entries(self) -> list[Entry]:
        """Parse and check the table, and return one entry for each image file that it lists."""
        table = self.existing_root()
        if not table.is_file():
            raise FedNASError(
                f"dataset=table needs a CSV or .xlsx file as dataset.root, and {table} is none. "
                "For images sorted into folders, use dataset=folder."
            )
        pattern = self.columns.path
        label = self.columns.label
        placeholders = [] if self.legacy else PLACEHOLDER.findall(pattern)
        path_columns = placeholders or [pattern]
        label_columns = [label] if isinstance(label, str) else label
        needed = [*path_columns, *label_columns]
        header, rows = read_sheet(self, table, needed, self.encoding, self.sheet)
        if not rows:
            raise FedNASError(f"{table} has no rows below its header. Add one for each image.")
        first_row = dict(zip(header.cells, rows[0].cells, strict=False))
        roles = self.columns.resolve_roles(
            self,
            header.cells,
            first_value=lambda name: first_row.get(name, ""),
            detected={"path": placeholders},
            normalise=fold_header,
        )

        template = PLACEHOLDER.sub("{}", pattern) if placeholders else "{}"
        path_cells = [_column(header, rows, name) for name in roles["path"]]
        written_paths = list(map(template.format, *path_cells))
        located = self._locate_files(table, written_paths)
        files = [located[path] for path in written_paths]

        kept = positions_not_ignored(files, table.parent.absolute(), self.ignore)
        if not kept:
            raise FedNASError(f"dataset.ignore leaves out every row of {table}. Narrow it.")
        rows = [rows[position] for position in kept]
        files = [files[position] for position in kept]
        _refuse_wide_rows(table, header, rows)

        cells = {name: _column(header, rows, name) for names in roles.values() for name in names}
        for name in roles.get("split", ()):
            cells[name] = list(to_split_names(name, cells[name]))
        row_names = [f"row {row.number}" for row in rows]
        fix = f"Correct them in {table}."
        entries = self.columns.parse_rows(self, roles, cells, row_names, fix)
        entries = [entry._replace(source=files[entry.source]) for entry in entries]
        return _drop_repeated_rows(entries, row_names)

    def advise_on_unreadable(self, missing: int, readable: int) -> str:
        """Tell the user what to do about unreadable images, including where missing ones may be.

        Args:
            missing: How many of the table's files do not exist.
            readable: How many files could be read.
        """
        elsewhere = "If they are in other folders, name those with dataset.images=[FOLDER,…]. "
        return f"{elsewhere if missing else ''}{super().advise_on_unreadable(missing, readable)}"

    def _locate_files(self, table: Path, paths: list[str]) -> dict[str, Path]:
        """Map each of `paths`, as the file `table` writes it, to its image file on disk."""
        written = list(dict.fromkeys(filter(None, paths)))
        if self.version == 1 and not self.images:
            files = dict(zip(written, map(make_locator(table.parent), written), strict=True))
        else:
            folders = [_image_folder(table, Path(folder).expanduser()) for folder in self.images]
            files = find_files(written, table.parent, folders, self.ignore)
            if self.uses_own_data_rules:
                files |= self._locate_web_addresses(files, table, folders)
        return files | {"": Path()}  # which is refused by row

    def _locate_web_addresses(
        self, files: dict[str, Path], table: Path, folders: list[Path]
    ) -> dict[str, Path]:
        """Look again for the files that are missing, in case the table holds web addresses.

        Args:
            files: The file that each path in the table was taken for so far.
            table: The table's file.
            folders: The folders of `dataset.images`, if any.

        Returns:
            A new file for each missing path that turned out to be an address.
        """
        missing = [written for written, file in files.items() if not os.path.isfile(file)]
        paths = {written: path_in_address(written) for written in missing}
        paths = {written: path for written, path in paths.items() if path and path != written}
        located = find_files(set(paths.values()), table.parent, folders, self.ignore)
        return {written: located[path] for written, path in paths.items()}


def _image_folder(table: Path, setting: Path) -> Path:
    """Find one folder of `dataset.images`, from the table's folder or else the working one."""
    for folder in (table.parent / setting, setting):
        if folder.is_dir():
            return Path(os.path.abspath(folder))
    raise FedNASError(
        f"dataset.images: there is no folder {setting}, from the table's or from here."
    )


def _column(header: Row, rows: list[Row], name: str) -> list[str]:
    """Return each row's cell in the named column, or "" where a row ends before it."""
    index = header.cells.index(name)
    return [row.cells[index] if index < len(row.cells) else "" for row in rows]


def _refuse_wide_rows(table: Path, header: Row, rows: list[Row]) -> None:
    """Raise an error that names the file `table` if any row has more cells than the header."""
    wide = [row for row in rows if len(row.cells) > len(header.cells)]
    if wide:
        raise FedNASError(
            f"{table}, row {wide[0].number}: it has {len(wide[0].cells)} cells, and the header "
            f"has {len(header.cells)}. Correct or remove the {len(wide):,} such rows."
        )


def _drop_repeated_rows(entries: list[Entry], row_names: list[str]) -> list[Entry]:
    """Keep the first entry for each file, and refuse rows that contradict an earlier one.

    Args:
        entries: One for each row of the table.
        row_names: How an error names each row, such as "row 7".
    """
    first_seen: dict[Path, tuple[str, Entry]] = {}
    problems = []
    for row_name, entry in zip(row_names, entries, strict=True):
        earlier_row, earlier = first_seen.setdefault(entry.source, (row_name, entry))
        for role, value, earlier_value in zip(Entry._fields, entry, earlier, strict=True):
            if value != earlier_value:
                problems.append(
                    f"{row_name}: {entry.source} has two {role}s, {value!r} here and "
                    f"{earlier_value!r} in {earlier_row}."
                )
    if problems:
        fix = ONE_LABEL_ADVICE if "two labels" in problems[0] else "Correct or remove them."
        raise FedNASError(f"These rows cannot be used:\n{format_lines(problems, '  ')}\n{fix}")
    if repeats := len(entries) - len(first_seen):
        log.info("%s rows of the table repeat an earlier one, and count once.", repeats)
    return [entry for _, entry in first_seen.values()]
