"""Reads or downloads gld23k (Hsu, Qi and Brown, 2020), which has photographs of 203 landmarks.

Each user who took photographs is one client. A "split file" is the official CSV file that lists the
training or the test photographs. `root` is the folder of a local copy of the dataset.
"""

import csv
import logging
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fednas.atomic import write_bytes
from fednas.data.files.cache import cache_folder, locked, require_space
from fednas.data.files.image_files import FileReader
from fednas.data.files.progress import with_progress
from fednas.data.images import ImageSet, Shard, sample_ids
from fednas.data.reader import Forecast
from fednas.errors import FedNASError
from fednas.options import Count

CLASSES = 203
PAPER_MINIMUM = 201  # the FedNAS paper keeps the users with more than 200 images
# Published counts, for a forecast that comes before even the split files.
PAPER_USERS = 27
PAPER_IMAGES = 8_656
ALL_USERS = 233
ALL_IMAGES = 23_080
TEST_IMAGES = 1_959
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
DOWNLOAD_ADVICE = (
    "What has arrived is kept, and the same command continues from there. "
    "Or fetch and unpack gld23k by other means, and give its folder as dataset.root=PATH."
)
QUICK_RUN_ADVICE = (
    "For a first look in about 15 minutes on a laptop: fednas experiment=gld23k_quick"
)

log = logging.getLogger(__name__)


class Photo(NamedTuple):
    """One row of a split file."""

    id: str  # 16 hexadecimal digits, which also name its file
    label: int
    user: str  # empty in the official test set


class Gld23k(FileReader):
    """The reader of `dataset=gld23k`."""

    is_benchmark = True
    quick_preset = "gld23k_quick"

    min_user_images: Count = PAPER_MINIMUM  # users with fewer photographs are left out
    official_test: bool = True  # whether to read the official test set too
    splits_url: str = "https://storage.googleapis.com/tff-datasets-public"
    images_url: str = "https://fedcv.s3-us-west-1.amazonaws.com/landmark/images.zip"

    def read(self) -> ImageSet:
        """Decode the selected users' photographs and any test set, downloading them if need be."""
        root = None if self.root is None else self.existing_root()
        tables = [
            _read_split_file(self._get_split_file(root, split), split) for split in self._splits
        ]
        photos = self._select_photos(*tables)
        paths = _find_local_images(photos, root) if root else self._ensure_downloaded(photos)
        pixels, readable, contents = self.decode_files(self.identify_files(paths))
        photos = [photos[position] for position in readable]
        labels = np.array([photo.label for photo in photos], np.int64)
        everything = Shard(np.arange(len(photos)), labels)
        owners = np.array([photo.user for photo in photos], dtype=object)
        return ImageSet(
            pixels,
            classes=tuple(map(str, range(CLASSES))),
            train=everything[owners != ""],
            test=everything[owners == ""],
            owners=owners,
            ids=_numeric_ids(photos),
            source_sample=sample_ids(_numeric_ids(tables[0])),
            contents=contents,
        )

    def forecast(self) -> Forecast | None:
        """Estimate the dataset's size and download, or return None if nothing is to download."""
        if self.root is not None:
            return None
        split_files = {}
        for split in self._splits:
            if file := _find_split_file(_download_folder(), split):
                split_files[split] = file
        if len(split_files) < len(self._splits):  # so only the published counts are known
            if self.min_user_images >= PAPER_MINIMUM:
                users, train_images = PAPER_USERS, PAPER_IMAGES
            else:
                users, train_images = ALL_USERS, ALL_IMAGES
            if self.limit:
                train_images = min(train_images, self.limit)
            total = train_images + (TEST_IMAGES if self.official_test else 0)
            missing = total
        else:
            tables = [_read_split_file(file, split) for split, file in split_files.items()]
            photos = self._select_photos(*tables)
            photos_by_user = Counter(photo.user for photo in photos if photo.user)
            users = len(photos_by_user)
            train_images = photos_by_user.total()
            total = len(photos)
            missing = len(_missing_file_names(photos))
        if not missing:
            return None
        download_bytes = missing * PHOTO_BYTES
        disk_bytes = download_bytes + total * 3 * math.prod(self.size)
        advice = "" if self.limit else QUICK_RUN_ADVICE
        return Forecast(train_images, users, CLASSES, download_bytes, disk_bytes, advice)

    @property
    def _splits(self) -> tuple[str, ...]:
        """The names of the official splits that are read."""
        return ("train", "test") if self.official_test else ("train",)

    def _select_photos(self, train: list[Photo], test: Sequence[Photo] = ()) -> list[Photo]:
        """Keep up to `limit` training photos of the users that have enough, then add `test`."""
        counts = Counter(photo.user for photo in train)
        train = [photo for photo in train if counts[photo.user] >= self.min_user_images]
        if not train:
            raise FedNASError(
                f"No user has dataset.min_user_images={self.min_user_images} images. "
                f"Use {max(counts.values())} or fewer."
            )
        labels = np.array([photo.label for photo in train])
        users = np.array([photo.user for photo in train])
        return [*(train[position] for position in self.within_limit(labels, users)), *test]

    def _get_split_file(self, root: Path | None, split: str) -> Path:
        """Return the split file of "train" or "test", from below `root` or else downloaded."""
        name, md5 = SPLIT_FILES[split]
        if root:
            if local_file := _find_split_file(root, split):
                return local_file
            # Landmarks v2 has the images, but no lists of gld23k.
            folders = (root / folder for folder in LANDMARKS_V2_FOLDERS)
            if not any(any(folder.glob("?/?/?/*.jpg")) for folder in folders):
                raise FedNASError(f"{root} has no {name}. {LAYOUTS}")
        path = _download_folder() / "datasets" / name
        if not path.is_file():
            from fednas.data.files.download import fetch  # slow to import

            with locked(_download_folder() / "download.lock"):
                fetch(f"{self.splits_url.rstrip('/')}/{name}", path, md5, DOWNLOAD_ADVICE)
        return path

    def _ensure_downloaded(self, photos: list[Photo]) -> list[Path]:
        """Download the photos that are not in the cache yet, and return the paths of all."""
        if _missing_file_names(photos):
            with locked(_download_folder() / "download.lock"):
                if names := _missing_file_names(photos):  # another process may have fetched them
                    self._download(names)
        return [_download_folder() / "images" / f"{photo.id}.jpg" for photo in photos]

    def _download(self, file_names: set[str]) -> None:
        """Download these image files from the remote zip archive into the cache."""
        from fednas.data.files.download import Archive

        archive = Archive(self.images_url, DOWNLOAD_ADVICE)
        absent = file_names - archive.members.keys()
        if absent and not self.skip_bad:
            raise FedNASError(
                f"{self.images_url} lacks {len(absent):,} of the images, such as {min(absent)}. "
                "Check dataset.images_url, or skip them with dataset.skip_bad=true."
            )
        available = sorted(file_names - absent)
        description = f"Downloading {len(available):,} images"
        require_space(sum(archive.members[name].file_size for name in available), description)
        log.info("%s to %s.", description, _download_folder())
        for name, content in with_progress(
            archive.read_all(available), len(available), description
        ):
            write_bytes(_download_folder() / "images" / name, content)


