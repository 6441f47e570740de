"""CIFAR-10 (Krizhevsky, 2009): downloaded, or from the official files or image folders."""

import pickle
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import AfterValidator

from fednas.data.files.cache import cache_folder, cached_rows, file_stamps, locked
from fednas.data.files.decode import read_image, resized
from fednas.data.images import ImageSet, Shard
from fednas.data.reader import Reader
from fednas.errors import FedNASError

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
SHAPE = (3, 32, 32)
BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
SUBFOLDERS = ("", "cifar-10-batches-py", "cifar-10-batches-bin")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp")


class Source(NamedTuple):
    """Training images, then test images."""

    files: list[Path]
    labels: np.ndarray
    test_count: int
    decode: Callable[..., Iterable[np.ndarray]]  # the rows that it is given, or else all


def _on_the_web(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise ValueError("should start with https:// or http://; a copy on disk is dataset.root")
    return url


class Cifar10(Reader):
    quick_preset = "cifar10_global"

    url: Annotated[str, AfterValidator(_on_the_web)] | None = None

    def read(self) -> ImageSet:
        source = self._source(download(self.url) if self.root is None else self.existing_root())
        shape = (len(source.labels), 3, *self.size)
        pixels = cached_rows("cifar10", file_stamps(source.files), shape, source.decode)
        everything = Shard(np.arange(len(source.labels)), source.labels.astype(np.int64))
        boundary = len(everything) - source.test_count
        train = everything[self.within_limit(source.labels[:boundary])]
        return ImageSet(pixels, CLASSES, train, everything[boundary:])

    def _source(self, root: Path) -> Source:
        if (root / "train").is_dir():
            return self._image_folders(root)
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

    def _official_batches(self, files: list[Path]) -> Source:
        images, labels = zip(*map(_read_batch, files), strict=True)
        decode = _each([image for batch in images for image in batch], resized, self.size)
        return Source(files, np.concatenate(labels), len(labels[-1]), decode)

    def _image_folders(self, root: Path) -> Source:
        train, test = _labelled_files(root / "train"), _labelled_files(root / "test")
        files = [*train, *test]
        labels = np.array([*train.values(), *test.values()])
        return Source(files, labels, len(test), _each(files, read_image, self.size))


def _each(
    items: list[Any], decode: Callable[..., np.ndarray], size: tuple[int, int]
) -> Callable[..., Iterable[np.ndarray]]:
    every = range(len(items))
    return lambda rows=every: (decode(items[row], size) for row in rows)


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

    from fednas.data.files.download import (
        DownloadError,
        fetch_file,  # aiohttp is slow to import
    )

    folder = cache_folder() / "cifar10"
    with locked(folder / "download.lock"):
        with suppress(RuntimeError):
            CIFAR10(folder)  # raises unless the batches are here, and whole
            return folder
        try:
            fetch_file(url or CIFAR10.url, folder / CIFAR10.filename, CIFAR10.tgz_md5)
            CIFAR10(folder, download=True)
        except (DownloadError, RuntimeError) as error:
            raise FedNASError(
                f"Could not download CIFAR-10. {error} The same command continues from what has "
                "arrived. Or name a mirror of the archive as dataset.url=URL, or unpack a copy "
                "and give its folder as dataset.root=PATH."
            ) from error
    return folder
