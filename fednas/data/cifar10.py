"""CIFAR-10 (Krizhevsky, 2009): downloaded, or from the official files or image folders."""

import pickle
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator

from fednas.data.files.cache import cache_folder, cached_rows, locked, stamp
from fednas.data.files.decode import resized
from fednas.data.files.image_files import FileReader
from fednas.data.files.progress import with_progress
from fednas.data.images import ImageSet, Pixels, Shard, array_ids
from fednas.data.reader import Reader
from fednas.errors import FedNASError

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
SHAPE = (3, 32, 32)
BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
SUBFOLDERS = ("", "cifar-10-batches-py", "cifar-10-batches-bin")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp")
OTHERWISE = (
    "Name a mirror of the archive as dataset.url=URL, or unpack a copy of CIFAR-10 and give its "
    "folder as dataset.root=PATH."
)


def _on_the_web(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise ValueError("should start with https:// or http://; a copy on disk is dataset.root")
    return url


class Cifar10(Reader):
    quick_preset = "cifar10_global"

    url: Annotated[str, AfterValidator(_on_the_web)] | None = None

    def read(self) -> ImageSet:
        if self.root and self.url:
            self.refuse("With dataset.root nothing is downloaded. Remove dataset.url.")
        root = download(self.url) if self.root is None else self.existing_root()
        if (root / "train").is_dir():
            given = self.model_dump(include={"name", "root", "limit", "image_size"})
            return _ImageFolders(**given, decoding=1).read()
        for subfolder in SUBFOLDERS:
            for suffix in ("", ".bin"):
                files = [root / subfolder / f"{batch}{suffix}" for batch in BATCHES]
                if any(file.is_file() for file in files):
                    return self._official_batches(files)
        raise FedNASError(
            f"{root} holds no CIFAR-10. Point dataset.root at a folder with the unpacked official "
            "Python or binary batches, or with train/<class>/ and test/<class>/ image folders. "
            "Without dataset.root, the data is downloaded."
        )

    def _official_batches(self, files: list[Path]) -> ImageSet:
        batches, labels = zip(*map(_read_batch, files), strict=True)
        images = np.concatenate(batches)
        pixels, _ = cached_rows(
            "cifar10",
            list(map(stamp, files)),
            (len(images), 3, *self.size),
            lambda rows, _: (
                resized(images[row], self.size)
                for row in with_progress(rows, len(rows), "Storing images")
            ),
        )
        return _split(self, pixels, np.concatenate(labels), len(labels[-1]), array_ids(images))


class _ImageFolders(FileReader):
    def read(self) -> ImageSet:
        train, test = (_labelled_files(self.existing_root() / each) for each in ("train", "test"))
        files = self.identified([*train, *test])
        pixels, _, contents = self.decoded(files)
        labels, ids = [*train.values(), *test.values()], [each.id for each in files]
        images = _split(self, replace(pixels, decoding=None), labels, len(test), ids)
        return replace(images, contents=contents)

    def remedy(self, missing: int, readable: int) -> str:
        return "Restore them."


def _split(reader: Reader, pixels: Pixels, labels: Any, tested: int, ids: Any) -> ImageSet:
    every = Shard(np.arange(len(labels)), np.array(labels, dtype=np.int64))
    train, test = every[reader.within_limit(every.labels[:-tested])], every[-tested:]
    return ImageSet(pixels, CLASSES, train, test, ids=np.array(ids, dtype=np.uint64))


def _labelled_files(split: Path) -> dict[Path, int]:
    labels = {}
    for label, name in enumerate(CLASSES):
        files = [
            file
            for file in sorted((split / name).glob("[!.]*"), key=lambda file: file.name)
            if file.suffix.lower() in IMAGE_SUFFIXES
        ]
        if not files:
            raise FedNASError(
                f"{split / name} holds no images. CIFAR-10 needs all ten classes under train/ "
                "and test/. For other images, use dataset=folder."
            )
        labels.update(dict.fromkeys(files, label))
    return labels


class _ArraysOnly(pickle.Unpickler):
    """The Python batches are pickles. This one builds arrays and runs nothing else."""

    allowed = frozenset({"_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar"})

    def find_class(self, module: str, name: str) -> Any:
        from_numpy = module.partition(".")[0] == "numpy" and name in self.allowed
        if not from_numpy and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def _read_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        if path.suffix == ".bin":
            records = np.fromfile(path, np.uint8).reshape(-1, 1 + np.prod(SHAPE))
            images, labels = records[:, 1:], records[:, 0]
        else:
            with path.open("rb") as file:
                batch = _ArraysOnly(file, encoding="latin1").load()
            batch = {k.decode() if isinstance(k, bytes) else k: v for k, v in batch.items()}
            images, labels = np.asarray(batch["data"], np.uint8), np.asarray(batch["labels"])
        if not len(labels) or not np.isin(labels, range(len(CLASSES))).all():
            raise ValueError("its labels are not 0 to 9")
        return images.reshape(len(labels), *SHAPE), labels
    except Exception as error:  # a damaged pickle can raise anything
        raise FedNASError(
            f"Cannot read the CIFAR-10 batch {path} ({error}). Unpack the official archive again."
        ) from error


def download(url: str | None = None) -> Path:
    """Fetch the official archive once. torchvision knows its checksums, and unpacks it."""
    from torchvision.datasets import CIFAR10

    from fednas.data.files.download import fetch  # slow to import

    folder = cache_folder() / "cifar10"
    with locked(folder / "download.lock"):
        with suppress(RuntimeError):
            CIFAR10(folder)  # raises unless the batches are here, and whole
            return folder
        fetch(url or CIFAR10.url, folder / CIFAR10.filename, CIFAR10.tgz_md5, OTHERWISE)
        CIFAR10(folder, download=True)
    return folder
