"""Images are decoded once, into a file that every process then maps into memory."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from fednas.data.images import Pixels

FORMAT = 1


def cache_folder() -> Path:
    return Path(os.environ.get("FEDNAS_CACHE") or user_cache_path("fednas")).expanduser().absolute()


def file_stamps(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """A cache key that changes when any of these files does."""
    stats = ((path, path.stat()) for path in paths)
    return [(os.path.abspath(path), stat.st_size, stat.st_mtime_ns) for path, stat in stats]


def cached_pixels(
    name: str, key: object, shape: tuple[int, ...], decode: Callable[[], Iterable[np.ndarray]]
) -> Pixels:
    """The pixels for that JSON-able key. `decode` yields the images in order, if need be."""
    tag = hashlib.sha256(json.dumps([FORMAT, key, shape]).encode()).hexdigest()[:20]
    path = cache_folder() / f"{name}-{tag}.npy"
    checksum = path.with_suffix(".sha256")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not _is_whole(path, checksum, shape):
            partial = path.with_suffix(".partial")
            try:
                checksum.write_text(_write(partial, shape, decode()), encoding="ascii")
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        return Pixels(path, checksum.read_text(encoding="ascii"))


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
