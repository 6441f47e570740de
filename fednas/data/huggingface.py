"""An image dataset in Hugging Face's format, from the Hub or from a folder."""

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

from fednas.data.faults import some
from fednas.data.files.cache import cache_folder, stamp
from fednas.data.files.decode import Embedded, Source, is_image
from fednas.data.files.generations import current_generation
from fednas.data.images import ImageSet
from fednas.data.labels.annotations import SPLIT_NAMES, Annotations, relabelled
from fednas.data.labels.array_columns import ArrayColumns, IgnoredSplits, advice, text
from fednas.data.listing.walk import Texts, is_hidden, walk
from fednas.data.own_files import OwnFiles
from fednas.errors import FedNASError

SAVED = ("dataset_dict.json", "state.json")  # what `save_to_disk` writes
CARD = "README.md"
ZIPPED = re.compile(r"zip://(.*?)::(.*)")  # a member, and its archive
PACKED = (".parquet", ".arrow", ".tar", ".zip")


class HuggingFace(OwnFiles):
    repository: str | None = None  # on the Hub, in place of a root
    subset: str | None = None
    revision: str | None = None
    columns: ArrayColumns = ArrayColumns()
    ignore: Texts = ()

    @property
    def location(self) -> Path | str:
        if self.repository is None:
            return self.existing_root()
        return " ".join(filter(None, (self.repository, self.subset, self.revision)))

    def read(self) -> ImageSet:
        ignored = IgnoredSplits(self.ignore, synonyms=bool(self.columns.split) or not self.legacy)
        root = self._folder()
        splits = self._splits(self._loaded(root, ignored), ignored)
        rows = next(iter(splits.values()))
        chosen = {r: n for r, n in _usual(rows.features).items() if not getattr(self.columns, r)}
        roles = self.columns.among(self, list(rows.features), partial(_first, rows), chosen)
        names = {name for role in roles.keys() - {"image"} for name in roles[role]}
        parts = {split: {n: _values(its, n) for n in names} for split, its in splits.items()}
        entries = self.columns.of_parts(self, roles, parts, ignored)
        ignored.refuse_idle(self)
        # The library also makes classes of the names of folders, which nobody has declared.
        named = hasattr(rows.features[roles["label"][0]], "names") and not _of_folders(rows)
        declared = named or len(roles["label"]) > 1
        entries = relabelled(self, entries, declared)
        annotations = Annotations.of(self, entries, declared)
        annotations.require_matching_names(self)
        every = [each for item in splits.items() for each in _sources(*item, *roles["image"])]
        sources = [every[entry.source] for entry in entries]
        patients = bool(self.columns.group) and annotations.groups is None
        paths = [_name(source, root) for source in sources]
        return self.image_set(annotations, sources, paths, advice, patients)

    def _splits(self, loaded: dict[str, Any], ignored: IgnoredSplits) -> dict[str, Any]:
        """Those that are used, in one order."""
        if len(loaded) == 1 and next(iter(loaded)).lower() not in SPLIT_NAMES:
            return {"train": next(iter(loaded.values()))}
        wanted = {
            str(name): rows for name, rows in sorted(loaded.items()) if not ignored(str(name))
        }
        known = {name: rows for name, rows in wanted.items() if name.lower() in SPLIT_NAMES}
        if not known:
            raise FedNASError(
                f"No split of {self.root or self.repository} is left that is called train, "
                f"validation or test. It has {some(loaded)}. Check dataset.subset and .ignore."
            )
        if others := ",".join(sorted(wanted.keys() - known.keys())):
            self.refuse(f"Only train, validation and test are read. Set dataset.ignore=[{others}].")
        return known

    def _folder(self) -> Path | None:
        """The dataset on disk. None for a repository that the library is to fetch itself."""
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
        if root or not self.own_rules:
            return root
        import huggingface_hub

        download = partial(
            huggingface_hub.snapshot_download,
            str(self.repository),
            repo_type="dataset",
            revision=self.revision,
            cache_dir=cache_folder() / "huggingface-hub",
        )
        with self._explained():
            # A card that lists the files leaves nothing to guess, and spares the other subsets'.
            if _lists_its_files(Path(download(allow_patterns=CARD))):
                return None
            return Path(download())

    def _loaded(self, root: Path | None, ignored: IgnoredSplits) -> dict[str, Any]:
        import datasets

        # Otherwise the library reports to a server that it was used, even on local files.
        with self._explained(), patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False):
            if root and _is_saved(root):
                loaded = datasets.load_from_disk(str(root))
            else:
                loaded = self._built(root, ignored)
        return loaded if isinstance(loaded, dict) else {"train": loaded}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (FedNASError, MemoryError):
            raise
        except Exception as error:  # each format and each failure of the network has its own
            raise FedNASError(
                f"Cannot load {self.location}: {error.__cause__ or error!s:.400} "
                "Check it and dataset.subset. A gated dataset needs `hf auth login`."
            ) from error

    def _built(self, root: Path | None, ignored: IgnoredSplits) -> dict[str, Any]:
        import datasets

        if root is None:
            # Offline, the library takes the newest revision in its cache, whichever is asked for.
            apart = "" if self.legacy or not self.revision else f"-{self.revision.encode().hex()}"
            cache = f"huggingface{apart}"
        else:
            stamps = list(map(stamp, walk(root, strict=False)))
            cache = current_generation("arrow", self.location, stamps)
        given = str(root or self.repository), self.subset
        options = {"revision": self.revision, "cache_dir": str(cache_folder() / cache)}
        try:
            loaded = datasets.load_dataset(*given, **options)
        except datasets.exceptions.DatasetGenerationError as error:
            if "class label" not in str(error.__cause__):
                raise
            # It takes the folder of a zip archive for the class of the images inside.
            loaded = datasets.load_dataset(*given, **options, drop_labels=True)
        if root and not _lists_its_files(root):
            builder = datasets.load_dataset_builder(*given, **options)
            if unread := [e for e in _unread(root, builder, loaded) if not ignored(e)]:
                self.refuse(
                    f"Hugging Face's library leaves out {len(unread):,} files. It goes by words "
                    "such as train and test in their names, and by any metadata file. Sort all "
                    "into train/ and test/, use dataset=folder, or list these in dataset.ignore:",
                    unread,
                )
        return {split: _labelled(rows) for split, rows in loaded.items()}


