"""Images are decoded once, into a file that every process then maps into memory."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from itertools import islice
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from platformdirs import user_cache_path
from rich.filesize import decimal

from fednas.atomic import publish
from fednas.data.files.pixel_file import PartialPixels, is_intact
from fednas.data.files.progress import with_progress
from fednas.data.images import Pixels
from fednas.errors import FedNASError

FORMAT = 1
CHECKSUM = ".sha256"
SAMPLE = 64  # images

DecodeRows = Callable[[range], Iterable[np.ndarray]]
_sampling = ContextVar("sampling", default=False)
log = logging.getLogger(__name__)


def cache_folder() -> Path:
    return Path(os.environ.get("FEDNAS_CACHE") or user_cache_path("fednas")).expanduser().absolute()


def cache_file(name: str, key: object, suffix: str) -> Path:
    """The place of what belongs to that JSON-able key."""
    tag = hashlib.sha256(json.dumps([FORMAT, key]).encode()).hexdigest()[:20]
    return cache_folder() / f"{name}-{tag}{suffix}"


def file_stamps(paths: Iterable[Path]) -> list[tuple[str | int, ...]]:
    """A cache key that changes when any of these files does."""
    return [(os.path.abspath(path), *_stamp(path)) for path in paths]


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        stat = path.stat()
    except (OSError, ValueError):
        return ()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns  # a copy may keep the old mtime


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """One process at a time. The system frees the lock of one that is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        log.info("Waiting for another process that is preparing the same data.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def require_space(needed: int, purpose: str) -> None:
    free = shutil.disk_usage(cache_folder()).free
    if needed > free:
        raise FedNASError(
            f"{purpose} needs {decimal(needed)}, but {cache_folder()} has {decimal(free)} free. "
            "Free some space, set FEDNAS_CACHE to another folder, or set a lower dataset.limit "
            "or dataset.image_size."
        )


@contextmanager
def only_a_sample() -> Iterator[None]:
    """Inside, a large dataset that is not in the cache gives the pixels of a few images only."""
    token = _sampling.set(True)
    try:
        yield
    finally:
        _sampling.reset(token)


def is_sampling() -> bool:
    return _sampling.get()


def cached_pixels(
    name: str, key: object, shape: tuple[int, ...], decode: Callable[[], Iterable[np.ndarray]]
) -> Pixels:
    """For images that are at hand. `decode` yields them all in order, if need be."""
    return _cached(name, key, shape, lambda rows: islice(decode(), rows.start, None))


def cached_rows(name: str, key: object, shape: tuple[int, ...], decode: DecodeRows) -> Pixels:
    """For images that take time. `decode` yields just the rows that it is asked for."""
    step = shape[0] // SAMPLE
    if is_sampling() and step > 1 and not _place(name, key, shape).exists():
        sample = range(0, SAMPLE * step, step)
        few = SAMPLE, *shape[1:]
        return _cached(name, [key, "sample"], few, lambda rows: decode(sample[rows.start :]))
    return _cached(name, key, shape, decode)


def _cached(name: str, key: object, shape: tuple[int, ...], decode: DecodeRows) -> Pixels:
    """The pixels for that JSON-able key."""
    path = _place(name, key, shape)
    if not _is_whole(path, shape):  # a prepared cache may be read-only
        with locked(path.with_suffix(".lock")):
            if not _is_whole(path, shape):
                if path.exists():
                    log.warning("%s is damaged, so its images are decoded again.", path)
                _fill(path, shape, decode)
    return Pixels(path, path.with_suffix(CHECKSUM).read_text(encoding="ascii"))


def _place(name: str, key: object, shape: tuple[int, ...]) -> Path:
    return cache_file(name, [key, shape], ".npy")


def _fill(path: Path, shape: tuple[int, ...], decode: DecodeRows) -> None:
    """A signal leaves the work so far for next time. An error, such as a full disk, does not."""
    partial = PartialPixels(path, shape)
    rows = range(partial.rows, shape[0])
    require_space(len(rows) * partial.image_bytes, f"Decoding {len(rows):,} images")
    if partial.rows:
        log.info("Continuing to decode after image %s of %s.", f"{rows.start:,}", f"{shape[0]:,}")
    try:
        images = with_progress(decode(rows), shape[0], "Decoding images", rows.start)
        with closing(images):
            checksum = partial.complete(images)
        path.with_suffix(CHECKSUM).write_text(checksum, encoding="ascii")
        publish(partial.path, path)
    except Exception:
        partial.discard()
        raise
    partial.discard()


def _is_whole(path: Path, shape: tuple[int, ...]) -> bool:
    """It reads the whole file every time, as a failing disk changes neither size nor date."""
    try:
        return is_intact(path, shape, path.with_suffix(CHECKSUM).read_text(encoding="ascii"))
    except (OSError, ValueError):
        return False
