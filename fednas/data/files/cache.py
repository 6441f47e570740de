"""The disk cache, into which images are decoded once so that every process can map them.

A pixel file is a uint8 .npy array of images × channels × height × width. `Pixels` holds its path
and checksum. An image's row is its index in that file.
"""

import hashlib
import json
import logging
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from platformdirs import user_cache_path
from rich.filesize import decimal

from fednas.atomic import PARTIAL, publish, write_bytes
from fednas.data.faults import set_temporarily
from fednas.data.files.progress import with_progress
from fednas.data.images import Pixels
from fednas.errors import FedNASError

FORMAT = 1
SAMPLE_SIZE = 64  # the images that a dry run decodes

Notes = dict[str, Any]  # what decoding finds out, kept as JSON beside the pixels
# Yields the images of the given rows, and may write into the notes.
DecodeRows = Callable[[range, Notes], Iterable[np.ndarray]]
_sampling = ContextVar("sampling", default=False)
log = logging.getLogger(__name__)


def cache_folder() -> Path:
    """Return the cache's absolute folder: `FEDNAS_CACHE`, or else the user's default cache."""
    return Path(os.environ.get("FEDNAS_CACHE") or user_cache_path("fednas")).expanduser().absolute()


def cache_file(name: str, key: object, suffix: str) -> Path:
    """Return the path NAME-HASH.SUFFIX in the cache, where HASH comes from the JSON-able key."""
    return cache_folder() / f"{name}-{key_tag(key)}{suffix}"


def key_tag(key: object) -> str:
    """Hash a JSON-able key to 20 hexadecimal digits, for use in a file's name."""
    return hashlib.sha256(json.dumps([FORMAT, key]).encode()).hexdigest()[:20]