def _download_folder() -> Path:
    """Return the cache's folder for gld23k's downloads.

    It has TensorFlow Federated's layout, so a copy of it serves as a `dataset.root`.
    """
    return cache_folder() / "gld23k"


def _missing_file_names(photos: list[Photo]) -> set[str]:
    """Return the file names of the photos that have not been downloaded yet."""
    present = {path.name for path in (_download_folder() / "images").glob("*.jpg")}
    return {f"{photo.id}.jpg" for photo in photos} - present


def _find_split_file(root: Path, split: str) -> Path | None:
    """Find the split file of "train" or "test" in any known layout below `root`, or give None."""
    names = (SPLIT_FILES[split][0], f"gld23k_user_dict_{split}.csv")
    places = (
        root / folder / name for folder in ("datasets", "data_user_dict", "") for name in names
    )
    return next(filter(Path.is_file, places), None)


def _find_local_images(photos: list[Photo], root: Path) -> list[Path]:
    """Return each photo's path below `root`, in the first known layout that holds any of them."""
    # Each layout is a folder, and how many of an id's first digits name its subfolders.
    layouts = [("images", 0), ("", 0), *((folder, 3) for folder in LANDMARKS_V2_FOLDERS)]
    for folder, depth in layouts:
        paths = [Path(root, folder, *photo.id[:depth], f"{photo.id}.jpg") for photo in photos]
        if any(path.is_file() for path in paths):
            return paths
    raise FedNASError(f"{root} holds none of the images, such as {photos[0].id}.jpg. {LAYOUTS}")


def _numeric_ids(photos: list[Photo]) -> np.ndarray:
    """Convert the photos' hexadecimal ids to an array of uint64."""
    return np.array([int(photo.id, 16) for photo in photos], dtype=np.uint64)


def _read_split_file(table: Path, split: str) -> list[Photo]:
    """Parse and check `table`, the CSV file that lists the photos of "train" or "test".

    Ids stay text, as some look like numbers.
    """
    photos = []
    with_users = split == "train"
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
