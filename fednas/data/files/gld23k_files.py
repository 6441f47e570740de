"""Where gld23k's files are: in one of the layouts that users have, or downloaded to the cache."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from rich.filesize import decimal

from fednas.atomic import write_bytes
from fednas.data.files.cache import cache_folder, locked, require_space
from fednas.data.files.progress import with_progress
from fednas.errors import FedNASError


class SplitFile(NamedTuple):
    name: str
    md5: str  # as TensorFlow Federated publishes it


SPLITS_URL = "https://storage.googleapis.com/tff-datasets-public"
IMAGES_URL = "https://fedcv.s3-us-west-1.amazonaws.com/landmark/images.zip"
SPLIT_FILES = {
    "train": SplitFile("mini_gld_train_split.csv", "9fd62cf79a67046fdd673d3a0ac52841"),
    "test": SplitFile("mini_gld_test.csv", "298e9d19d66357236f66fe8e22920933"),
}
LANDMARKS_V2_FOLDERS = ("", "train", "images")
LAYOUTS = (
    "dataset.root takes TensorFlow Federated's layout (datasets/*.csv, images/ID.jpg), FedML's "
    "(data_user_dict/*.csv, images/ID.jpg) or Landmarks v2's (a/b/c/ID.jpg). "
    "Without dataset.root, the data is downloaded."
)

log = logging.getLogger(__name__)


def find_split_file(root: Path, split: str) -> Path | None:
    names = (SPLIT_FILES[split].name, f"gld23k_user_dict_{split}.csv")
    places = (
        root / folder / name for folder in ("datasets", "data_user_dict", "") for name in names
    )
    return next((place for place in places if place.is_file()), None)


def is_landmarks_v2(root: Path) -> bool:
    return any(any((root / folder).glob("?/?/?/*.jpg")) for folder in LANDMARKS_V2_FOLDERS)


def local_images(ids: Sequence[str], root: Path) -> list[Path]:
    for folder, depth in (("images", 0), ("", 0), *((each, 3) for each in LANDMARKS_V2_FOLDERS)):
        paths = [Path(root, folder, *each[:depth], f"{each}.jpg") for each in ids]
        if any(path.is_file() for path in paths):
            return paths
    raise FedNASError(f"{root} holds none of the images, such as {ids[0]}.jpg. {LAYOUTS}")


def download_folder() -> Path:
    """It has TensorFlow Federated's layout, so a copy of it serves as a dataset.root."""
    return cache_folder() / "gld23k"


def not_downloaded(ids: Sequence[str]) -> list[str]:
    """The file names of the images that the cache lacks."""
    present = {path.name for path in (download_folder() / "images").glob("*.jpg")}
    return [f"{each}.jpg" for each in ids if f"{each}.jpg" not in present]


def downloaded_split_file(split: str, url: str) -> Path:
    name, md5 = SPLIT_FILES[split]
    path = download_folder() / "datasets" / name
    if not path.is_file():
        from fednas.data.files.download import fetch_checked

        with _downloading():
            if not path.is_file():
                write_bytes(path, fetch_checked(f"{url.rstrip('/')}/{name}", md5))
    return path


def downloaded_images(ids: Sequence[str], url: str, skip_absent: bool) -> list[Path]:
    if not_downloaded(ids):
        with _downloading():
            if names := not_downloaded(ids):  # another process may have fetched them meanwhile
                _download_images(names, url, skip_absent)
    return [download_folder() / "images" / f"{each}.jpg" for each in ids]


def _download_images(names: list[str], url: str, skip_absent: bool) -> None:
    from fednas.data.files.download import RemoteZip

    archive = RemoteZip(url)
    there = [name for name in names if name in archive.members]
    if len(there) < len(names) and not skip_absent:
        raise FedNASError(
            f"{url} lacks {len(names) - len(there):,} of the images, such as "
            f"{min(set(names) - set(there))}. Check dataset.images_url, or skip them with "
            "dataset.skip_bad=true."
        )
    size = sum(archive.members[name].file_size for name in there)
    require_space(size, f"Downloading {len(there):,} images")
    log.info(
        "Downloading %s images (%s) to %s.", f"{len(there):,}", decimal(size), download_folder()
    )
    for name, content in with_progress(archive.read_all(there), len(there), "Downloading images"):
        write_bytes(download_folder() / "images" / name, content)


@contextmanager
def _downloading() -> Iterator[None]:
    from fednas.data.files.download import DownloadError  # aiohttp is slow to import

    try:
        with locked(download_folder() / "download.lock"):
            yield
    except DownloadError as error:
        raise FedNASError(
            f"{error} What has arrived is kept, and the same command continues from there. "
            "Or fetch and unpack gld23k by other means, and give its folder as dataset.root=PATH."
        ) from error
