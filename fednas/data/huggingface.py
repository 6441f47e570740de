"""Reads an image dataset in Hugging Face's format, from the Hub or from a folder.

"The library" is Hugging Face's `datasets`. Here `table` is one of its `Dataset`s, which holds one
split, and `tables` maps split names to those. A dataset's "card" is its README.md. A `Source` is an
image file, on disk or `Embedded` in a larger file. `ignored` tells whether `dataset.ignore` leaves
out a split or a file.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch
from zipfile import ZipFile

import numpy as np

from fednas.data.faults import format_names
from fednas.data.files.cache import cache_folder, file_stamp
from fednas.data.files.decode import Embedded, Source, is_image
from fednas.data.files.generations import claim_generation
from fednas.data.images import ImageSet
from fednas.data.labels.annotations import SPLIT_NAMES, Annotations, relabel
from fednas.data.labels.array_columns import ArrayColumns, IgnoredSplits, cell_text, label_advice
from fednas.data.listing.walk import StringList, is_hidden, walk
from fednas.data.own_files import OwnFiles
from fednas.errors import FedNASError

SAVED_MARKERS = ("dataset_dict.json", "state.json")  # what `save_to_disk` writes
CARD = "README.md"
ZIPPED = re.compile(r"zip://(.*?)::(.*)")  # a member, and its archive
PACKED_SUFFIXES = (".parquet", ".arrow", ".tar", ".zip")


class HuggingFace(OwnFiles):
    """The reader of `dataset=huggingface`."""

    repository: str | None = None  # on the Hub, in place of a root
    subset: str | None = None  # one of the dataset's configurations
    revision: str | None = None  # a commit of the repository
    columns: ArrayColumns = ArrayColumns()
    ignore: StringList = ()  # patterns of splits and files to leave out

    @property
    def location(self) -> Path | str:
        """The dataset's folder, or else its name on the Hub with any subset and revision."""
        if self.repository is None:
            return self.existing_root()
        return " ".join(filter(None, (self.repository, self.subset, self.revision)))

    def read(self) -> ImageSet:
        """Load the dataset with the library, find its columns, and decode its labelled images."""
        ignored = IgnoredSplits(self.ignore, synonyms=bool(self.columns.split) or not self.legacy)
        root = self._local_folder()
        tables = self._select_splits(self._load_tables(root, ignored), ignored)
        first_table = next(iter(tables.values()))
        features = first_table.features

        detected = {
            role: names
            for role, names in _default_columns(features).items()
            if not getattr(self.columns, role)
        }
        first_value = partial(_first_text, first_table)
        roles = self.columns.resolve_roles(self, list(features), first_value, detected)
        columns = {name for role in roles.keys() - {"image"} for name in roles[role]}
        parts = {
            split: {name: _column_values(table, name) for name in columns}
            for split, table in tables.items()
        }
        entries = self.columns.parse_parts(self, roles, parts, ignored)
        ignored.require_a_match(self)

        # The library also makes classes of the names of folders, which nobody has declared.
        has_class_list = hasattr(features[roles["label"][0]], "names")
        declared = (has_class_list and not _is_image_folder(first_table)) or len(roles["label"]) > 1
        entries = relabel(self, entries, declared)
        annotations = Annotations.from_entries(self, entries, declared)
        annotations.require_matching_names(self)

        all_sources: list[Source] = []
        for split, table in tables.items():
            all_sources += _image_sources(split, table, *roles["image"])
        sources = [all_sources[entry.source] for entry in entries]
        use_patient_ids = bool(self.columns.group) and annotations.groups is None
        names = [_display_name(source, root) for source in sources]
        return self.build_image_set(annotations, sources, names, label_advice, use_patient_ids)

    def _select_splits(self, tables: dict[str, Any], ignored: IgnoredSplits) -> dict[str, Any]:
        """Keep the training, validation and test splits that are not ignored, sorted by name.

        A single split with any other name is taken for training. Other splits are refused.
        """
        if len(tables) == 1 and next(iter(tables)).lower() not in SPLIT_NAMES:
            return {"train": next(iter(tables.values()))}
        wanted = {
            str(name): table for name, table in sorted(tables.items()) if not ignored(str(name))
        }
        known = {name: table for name, table in wanted.items() if name.lower() in SPLIT_NAMES}
        if not known:
            raise FedNASError(
                f"No split of {self.root or self.repository} is left that is called train, "
                f"validation or test. It has {format_names(tables)}. "
                "Check dataset.subset and .ignore."
            )
        others = ",".join(sorted(wanted.keys() - known.keys()))
        if others:
            self.refuse(f"Only train, validation and test are read. Set dataset.ignore=[{others}].")
        return known

    def _local_folder(self) -> Path | None:
        """Check the settings, and return the dataset's folder, downloading a repository into one.

        Returns:
            The folder, or None for a repository that the library is to fetch itself.
        """
        if find_spec("datasets") is None:
            raise FedNASError("dataset=huggingface needs an optional install: pip install datasets")
        root = None if self.root is None else Path(self.root).expanduser().absolute()
        # A mistyped path is never tried as a name, which would send it to the Hub.
        if (root is None) == (self.repository is None) or (root and not root.is_dir()):
            raise FedNASError(
                "dataset=huggingface needs either dataset.root=FOLDER, which must exist, or a name "
                "on the Hub, such as dataset.repository=flwrlabs/femnist."
            )
        if root and (self.revision or (_is_saved(root) and self.subset)):
            self.refuse(f"{root} has no revisions or subsets. Remove that setting.")
        if root or not self.uses_own_data_rules:
            return root
        import huggingface_hub

        download = partial(
            huggingface_hub.snapshot_download,
            str(self.repository),
            repo_type="dataset",
            revision=self.revision,
            cache_dir=cache_folder() / "huggingface-hub",
        )
        with self._explain_errors():
            # A card that lists the files leaves nothing to guess, and spares the other subsets'.
            if _lists_its_files(Path(download(allow_patterns=CARD))):
                return None
            return Path(download())

    def _load_tables(self, root: Path | None, ignored: IgnoredSplits) -> dict[str, Any]:
        """Load every split from the folder `root`, or from the Hub if it is None."""
        import datasets

        # Otherwise the library reports to a server that it was used, even on local files.
        with (
            self._explain_errors(),
            patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
        ):
            if root and _is_saved(root):
                tables = datasets.load_from_disk(str(root))
            else:
                tables = self._load_with_builder(root, ignored)
        return tables if isinstance(tables, dict) else {"train": tables}

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        """Turn the library's exceptions inside a `with` block into an error with advice."""
        try:
            yield
        except (FedNASError, MemoryError):
            raise
        except Exception as error:  # each format and each failure of the network has its own
            raise FedNASError(
                f"Cannot load {self.location}: {error.__cause__ or error!s:.400} "
                "Check it and dataset.subset. A gated dataset needs `hf auth login`."
            ) from error

    def _load_with_builder(self, root: Path | None, ignored: IgnoredSplits) -> dict[str, Any]:
        """Load every split with `load_dataset`, and refuse a folder whose files it partly skips.

        Args:
            root: The dataset's folder, or None for the repository on the Hub.
            ignored: Tells which skipped files the user has agreed to leave out.
        """
        import datasets

        if root is not None:
            stamps = list(map(file_stamp, walk(root, strict=False)))
            cache_name = claim_generation("arrow", self.location, stamps)
        elif self.revision and not self.legacy:
            # Offline, the library takes the newest revision in its cache, whichever is asked for.
            cache_name = f"huggingface-{self.revision.encode().hex()}"
        else:
            cache_name = "huggingface"
        path = str(root or self.repository)
        options = {"revision": self.revision, "cache_dir": str(cache_folder() / cache_name)}
        try:
            tables = datasets.load_dataset(path, self.subset, **options)
        except datasets.exceptions.DatasetGenerationError as error:
            if "class label" not in str(error.__cause__):
                raise
            # It takes the folder of a zip archive for the class of the images inside.
            tables = datasets.load_dataset(path, self.subset, **options, drop_labels=True)
        if root and not _lists_its_files(root):
            builder = datasets.load_dataset_builder(path, self.subset, **options)
            unread = [
                name for name in _find_unread_files(root, builder, tables) if not ignored(name)
            ]
            if unread:
                self.refuse(
                    f"Hugging Face's library leaves out {len(unread):,} files. It goes by words "
                    "such as train and test in their names, and by any metadata file. Sort all "
                    "into train/ and test/, use dataset=folder, or list these in dataset.ignore:",
                    unread,
                )
        return {split: _label_zipped_images(table) for split, table in tables.items()}


