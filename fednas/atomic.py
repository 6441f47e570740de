"""Atomic file writes: a crash leaves the old file or the new one, never a part of one."""

import os
from contextlib import suppress
from pathlib import Path

from fednas.errors import FedNASError

PARTIAL = ".partial"  # the suffix of a file that is still being written


def write_bytes(path: Path, content: bytes, durable: bool = True, private: bool = False) -> None:
    """Write a file whole or not at all.

    Args:
        durable: Whether to wait until it is on the disk.
        private: Whether only its owner may read it.
    """
    partial = path.with_name(path.name + PARTIAL)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if private:
            partial.touch(0o600)
        partial.write_bytes(content)
        if durable:
            publish(partial, path)
        else:
            partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise cannot_write(path, error) from error


def publish(partial: Path, path: Path) -> None:
    """Flush the finished temporary file `partial` to the disk, and then rename it to `path`."""
    with partial.open("r+b") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def cannot_write(path: Path, error: OSError) -> FedNASError:
    """Return the error that tells the user why `path` could not be written, and what to do."""
    return FedNASError(
        f"Cannot write {path}: {error.strerror or error}. What was saved before is intact. "
        "Free some space, fix the permissions or close the file, then run the command again."
    )
