"""gld23k (Hsu, Qi and Brown, 2020): photographs of landmarks, by the users who took them."""

import csv
import logging
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fednas.atomic import write_bytes
from fednas.data.files.cache import cache_folder, locked, require_space
from fednas.data.files.image_files import FileReader
from fednas.data.files.progress import with_progress
from fednas.data.images import ImageSet, Shard, smallest
from fednas.data.reader import Forecast
from fednas.errors import FedNASError
from fednas.options import Count

CLASSES = 203
PAPER_MINIMUM = 201  # the FedNAS paper keeps the users with more than 200 images
# Published counts, for a forecast that comes before even the split files.
PAPER_USERS, PAPER_IMAGES = 27, 8_656
ALL_USERS, ALL_IMAGES, TEST_IMAGES = 233, 23_080, 1_959
PHOTO_BYTES = 140_000  # an estimate: the archive's 23 GB over the 164,000 photographs of gld160k
SPLIT_FILES = {  # with the checksums that TensorFlow Federated publishes
    "train": ("mini_gld_train_split.csv", "9fd62cf79a67046fdd673d3a0ac52841"),
    "test": ("mini_gld_test.csv", "298e9d19d66357236f66fe8e22920933"),
}
LANDMARKS_V2_FOLDERS = ("", "train", "images")
LAYOUTS = (
    "dataset.root takes TensorFlow Federated's layout (datasets/*.csv, images/ID.jpg), FedML's "
    "(data_user_dict/*.csv, images/ID.jpg) or Landmarks v2's (a/b/c/ID.jpg). "
    "Without dataset.root, the data is downloaded."
)
OTHERWISE = (
    "What has arrived is kept, and the same command continues from there. "
    "Or fetch and unpack gld23k by other means, and give its folder as dataset.root=PATH."
)
QUICK = "For a first look in about 15 minutes on a laptop: fednas experiment=gld23k_quick"

log = logging.getLogger(__name__)


class Photo(NamedTuple):
    id: str
    label: int
    user: str  # empty in the official test set


class Gld23k(FileReader):
    is_benchmark = True
    quick_preset = "gld23k_quick"

    min_user_images: Count = PAPER_MINIMUM
    official_test: bool = True
    splits_url: str = "https://storage.googleapis.com/tff-datasets-public"
    images_url: str = "https://fedcv.s3-us-west-1.amazonaws.com/landmark/images.zip"

    def read(self) -> ImageSet:
        root = None if self.root is None else self.existing_root()
        tables = [_photos(self._split_file(root, split), split) for split in self._splits]
        photos = self._chosen(*tables)
        paths = _local_images(photos, root) if root else self._downloaded(photos)
        pixels, readable, contents = self.decoded(self.identified(paths))
        photos = [photos[position] for position in readable]
        every = Shard(np.arange(len(photos)), np.array([each.label for each in photos], np.int64))
        owners = np.array([each.user for each in photos], dtype=object)
        train, test, classes = every[owners != ""], every[owners == ""], map(str, range(CLASSES))
        images = ImageSet(pixels, tuple(classes), train, test, owners=owners, contents=contents)
        return replace(images, ids=_ids(photos), source_sample=smallest(_ids(tables[0])))

    def forecast(self) -> Forecast | None:
        if self.root is not None:
            return None
        tables = {s: file for s in self._splits if (file := _find_split_file(_downloads(), s))}
        if len(tables) < len(self._splits):
            few = self.min_user_images >= PAPER_MINIMUM
            users, trained = (PAPER_USERS, PAPER_IMAGES) if few else (ALL_USERS, ALL_IMAGES)
            trained = min(trained, self.limit or trained)
            total = missing = trained + TEST_IMAGES * self.official_test
        else:
            photos = self._chosen(*(_photos(file, split) for split, file in tables.items()))
            trainers = Counter(photo.user for photo in photos if photo.user)
            users, trained, total = len(trainers), trainers.total(), len(photos)
            missing = len(_not_downloaded(photos))
        if not missing:
            return None
        download = missing * PHOTO_BYTES
        disk = download + total * 3 * math.prod(self.size)
        return Forecast(trained, users, CLASSES, download, disk, "" if self.limit else QUICK)

    @property
    def _splits(self) -> tuple[str, ...]:
        return ("train", "test") if self.official_test else ("train",)

    def _chosen(self, train: list[Photo], test: Sequence[Photo] = ()) -> list[Photo]:
        held = Counter(photo.user for photo in train)
        if not (train := [photo for photo in train if held[photo.user] >= self.min_user_images]):
            raise FedNASError(
                f"No user has dataset.min_user_images={self.min_user_images} images. "
                f"Use {max(held.values())} or fewer."
            )
        _, labels, users = map(np.array, zip(*train, strict=True))
        return [*(train[position] for position in self.within_limit(labels, users)), *test]

    def _split_file(self, root: Path | None, split: str) -> Path:
        name, md5 = SPLIT_FILES[split]
        if root and (found := _find_split_file(root, split)):
            return found
        # Landmarks v2 has the images, but no lists of gld23k.
        if root and not any(any((root / f).glob("?/?/?/*.jpg")) for f in LANDMARKS_V2_FOLDERS):
            raise FedNASError(f"{root} has no {name}. {LAYOUTS}")
        if not (path := _downloads() / "datasets" / name).is_file():
            from fednas.data.files.download import fetch  # slow to import

            with locked(_downloads() / "download.lock"):
                fetch(f"{self.splits_url.rstrip('/')}/{name}", path, md5, OTHERWISE)
        return path

    def _downloaded(self, photos: list[Photo]) -> list[Path]:
        if _not_downloaded(photos):
            with locked(_downloads() / "download.lock"):
                if names := _not_downloaded(photos):  # another process may have fetched them
                    self._download(names)
        return [_downloads() / "images" / f"{photo.id}.jpg" for photo in photos]

    def _download(self, names: set[str]) -> None:
        from fednas.data.files.download import Archive

        archive = Archive(self.images_url, OTHERWISE)
        if (absent := names - archive.members.keys()) and not self.skip_bad:
            raise FedNASError(
                f"{self.images_url} lacks {len(absent):,} of the images, such as {min(absent)}. "
                "Check dataset.images_url, or skip them with dataset.skip_bad=true."
            )
        there = sorted(names - absent)
        work = f"Downloading {len(there):,} images"
        require_space(sum(archive.members[name].file_size for name in there), work)
        log.info("%s to %s.", work, _downloads())
        for name, content in with_progress(archive.read_all(there), len(there), work):
            write_bytes(_downloads() / "images" / name, content)