def _display_name(source: Source, root: Path | None) -> str:
    """Name an image for the user: by its path in the dataset's folder `root`, or by its row."""
    if isinstance(source, Embedded):
        member = ZIPPED.match(source.name)
        return member[1] if member else source.name
    return (source.relative_to(root) if root and source.is_relative_to(root) else source).as_posix()


def _is_saved(root: Path) -> bool:
    """Tell whether the folder was written by the library's `save_to_disk`."""
    return any((root / name).is_file() for name in SAVED_MARKERS)


def _lists_its_files(root: Path) -> bool:
    """Tell whether the card in this folder lists the dataset's `data_files`."""
    return (root / CARD).is_file() and b"data_files" in (root / CARD).read_bytes()


def _is_image_folder(table: Any) -> bool:
    """Tell whether the library built this table from image files in folders or archives."""
    return table.info.builder_name == "imagefolder"


def _image_paths(table: Any) -> list[str]:
    """List the path in each row of the table's image column, or "" where a row has none."""
    cells = table.data.column("image").to_pylist()
    return [(cell or {}).get("path") or "" for cell in cells]


def _label_zipped_images(table: Any) -> Any:
    """Label the images in zip archives by their folders there. Other tables stay as they are."""
    lacks_metadata = table.column_names == ["image"] or hasattr(
        table.features.get("label"), "names"
    )
    if not (_is_image_folder(table) and lacks_metadata):
        return table
    paths = _image_paths(table)
    if not any(map(ZIPPED.match, paths)):
        return table
    labels = [Path(path.removeprefix("zip://").partition("::")[0]).parent.name for path in paths]
    return table.select_columns("image").add_column("label", labels)


