"""gld23k (Hsu, Qi and Brown, 2020): photographs of landmarks, by the users who took them."""

import csv
import math
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fednas.data.files import gld23k_files as files
from fednas.data.files.image_files import FileReader
from fednas.data.images import ImageSet, Shard
from fednas.data.reader import Forecast
from fednas.errors import FedNASError
from fednas.options import Count

CLASSES = 203
PAPER_MINIMUM = 201  # the FedNAS paper keeps the users with more than 200 images
# Published counts, for a forecast that comes before even the split files.
PAPER_USERS, PAPER_IMAGES = 27, 8_656
ALL_USERS, ALL_IMAGES, TEST_IMAGES = 233, 23_080, 1_959
PHOTO_BYTES = 140_000  # an estimate: the archive's 23 GB over the 164,000 photographs of gld160k
QUICK = "For a first look in about 15 minutes on a laptop: fednas experiment=gld23k_quick"


class Photo(NamedTuple):
    id: str
    label: int
    user: str  # empty in the official test set


class Gld23k(FileReader):
    quick_preset = "gld23k_quick"

    min_user_images: Count = PAPER_MINIMUM
    official_test: bool = True
    splits_url: str = files.SPLITS_URL
    images_url: str = files.IMAGES_URL

    def read(self) -> ImageSet:
        root = None if self.root is None else self.existing_root()
        photos = self._chosen([self._split_file(root, split) for split in self._splits])
        ids = [photo.id for photo in photos]
        if root is None:
            paths = files.downloaded_images(ids, self.images_url, self.skip_bad)
        else:
            paths = files.local_images(ids, root)
        pixels, readable = self.decoded(paths)
        _, labels, users = zip(*(photos[position] for position in readable), strict=True)
        everything = Shard(np.arange(len(labels)), np.array(labels, dtype=np.int64))
        owners = np.array(users, dtype=object)
        train, test = everything[owners != ""], everything[owners == ""]
        return ImageSet(pixels, tuple(map(str, range(CLASSES))), train, test, owners=owners)

    def forecast(self) -> Forecast | None:
        if self.root is not None:
            return None
        tables = [files.find_split_file(files.download_folder(), split) for split in self._splits]
        if None in tables:
            few = self.min_user_images >= PAPER_MINIMUM
            users, trained = (PAPER_USERS, PAPER_IMAGES) if few else (ALL_USERS, ALL_IMAGES)
            trained = min(trained, self.limit or trained)
            total = missing = trained + TEST_IMAGES * self.official_test
        else:
            photos = self._chosen([table for table in tables if table])
            trainers = Counter(photo.user for photo in photos if photo.user)
            users, trained, total = len(trainers), trainers.total(), len(photos)
            missing = len(files.not_downloaded([photo.id for photo in photos]))
        if not missing:
            return None
        download = missing * PHOTO_BYTES
        disk = download + total * 3 * math.prod(self.size)
        return Forecast(trained, users, CLASSES, download, disk, "" if self.limit else QUICK)

    @property
    def _splits(self) -> tuple[str, ...]:
        return ("train", "test") if self.official_test else ("train",)

    def _split_file(self, root: Path | None, split: str) -> Path:
        if root is not None and (found := files.find_split_file(root, split)):
            return found
        if root is not None and not files.is_landmarks_v2(root):  # that has no gld23k lists
            raise FedNASError(f"{root} has no {files.SPLIT_FILES[split].name}. {files.LAYOUTS}")
        return files.downloaded_split_file(split, self.splits_url)

    def _chosen(self, tables: list[Path]) -> list[Photo]:
        train = _photos(tables[0], with_users=True)
        held = Counter(photo.user for photo in train)
        train = [photo for photo in train if held[photo.user] >= self.min_user_images]
        if not train:
            raise FedNASError(
                f"No user has dataset.min_user_images={self.min_user_images} images. "
                f"Use {max(held.values())} or fewer."
            )
        _, labels, users = map(np.array, zip(*train, strict=True))
        test = [photo for table in tables[1:] for photo in _photos(table, with_users=False)]
        return [train[position] for position in self.within_limit(labels, users)] + test


def _photos(table: Path, with_users: bool) -> list[Photo]:
    """Ids stay text: some look like numbers."""
    photos, columns = [], f"{'user_id, ' * with_users}image_id and class"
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
                f"{table}, line {rows.line_num}: this is not gld23k's {columns}. "
                "Restore the official file: a spreadsheet turns some of its ids into numbers."
            ) from None
    if not photos:
        raise FedNASError(f"{table} lists no images. Restore the official file.")
    return photos