def file_stamp(path: Path) -> tuple[str | int, ...]:
    """Return a cache key that changes when the file does: its path, size, mtime and ctime.

    The ctime is needed because a copy may keep the old mtime. A missing file gives only its path.
    """
    with suppress(OSError, ValueError):
        stat = path.stat()
        return os.path.abspath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return (os.path.abspath(path),)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the lock file `path` inside a `with` block, after waiting for any other holder.

    The system frees the lock of a process that is killed.
    """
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


def require_space(needed_bytes: int, purpose: str) -> None:
    """Raise an error if the cache's disk has too little free space.

    Args:
        needed_bytes: How much is about to be written.
        purpose: The work that needs it, such as "Decoding 100 images". It begins the message.
    """
    free = shutil.disk_usage(cache_folder()).free
    if needed_bytes > free:
        raise FedNASError(
            f"{purpose} needs {decimal(needed_bytes)}, but {cache_folder()} has {decimal(free)} "
            "free. Free some space, set FEDNAS_CACHE to another folder, or set a lower "
            "dataset.limit or dataset.image_size."
        )


def only_a_sample() -> AbstractContextManager[bool]:
    """Return a context in which a large dataset that is not cached decodes only a few images.

    A dry run uses it to start quickly.
    """
    return set_temporarily(_sampling, True)


def cached_json(
    path: Path, compute: Callable[[], Any], is_valid: Callable[[Any], bool] = lambda _: True
) -> Any:
    """Return the result stored in a JSON file, computing and storing it first if need be.

    Only one process computes it, while any others wait.

    Args:
        path: The file.
        compute: Gives the JSON-able result.
        is_valid: Tells whether a stored result can still be used.
    """

    def read_stored() -> Any:
        """Return the stored result, or None if it is missing, damaged or no longer valid."""
        with suppress(Exception):  # a damaged file can make a parser raise anything
            stored = json.loads(path.read_bytes())
            if is_valid(stored):
                return stored
        return None

    result = read_stored()  # without the lock, as a prepared cache may be read-only
    if result is None:
        with locked(path.with_suffix(".lock")):
            result = read_stored()  # another process may have computed it meanwhile
            if result is None:
                text = json.dumps(compute())
                write_bytes(path, text.encode())
                result = json.loads(text)
    return result


def cached_pixels(
    name: str, key: object, shape: tuple[int, ...], decode: Callable[[], Iterable[np.ndarray]]
) -> Pixels:
    """Return the cached pixel file for this key, writing it first if it is absent or damaged.

    Use this for images that are quick to produce, and `cached_rows` for slow ones.

    Args:
        name: Begins the file's name.
        key: Anything JSON-able that changes when the images do.
        shape: Images × channels × height × width.
        decode: Yields all images in order, as uint8. It is called only if the file is written.
    """
    path = cache_file(name, [key, shape], ".npy")
    pixels, _ = _load_or_decode(
        path, shape, lambda *_: with_progress(decode(), shape[0], "Storing images")
    )
    return pixels


def cached_rows(
    name: str, key: object, shape: tuple[int, ...], decode: DecodeRows
) -> tuple[Pixels, Notes]:
    """Return the cached pixel file of images that are slow to decode, writing it if need be.

    Inside `only_a_sample`, a large dataset that is not cached yet gives `SAMPLE_SIZE` images.

    Args:
        name: Begins the file's name.
        key: Anything JSON-able that changes when the images do.
        shape: Images × channels × height × width.
        decode: Takes a range of rows and a dict for notes. It yields those rows' images as uint8,
            and may skip unreadable ones.

    Returns:
        The file, and the notes that `decode` made when it was written.
    """
    path = cache_file(name, [key, shape], ".npy")
    step = shape[0] // SAMPLE_SIZE
    if not _sampling.get() or step < 2 or path.exists():
        return _load_or_decode(path, shape, decode)
    sampled_rows = range(0, SAMPLE_SIZE * step, step)
    return _load_or_decode(
        path.with_stem(f"{path.stem}-sample"),
        (SAMPLE_SIZE, *shape[1:]),
        lambda _, notes: decode(sampled_rows, notes),
    )


def _load_or_decode(path: Path, shape: tuple[int, ...], decode: DecodeRows) -> tuple[Pixels, Notes]:
    """Return the pixel file at `path` with its notes, writing both anew unless they are intact.

    Args:
        path: The .npy file.
        shape: Images × channels × height × width.
        decode: Yields the images of a range of rows, and may write into the notes.
    """

    def write() -> Notes:
        """Decode every row into the file, and return the notes with its checksum."""
        require_space(math.prod(shape), f"Decoding {shape[0]:,} images")
        notes: Notes = {}
        _write_pixel_file(path, shape, decode(range(shape[0]), notes))
        return notes | {"sha256": checksum(path)}

    # The whole file is read every time, as a failing disk changes neither size nor date.
    notes = cached_json(
        path.with_suffix(".notes"), write, lambda stored: stored["sha256"] == checksum(path)
    )
    return Pixels(path, notes["sha256"]), notes


def _write_pixel_file(path: Path, shape: tuple[int, ...], images: Iterable[np.ndarray]) -> None:
    """Write uint8 images one by one into an .npy file, which appears only when it is complete.

    There may be fewer images than `shape[0]`. No memory map is used, because a full disk would end
    it with SIGBUS instead of an error.
    """
    partial = path.with_suffix(PARTIAL)
    header = {"descr": "|u1", "fortran_order": False}
    try:
        with partial.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header | {"shape": shape})
            rows = 0
            for image in images:
                file.write(image.astype(np.uint8, casting="no").reshape(shape[1:]).tobytes())
                rows += 1
            file.seek(0)  # NumPy pads a header, so that its first length can change in place
            np.lib.format.write_array_header_1_0(file, header | {"shape": (rows, *shape[1:])})
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def checksum(path: Path) -> str:
    """Return the SHA-256 of a pixel file's shape and values, or "" if it is not C-ordered uint8."""
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
        digest = hashlib.file_digest(file, lambda: hashlib.sha256(repr(shape).encode()))
    return "" if fortran_order or dtype != np.uint8 else digest.hexdigest()