def _name(source: Source, root: Path | None) -> str:
    """An image's path within the dataset, or else its row."""
    if isinstance(source, Embedded):
        member = ZIPPED.match(source.name)
        return member[1] if member else source.name
    return (source.relative_to(root) if root and source.is_relative_to(root) else source).as_posix()


def _is_saved(root: Path) -> bool:
    return any((root / name).is_file() for name in SAVED)


def _lists_its_files(root: Path) -> bool:
    return (root / CARD).is_file() and b"data_files" in (root / CARD).read_bytes()


def _of_folders(rows: Any) -> bool:
    return rows.info.builder_name == "imagefolder"


def _paths(rows: Any, name: str = "image") -> list[str]:
    return [(each or {}).get("path") or "" for each in rows.data.column(name).to_pylist()]


def _labelled(rows: Any) -> Any:
    """Images in an archive get their class from their folder in it."""
    plain = rows.column_names == ["image"] or hasattr(rows.features.get("label"), "names")
    if not (_of_folders(rows) and plain and any(map(ZIPPED.match, paths := _paths(rows)))):
        return rows
    labels = [Path(path.removeprefix("zip://").partition("::")[0]).parent.name for path in paths]
    return rows.select_columns("image").add_column("label", labels)


def _unread(root: Path, builder: Any, loaded: dict[str, Any]) -> Iterator[str]:
    """The files of data below the root, also in its archives, that are in no split."""
    folders = builder.name == "imagefolder" and all("image" in e.features for e in loaded.values())
    packed = {os.path.realpath(e) for each in builder.config.data_files.values() for e in each}
    paths = [path for rows in loaded.values() if folders for path in _paths(rows)]
    split = (found.groups() if (found := ZIPPED.match(path)) else ("", path) for path in paths)
    read = {(member, os.path.realpath(file)) for member, file in split}
    for file in walk(root, strict=False):
        name, real = file.relative_to(root).as_posix(), os.path.realpath(file)
        if file.suffix in PACKED and real not in packed:
            yield name
        elif folders and file.suffix == ".zip":
            with ZipFile(file) as archive:
                members = [Path(each) for each in archive.namelist() if (each, real) not in read]
            shown = (each for each in members if not any(map(is_hidden, each.parts)))
            yield from (f"{name}/{each.as_posix()}" for each in shown if is_image(each))
        elif folders and ("", real) not in read and is_image(file):
            yield name


def _usual(features: dict[str, Any]) -> dict[str, list[str]]:
    """The column with the usual name, or else the only one of the right type."""
    import datasets

    typed = {
        role: [role] if role in features else [n for n in features if type(features[n]) is kind]
        for role, kind in (("image", datasets.Image), ("label", datasets.ClassLabel))
    }
    return {role: names for role, names in typed.items() if len(names) == 1}


def _first(rows: Any, name: str) -> str:
    return "".join(text(v) for v in _values(rows, name, 1) if isinstance(v, str))


def _values(rows: Any, name: str, count: int | None = None) -> np.ndarray:
    """A class's number becomes its name. Two classes of one name stay apart."""
    values, feature = rows.data.column(name)[:count].to_pylist(), rows.features[name]
    if classes := getattr(getattr(feature, "feature", feature), "names", None):
        times = Counter(classes)
        named = {i: each if times[each] == 1 else f"{each} ({i})" for i, each in enumerate(classes)}
        values = [[*map(named.get, v)] if isinstance(v, list) else named.get(v) for v in values]
    if any(isinstance(value, list | str | None) for value in values):
        return np.fromiter(values, dtype=object, count=len(values))
    return np.array(values)


def _sources(split: str, rows: Any, name: str) -> Iterator[Source]:
    """Each image's file, still encoded."""
    import pyarrow as pa
    import pyarrow.compute as pc
    from datasets.utils.file_utils import xopen

    column = contents = rows.data.column(name)
    paths: list[Any] = [None] * len(column)
    if pa.types.is_struct(column.type) and {"bytes", "path"} <= {f.name for f in column.type}:
        contents = pc.struct_field(column, "bytes")
        paths = pc.struct_field(column, "path").to_pylist()
    elif not (pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)):
        raise FedNASError(f"{name!r} holds no image files. Set dataset.columns.image=NAME.")
    stored = [stamp(Path(each["filename"])) for each in rows.cache_files]
    tag = hashlib.sha256(repr([name, stored or rows._fingerprint]).encode()).hexdigest()[:16]
    archive = cache(lambda path: ZipFile(xopen(path, "rb")))
    for row, (path, absent) in enumerate(zip(paths, contents.is_null().to_pylist(), strict=True)):
        if not (absent and path):
            place = f"{split}/{path}" if path else f"{split}, row {row}"
            yield Embedded(place, partial(_content, contents, row), (tag, row))
        elif found := ZIPPED.match(path):
            opened = archive(found[2])
            yield Embedded(path, partial(opened.read, found[1]), (path, stamp(Path(found[2]))))
        else:
            yield Path(path)


def _content(column: Any, row: int) -> bytes:
    return column[row].as_py() or b""
