"""Images are decoded once, into a file that every process then maps into memory."""

import hashlib
import json
import logging
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from platformdirs import user_cache_path
from rich.filesize import decimal

from fednas.data.images import Pixels
from fednas.errors import FedNASError

FORMAT = 1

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


def cached_pixels(
    name: str, key: object, shape: tuple[int, ...], decode: Callable[[], Iterable[np.ndarray]]
) -> Pixels:
    """The pixels for that JSON-able key. `decode` yields the images in order, if need be."""
    path = cache_file(name, [key, shape], ".npy")
    checksum = path.with_suffix(".sha256")
    if not _is_whole(path, checksum, shape):  # a prepared cache may be read-only
        with locked(path.with_suffix(".lock")):
            if not _is_whole(path, checksum, shape):
                _fill(path, checksum, shape, decode())
    return Pixels(path, checksum.read_text(encoding="ascii"))


def _fill(path: Path, checksum: Path, shape: tuple[int, ...], images: Iterable[np.ndarray]) -> None:
    partial = path.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    require_space(math.prod(shape), f"Decoding {shape[0]:,} images")
    try:
        checksum.write_text(_write(partial, shape, images), encoding="ascii")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _is_whole(path: Path, checksum: Path, shape: tuple[int, ...]) -> bool:
    try:
        return np.load(path, mmap_mode="r").shape == shape and checksum.stat().st_size == 64
    except (OSError, ValueError, EOFError):
        return False


def _write(path: Path, shape: tuple[int, ...], images: Iterable[np.ndarray]) -> str:
    # Plain writes, not a memory map: on a full disk those raise an error instead of SIGBUS.
    digest = hashlib.sha256(repr(shape).encode())
    with path.open("wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for _, image in zip(range(shape[0]), images, strict=True):
            raw = image.astype(np.uint8, casting="no").reshape(shape[1:]).tobytes()
            digest.update(raw)
            file.write(raw)
    return digest.hexdigest()