def _find_unread_files(root: Path, builder: Any, tables: dict[str, Any]) -> Iterator[str]:
    """Yield the names of the data files that the library put in no split, also inside archives.

    Args:
        root: The dataset's folder. The names are relative to it.
        builder: The library's `DatasetBuilder`, which knows the files that it used.
        tables: What it loaded, by split.
    """
    is_image_folder = builder.name == "imagefolder" and all(
        "image" in table.features for table in tables.values()
    )
    data_files = builder.config.data_files.values()
    used_files = {os.path.realpath(file) for files in data_files for file in files}
    # Each image as its name in an archive, or "" outside one, and its file on disk.
    used_images = set()
    if is_image_folder:
        for table in tables.values():
            for path in _image_paths(table):
                zipped = ZIPPED.match(path)
                member, container = zipped.groups() if zipped else ("", path)
                used_images.add((member, os.path.realpath(container)))

    for file in walk(root, strict=False):
        name = file.relative_to(root).as_posix()
        real_path = os.path.realpath(file)
        if file.suffix in PACKED_SUFFIXES and real_path not in used_files:
            yield name
        elif is_image_folder and file.suffix == ".zip":
            with ZipFile(file) as archive:
                members = archive.namelist()
            unused = (Path(member) for member in members if (member, real_path) not in used_images)
            for inner in unused:
                if not any(map(is_hidden, inner.parts)) and is_image(inner):
                    yield f"{name}/{inner.as_posix()}"
        elif is_image_folder and ("", real_path) not in used_images and is_image(file):
            yield name


