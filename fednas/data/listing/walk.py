"""Lists the files below a folder, and matches paths against the patterns of `dataset.ignore`."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, StringConstraints

# What systems leave in folders, and hide by other means than a leading dot.
HIDDEN = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "icon\r"})

log = logging.getLogger(__name__)


def _as_list(value: Any) -> Any:
    """Let a list setting be given as one value or as null, by wrapping that in a sequence."""
    if value is None:
        return ()
    return value if isinstance(value, list | tuple) else [value]


# A setting that takes one text, or a list of them.
StringList = Annotated[
    tuple[Annotated[str, StringConstraints(min_length=1)], ...], BeforeValidator(_as_list)
]


def walk(
    folder: Path, strict: bool = True, ancestors: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """Yield every file below a folder that is not hidden, in sorted order, following links.

    Args:
        folder: Where to start.
        strict: Whether a folder that may not be read is an error. If not, it is skipped.
        ancestors: The real paths of the folders being walked, so that a circular link is skipped.
    """
    real = folder.resolve()
    if real in ancestors or not (strict or os.access(folder, os.R_OK)):
        return
    with os.scandir(folder) as scan:
        items = sorted(scan, key=lambda item: item.name)
    for item in items:
        if is_hidden(item.name):
            continue
        if item.is_dir():
            yield from walk(folder / item.name, strict, ancestors | {real})
        else:
            yield folder / item.name


def is_hidden(name: str) -> bool:
    """Tell whether a file or folder of this name is hidden, or a system file like Thumbs.db."""
    return name.startswith(".") or name.lower() in HIDDEN


def positions_not_ignored(
    files: Sequence[Path], root: Path, patterns: Sequence[str]
) -> Sequence[int]:
    """Return the positions of the files that match none of the glob patterns.

    Only the part of a path below `root` is matched.
    """
    if not patterns:
        return range(len(files))
    ignored = make_matcher(patterns)
    relative_paths = (
        file.relative_to(root) if file.is_relative_to(root) else file for file in files
    )
    kept = [position for position, path in enumerate(relative_paths) if not ignored(path.parts)]
    log.info("dataset.ignore leaves out %s of %s files.", len(files) - len(kept), len(files))
    return kept


def make_matcher(patterns: Iterable[str]) -> Callable[[Sequence[str]], bool]:
    """Return a function that tells whether any glob pattern matches a path, given as its parts.

    A pattern may match any consecutive parts of the path, in any letter case.
    """
    split_patterns = [_split_pattern(pattern) for pattern in patterns]

    def matches(parts: Sequence[str]) -> bool:
        """Tell whether any pattern matches consecutive parts of this path."""
        return any(
            all(map(_part_matches, parts[start:], pattern_parts))
            for pattern_parts in split_patterns
            for start in range(len(parts) - len(pattern_parts) + 1)
        )

    return matches


def _split_pattern(pattern: str) -> list[str]:
    """Split a glob pattern into lower-case parts. "**" is dropped, as any depth matches anyway."""
    parts = re.split(r"[/\\]+", pattern.casefold())
    return [part for part in parts if part not in ("", ".", "**")] or ["*"]


def _part_matches(name: str, pattern: str) -> bool:
    """Tell whether one file or folder name equals or matches a lower-case glob, in any case."""
    return name.casefold() == pattern or fnmatchcase(name.casefold(), pattern)
