"""Tells the files that a report wrote in a folder from those that the user made or edited there."""

import hashlib
import json
from pathlib import Path

PAGE = "report.html"
FOLDERS = ("figures", "tables")
RECORD = ".report.json"  # the checksums of the files that reports wrote in this folder


def checksums(folder: Path) -> dict[str, str]:
    """Hash the files where a report keeps its own, and return the hashes by relative path.

    The page comes last, so that it is written last and marks the report as complete.
    """
    paths = [*folder.glob("tables/*"), *folder.glob("figures/*"), folder / PAGE]
    return {
        path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        for path in paths
        if path.is_file()
    }


def recorded_checksums(folder: Path) -> set[tuple[str, str]]:
    """Read the (path, checksum) pairs that earlier reports recorded. A lost record has none."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
        return {(name, digest) for name, digest in record["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def remove_unedited(folder: Path) -> None:
    """Delete the files that a report wrote in this folder, unless they were edited since."""
    for name, _ in recorded_checksums(folder) & checksums(folder).items():
        (folder / name).unlink()
