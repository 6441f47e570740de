"""The reader that CIFAR-10 and CIFAR-100 (Krizhevsky, 2009) have in common.

A reader holds the `dataset.*` settings. It decodes the images into a cached pixel file, and returns
an `ImageSet`: that file with the images' labels and splits. A "batch" here is one data file of the
official archive.
"""

import pickle
from abc import abstractmethod
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import AfterValidator

from fednas.data.files.cache import cache_folder, cached_rows, file_stamp, locked
from fednas.data.files.decode import resized
from fednas.data.files.image_files import FileReader
from fednas.data.files.progress import with_progress
from fednas.data.images import ImageSet, Pixels, Shard, array_ids
from fednas.data.reader import Reader
from fednas.errors import FedNASError

SHAPE = (3, 32, 32)
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp")


def _require_http_url(url: str) -> str:
    """Validate `dataset.url`: return it unchanged if it is a web address."""
    if not url.startswith(("http://", "https://")):
        raise ValueError("should start with https:// or http://; a copy on disk is dataset.root")
    return url


class Cifar(Reader):
    """A reader of the official batches, which it may download, or of class folders of images."""

    is_benchmark = True
    title: ClassVar[str]  # such as CIFAR-10
    label_key: ClassVar[str]  # the key of the labels in a pickled batch

    url: Annotated[str, AfterValidator(_require_http_url)] | None = None

    @abstractmethod
    def batch_files(self, root: Path) -> list[Path]:
        """List the official batches below `root`, the test batch last, or none if it has none."""

    @abstractmethod
    def class_names(self, folder: Path) -> tuple[str, ...]:
        """Name the classes in the order of their labels. `folder` holds the batches, or train/."""

    def read(self) -> ImageSet:
        """Read the dataset from `dataset.root`, or download it if there is no root."""
        if self.root and self.url:
            self.refuse("With dataset.root nothing is downloaded. Remove dataset.url.")
        root = self._download() if self.root is None else self.existing_root()
        if (root / "train").is_dir():
            settings = self.model_dump(include={"name", "root", "limit", "image_size"})
            return _ImageFolders(**settings, classes=self.class_names(root), decoding=1).read()
        if files := self.batch_files(root):
            return self._read_batches(files)
        raise FedNASError(
            f"{root} holds no {self.title}. Point dataset.root at a folder with the unpacked "
            "official archive, or with train/<class>/ and test/<class>/ image folders. "
            "Without dataset.root, the data is downloaded."
        )

    def _download(self) -> Path:
        """Download and unpack the official archive unless it is cached, and return its folder.

        torchvision supplies the checksums and does the unpacking.
        """
        from torchvision import datasets  # slow to import, as is the next

        from fednas.data.files.download import fetch

        official = getattr(datasets, self.title.replace("-", ""))
        folder = cache_folder() / official.__name__.lower()
        advice = (
            "What has arrived is kept, and the same command continues from there. Or name a mirror "
            f"of the archive as dataset.url=URL, or unpack a copy of {self.title} and give its "
            "folder as dataset.root=PATH."
        )
        with locked(folder / "download.lock"):
            with suppress(RuntimeError):
                official(folder)  # raises unless the batches are here, and whole
                return folder
            fetch(self.url or official.url, folder / official.filename, official.tgz_md5, advice)
            official(folder, download=True)
        return folder

    def _read_batches(self, files: list[Path]) -> ImageSet:
        """Read and resize the images of the official batch files. The last is the test set."""
        classes = self.class_names(files[0].parent)
        batches, labels = zip(
            *(self._read_batch(file, len(classes)) for file in files), strict=True
        )
        images = np.concatenate(batches)
        pixels, _ = cached_rows(
            self.title.replace("-", "").lower(),
            list(map(file_stamp, files)),
            (len(images), 3, *self.size),
            lambda rows, _: (
                resized(images[row], self.size)
                for row in with_progress(rows, len(rows), "Storing images")
            ),
        )
        image_set = _make_image_set(self, pixels, classes, np.concatenate(labels), len(labels[-1]))
        return replace(image_set, ids=array_ids(images))

    def _read_batch(self, path: Path, class_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Read one binary or pickled batch file into uint8 images (N × 3 × 32 × 32) and labels."""
        try:
            if path.suffix == ".bin":
                records = np.fromfile(path, np.uint8).reshape(-1, 1 + np.prod(SHAPE))
                images, labels = records[:, 1:], records[:, 0]
            else:
                batch = load_pickle(path)
                images = np.asarray(batch["data"], np.uint8)
                labels = np.asarray(batch[self.label_key])
            if not len(labels) or not np.isin(labels, range(class_count)).all():
                raise ValueError(f"its labels are not 0 to {class_count - 1}")
            return images.reshape(len(labels), *SHAPE), labels
        except Exception as error:  # a damaged pickle can raise anything
            raise self.damaged_file_error(path, error) from error

    def damaged_file_error(self, path: Path, error: Exception) -> FedNASError:
        """Make the error for a file of the official archive that cannot be read."""
        return FedNASError(
            f"Cannot read the {self.title} file {path} ({error}). Unpack the archive again."
        )


class _ImageFolders(FileReader):
    """A reader of CIFAR that was saved as image files, in train/CLASS/ and test/CLASS/."""

    classes: tuple[str, ...]

    def read(self) -> ImageSet:
        """Decode the images under train/ and test/, and return them with their labels."""
        train, test = self._labelled_files("train"), self._labelled_files("test")
        files = self.identify_files([*train, *test])
        pixels, _, contents = self.decode_files(files)
        labels = np.array([*train.values(), *test.values()])
        images = _make_image_set(
            self, replace(pixels, decoding=None), self.classes, labels, len(test)
        )
        ids = np.array([file.id for file in files], dtype=np.uint64)
        return replace(images, ids=ids, contents=contents)

    def advise_on_unreadable(self, missing: int, readable: int) -> str:
        """Tell the user to restore the unreadable files. The counts of files do not matter."""
        return "Restore them."

    def _labelled_files(self, split: str) -> dict[Path, int]:
        """Map each image file in the folder `split`, "train" or "test", to its class number."""
        labels = {}
        for label, name in enumerate(self.classes):
            folder = self.existing_root() / split / name
            files = [
                file
                for file in sorted(folder.glob("[!.]*"), key=lambda file: file.name)
                if file.suffix.lower() in IMAGE_SUFFIXES
            ]
            if not files:
                raise FedNASError(
                    f"{folder} holds no images. All {len(self.classes)} classes are needed under "
                    "train/ and test/. For other images, use dataset=folder."
                )
            labels.update(dict.fromkeys(files, label))
        return labels


def _make_image_set(
    reader: Reader, pixels: Pixels, classes: tuple[str, ...], labels: np.ndarray, test_count: int
) -> ImageSet:
    """Divide a pixel file into its training and test images.

    Args:
        reader: Its `dataset.limit` caps the training images.
        pixels: The pixel file, with the training images first.
        classes: The classes' names.
        labels: The class number of each image in the file.
        test_count: How many images at the end of the file form the test set.
    """
    everything = Shard(np.arange(len(labels)), labels.astype(np.int64))
    train = everything[reader.within_limit(everything.labels[:-test_count])]
    return ImageSet(pixels, classes, train, everything[-test_count:])


def load_pickle(path: Path) -> dict[str, Any]:
    """Load a pickled file of the official archive, and run no code that it names."""
    with path.open("rb") as file:
        content = _ArraysOnly(file, encoding="latin1").load()
    return {as_text(key): value for key, value in content.items()}


def as_text(name: str | bytes) -> str:
    """Decode a name from a pickle if it is bytes."""
    return name.decode() if isinstance(name, bytes) else name


class _ArraysOnly(pickle.Unpickler):
    """An unpickler that builds only NumPy arrays and plain values, and so runs no other code."""

    allowed = frozenset({"_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar"})

    def find_class(self, module: str, name: str) -> Any:
        """Look up the global `module.name` that a pickle asks for, if an array needs it."""
        from_numpy = module.partition(".")[0] == "numpy" and name in self.allowed
        if not from_numpy and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)