def _downloads() -> Path:
    """It has TensorFlow Federated's layout, so a copy of it serves as a dataset.root."""
    return cache_folder() / "gld23k"


def _not_downloaded(photos: list[Photo]) -> set[str]:
    present = {path.name for path in (_downloads() / "images").glob("*.jpg")}
    return {f"{photo.id}.jpg" for photo in photos} - present


def _find_split_file(root: Path, split: str) -> Path | None:
    names = (SPLIT_FILES[split][0], f"gld23k_user_dict_{split}.csv")
    places = (root / each / name for each in ("datasets", "data_user_dict", "") for name in names)
    return next(filter(Path.is_file, places), None)


def _local_images(photos: list[Photo], root: Path) -> list[Path]:
    for folder, depth in (("images", 0), ("", 0), *((each, 3) for each in LANDMARKS_V2_FOLDERS)):
        paths = [Path(root, folder, *each.id[:depth], f"{each.id}.jpg") for each in photos]
        if any(path.is_file() for path in paths):
            return paths
    raise FedNASError(f"{root} holds none of the images, such as {photos[0].id}.jpg. {LAYOUTS}")


def _ids(photos: list[Photo]) -> np.ndarray:
    return np.array([int(photo.id, 16) for photo in photos], dtype=np.uint64)


def _photos(table: Path, split: str) -> list[Photo]:
    """Ids stay text: some look like numbers."""
    photos, with_users = [], split == "train"
    with table.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        rows = csv.DictReader(file, restval="")
        try:
            for row in rows:
                user = row["user_id"] if with_users else ""
                photo = Photo(row["image_id"], int(row["class"]), user)
                known = re.fullmatch("[0-9a-f]{16}", photo.id) and photo.label in range(CLASSES)
                if not known or (with_users and not user):
                    raise ValueError
                photos.append(photo)
        except (KeyError, ValueError, csv.Error):
            raise FedNASError(
                f"{table}, line {rows.line_num}: this is not gld23k's list of {split} images. "
                "Restore the official file: a spreadsheet turns some of its ids into numbers."
            ) from None
    if not photos:
        raise FedNASError(f"{table} lists no images. Restore the official file.")
    return photos
