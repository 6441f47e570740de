"""Writing files so that a crash leaves the old one or the new one, never a part."""

import os
from contextlib import suppress
from pathlib import Path

from fednas.errors import FedNASError

PARTIAL = ".partial"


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
        (publish if durable else Path.replace)(partial, path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise cannot_write(path, error) from error


def publish(partial: Path, path: Path) -> None:
    """Give a finished file its name, once its content is on the disk."""
    with partial.open("r+b") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def cannot_write(path: Path, error: OSError) -> FedNASError:
    return FedNASError(
        f"Cannot write {path}: {error.strerror or error}. What was saved before is whole. "
        "Free some space, mend the permissions or close the file, then run the command again."
    )