def _default_columns(features: dict[str, Any]) -> dict[str, list[str]]:
    """Find the "image" and "label" columns: by those names, or as the only one of their type.

    Args:
        features: The library's type of each column, by its name.

    Returns:
        A list with one column name for each of the two roles that could be found.
    """
    import datasets

    columns = {}
    for role, kind in (("image", datasets.Image), ("label", datasets.ClassLabel)):
        of_that_type = [name for name in features if type(features[name]) is kind]
        if role in features:
            columns[role] = [role]
        elif len(of_that_type) == 1:
            columns[role] = of_that_type
    return columns


def _first_text(table: Any, column: str) -> str:
    """Return the column's first value if it is text or a class name, and otherwise ""."""
    values = _column_values(table, column, max_rows=1)
    return "".join(cell_text(value) for value in values if isinstance(value, str))


def _column_values(table: Any, column: str, max_rows: int | None = None) -> np.ndarray:
    """Read a column, or its first `max_rows`, as an array with class numbers turned into names.

    Two classes of one name stay apart, as each gets its number appended.
    """
    values = table.data.column(column)[:max_rows].to_pylist()
    feature = table.features[column]
    feature = getattr(feature, "feature", feature)  # of a list, the type of its items
    if classes := getattr(feature, "names", None):
        name_counts = Counter(classes)
        names = {
            number: name if name_counts[name] == 1 else f"{name} ({number})"
            for number, name in enumerate(classes)
        }
        values = [
            list(map(names.get, value)) if isinstance(value, list) else names.get(value)
            for value in values
        ]
    if any(isinstance(value, list | str | None) for value in values):
        return np.fromiter(values, dtype=object, count=len(values))
    return np.array(values)


def _image_sources(split: str, table: Any, image_column: str) -> Iterator[Source]:
    """Yield each row's image file, still encoded: in the table, in a zip archive or on disk.

    Args:
        split: The split's name, with which an embedded image's name begins.
        table: The split.
        image_column: The name of the column that holds the images.
    """
    import pyarrow as pa
    import pyarrow.compute as pc
    from datasets.utils.file_utils import xopen

    column = table.data.column(image_column)
    contents = column
    paths: list[Any] = [None] * len(column)
    field_names = {field.name for field in column.type} if pa.types.is_struct(column.type) else ()
    if "bytes" in field_names and "path" in field_names:
        contents = pc.struct_field(column, "bytes")
        paths = pc.struct_field(column, "path").to_pylist()
    elif not (pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)):
        raise FedNASError(f"{image_column!r} holds no image files. Set dataset.columns.image=NAME.")

    stamps = [file_stamp(Path(file["filename"])) for file in table.cache_files]
    table_state = repr([image_column, stamps or table._fingerprint])
    table_tag = hashlib.sha256(table_state.encode()).hexdigest()[:16]
    open_archive = cache(lambda path: ZipFile(xopen(path, "rb")))
    lacks_bytes = contents.is_null().to_pylist()
    for row, path in enumerate(paths):
        if not (lacks_bytes[row] and path):
            name = f"{split}/{path}" if path else f"{split}, row {row}"
            yield Embedded(name, partial(_read_cell, contents, row), (table_tag, row))
        elif zipped := ZIPPED.match(path):
            member, archive = zipped.groups()
            read_member = partial(open_archive(archive).read, member)
            yield Embedded(path, read_member, (path, file_stamp(Path(archive))))
        else:
            yield Path(path)


def _read_cell(column: Any, row: int) -> bytes:
    """Return the bytes in one row of an Arrow column, or no bytes if the cell is null."""
    return column[row].as_py() or b""
