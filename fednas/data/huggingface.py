"""An image dataset in Hugging Face's format, from the Hub or from a folder."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from fednas.data.annotations import SPLIT_NAMES
from fednas.data.columnar import Columns, advice, annotated
from fednas.data.faults import warn
from fednas.data.files.cache import cache_folder, file_stamps
from fednas.data.files.decode import Embedded, Source
from fednas.data.files.image_files import FileReader
from fednas.data.files.listing import Texts, matcher
from fednas.data.images import ImageSet
from fednas.data.labels import check_training, chosen_rows
from fednas.errors import FedNASError

SAVED = ("dataset_dict.json", "state.json")  # what `save_to_disk` writes


class HuggingFace(FileReader):
    repository: str | None = None  # on the Hub, in place of a root
    subset: str | None = None
    revision: str | None = None
    columns: Columns = Columns()
    ignore: Texts = ()

    def read(self) -> ImageSet:
        splits = self._splits()
        features = next(iter(splits.values())).features
        names = self.columns.among(list(features), _likely(features), self._where)
        parts = [(split, _facts(rows, names)) for split, rows in splits.items()]
        annotations, kept = annotated(parts, names, self.ignore if "split" in names else ())
        chosen = chosen_rows(self, annotations, advice)
        every = [each for item in splits.items() for each in _sources(*item, names["image"])]
        files, stamps = zip(*(every[position] for position in kept[chosen]), strict=True)
        pixels, readable = self.decoded(files, stamps)
        if len(readable) < len(chosen):
            check_training(self, annotations, chosen[readable], advice)
        return annotations[chosen[readable]].image_set(pixels)

    @property
    def _where(self) -> str:
        return self.root or self.repository or ""

    def _splits(self) -> dict[str, Any]:
        """Those that are used, in one order."""
        loaded, ignored = self._loaded(), matcher(self.ignore)
        if len(loaded) == 1 and next(iter(loaded)).lower() not in SPLIT_NAMES:
            return {"train": next(iter(loaded.values()))}
        wanted = {str(name): rows for name, rows in sorted(loaded.items()) if not ignored([name])}
        known = {name: rows for name, rows in wanted.items() if name.lower() in SPLIT_NAMES}
        if not known:
            raise FedNASError(
                f"No split of {self._where} is left that is called train, validation or test. "
                f"It has {', '.join(loaded)}. Check dataset.subset and dataset.ignore."
            )
        if others := sorted(wanted.keys() - known.keys()):
            warn(f"Only train, validation and test are used, and not {', '.join(others)}.")
        return known

    def _loaded(self) -> dict[str, Any]:
        if find_spec("datasets") is None:
            raise FedNASError(
                "dataset=huggingface needs an optional install. Run: pip install datasets"
            )
        # A mistyped path is never tried as a name, which would send it to the Hub.
        if (self.root is None) == (self.repository is None) or (
            self.root is not None and not Path(self.root).expanduser().is_dir()
        ):
            raise FedNASError(
                "dataset=huggingface needs either dataset.root=FOLDER, which must exist, or a name "
                "on the Hub, such as dataset.repository=flwrlabs/femnist."
            )
        import datasets

        root = None if self.root is None else self.existing_root().absolute()
        try:
            with _uncounted(datasets.config):
                if root and any((root / name).is_file() for name in SAVED):
                    loaded = datasets.load_from_disk(str(root))
                else:
                    loaded = datasets.load_dataset(
                        str(root or self.repository),
                        self.subset,
                        revision=self.revision,
                        cache_dir=str(cache_folder() / "huggingface"),
                    )
        except MemoryError:
            raise
        except Exception as error:  # each format and each failure of the network has its own
            raise FedNASError(
                f"Cannot load {self._where}: {str(error.__cause__ or error).rstrip('.'):.400}. "
                "Check it and dataset.subset. A gated dataset needs `hf auth login`."
            ) from error
        return loaded if isinstance(loaded, dict) else {"train": loaded}


@contextmanager
def _uncounted(config: Any) -> Iterator[None]:
    """Otherwise the library reports to a server that it was used, even on local files."""
    before, config.HF_UPDATE_DOWNLOAD_COUNTS = config.HF_UPDATE_DOWNLOAD_COUNTS, False
    try:
        yield
    finally:
        config.HF_UPDATE_DOWNLOAD_COUNTS = before


def _likely(features: dict[str, Any]) -> dict[str, list[str]]:
    """The column with the usual name, or else those of the right type."""
    import datasets

    return {
        role: [role]
        if role in features
        else [name for name, feature in features.items() if isinstance(feature, kind)]
        for role, kind in (("image", datasets.Image), ("label", datasets.ClassLabel))
    }


def _facts(rows: Any, names: dict[str, Any]) -> dict[str, Any]:
    return {
        role: [rows.data.column(each).to_numpy() for each in name]
        if isinstance(name, tuple)
        else _values(rows, name)
        for role, name in names.items()
        if role != "image"
    }


def _values(rows: Any, name: str) -> np.ndarray:
    """A class's number becomes its name. Two classes of one name stay apart."""
    values, feature = rows.data.column(name).to_pylist(), rows.features[name]
    if classes := getattr(getattr(feature, "feature", feature), "names", None):
        times = Counter(classes)
        named = {i: each if times[each] == 1 else f"{each} ({i})" for i, each in enumerate(classes)}
        values = [[*map(named.get, v)] if isinstance(v, list) else named.get(v) for v in values]
    if any(isinstance(value, list | str | None) for value in values):
        return np.fromiter(values, dtype=object, count=len(values))
    return np.array(values)


def _sources(split: str, rows: Any, name: str) -> Iterator[tuple[Source, tuple[Any, ...]]]:
    """Each image's file, still encoded, with its stamp for the cache."""
    import pyarrow as pa
    import pyarrow.compute as pc

    column = contents = rows.data.column(name)
    paths = [None] * len(column)
    if pa.types.is_struct(column.type) and {"bytes", "path"} <= {f.name for f in column.type}:
        contents, paths = (
            pc.struct_field(column, "bytes"),
            pc.struct_field(column, "path").to_pylist(),
        )
    elif not (pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)):
        raise FedNASError(
            f"The column {name!r} holds {column.type}, and no image files. "
            "Set dataset.columns.image=NAME."
        )
    stored = file_stamps(Path(each["filename"]) for each in rows.cache_files)
    tag = hashlib.sha256(json.dumps([name, stored or rows._fingerprint]).encode()).hexdigest()[:16]
    for row, (path, absent) in enumerate(zip(paths, contents.is_null().to_pylist(), strict=True)):
        if absent and path:
            yield Path(path), file_stamps([Path(path)])[0]
        else:
            yield Embedded(f"{split}, row {row}", partial(_content, contents, row)), (tag, row)


def _content(column: Any, row: int) -> bytes:
    return column[row].as_py() or b""
