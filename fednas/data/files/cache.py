"""Images are decoded once, into a file that every process then maps into memory."""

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
from fednas.data.faults import holding
from fednas.data.files.progress import with_progress
from fednas.data.images import Pixels
from fednas.errors import FedNASError

FORMAT = 1
SAMPLE = 64  # images

Notes = dict[str, Any]  # what decoding finds out, kept as JSON beside the pixels
DecodeRows = Callable[[range, Notes], Iterable[np.ndarray]]
_sampling = ContextVar("sampling", default=False)
log = logging.getLogger(__name__)


def cache_folder() -> Path:
    return Path(os.environ.get("FEDNAS_CACHE") or user_cache_path("fednas")).expanduser().absolute()


def cache_file(name: str, key: object, suffix: str) -> Path:
    """The place of what belongs to that JSON-able key."""
    return cache_folder() / f"{name}-{key_tag(key)}{suffix}"


def key_tag(key: object) -> str:
    return hashlib.sha256(json.dumps([FORMAT, key]).encode()).hexdigest()[:20]


def stamp(path: Path) -> tuple[str | int, ...]:
    """A cache key that changes when the file does. A copy may keep the old mtime."""
    with suppress(OSError, ValueError):
        stat = path.stat()
        return os.path.abspath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return (os.path.abspath(path),)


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


def only_a_sample() -> AbstractContextManager[bool]:
    """Inside, a large dataset that is not in the cache gives the pixels of a few images only."""
    return holding(_sampling, True)


def remembered(
    path: Path, compute: Callable[[], Any], holds: Callable[[Any], bool] = lambda _: True
) -> Any:
    """A JSON-able result, computed by one process, and again only if it no longer `holds`."""

    def stored() -> Any:
        with suppress(Exception):  # a damaged file can make a parser raise anything
            return found if holds(found := json.loads(path.read_bytes())) else None

    if (result := stored()) is None:  # a prepared cache may be read-only
        with locked(path.with_suffix(".lock")):
            if (result := stored()) is None:
                write_bytes(path, (text := json.dumps(compute())).encode())
                result = json.loads(text)
    return result


def cached_pixels(
    name: str, key: object, shape: tuple[int, ...], decode: Callable[[], Iterable[np.ndarray]]
) -> Pixels:
    """For images that are at hand. `decode` yields them all in order, if need be."""
    path = cache_file(name, [key, shape], ".npy")
    return _cached(path, shape, lambda *_: with_progress(decode(), shape[0], "Storing images"))[0]


def cached_rows(
    name: str, key: object, shape: tuple[int, ...], decode: DecodeRows
) -> tuple[Pixels, Notes]:
    """For images that take time. `decode` yields the rows asked for, less any that are bad."""
    path, step = cache_file(name, [key, shape], ".npy"), shape[0] // SAMPLE
    if not _sampling.get() or step < 2 or path.exists():
        return _cached(path, shape, decode)
    sample, path = range(0, SAMPLE * step, step), path.with_stem(f"{path.stem}-sample")
    return _cached(path, (SAMPLE, *shape[1:]), lambda _, notes: decode(sample, notes))


def _cached(path: Path, shape: tuple[int, ...], decode: DecodeRows) -> tuple[Pixels, Notes]:
    def fill() -> Notes:
        require_space(math.prod(shape), f"Decoding {shape[0]:,} images")
        notes: Notes = {}
        _write(path, shape, decode(range(shape[0]), notes))
        return notes | {"sha256": checksum(path)}

    # The whole file is read every time, as a failing disk changes neither size nor date.
    notes = remembered(path.with_suffix(".notes"), fill, lambda n: n["sha256"] == checksum(path))
    return Pixels(path, notes["sha256"]), notes


def _write(path: Path, shape: tuple[int, ...], images: Iterable[np.ndarray]) -> None:
    """Not through a memory map, which a full disk ends with SIGBUS instead of an error."""
    partial, header = path.with_suffix(PARTIAL), {"descr": "|u1", "fortran_order": False}
    try:
        with partial.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header | {"shape": shape})
            checked = (each.astype(np.uint8, casting="no").reshape(shape[1:]) for each in images)
            rows = sum(file.write(each.tobytes()) for each in checked) // math.prod(shape[1:])
            file.seek(0)  # NumPy pads a header, so that its first length can change in place
            np.lib.format.write_array_header_1_0(file, header | {"shape": (rows, *shape[1:])})
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def checksum(path: Path) -> str:
    """Of a pixel file's shape and values."""
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        shape, transposed, kind = np.lib.format.read_array_header_1_0(file)
        digest = hashlib.file_digest(file, lambda: hashlib.sha256(repr(shape).encode()))
    return "" if transposed or kind != np.uint8 else digest.hexdigest()
