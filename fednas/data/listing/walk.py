"""The files below a folder, less those that are hidden or that `dataset.ignore` leaves out."""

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


def _as_list(given: Any) -> Any:
    return () if given is None else given if isinstance(given, list | tuple) else [given]


# A setting that takes one text, or a list of them.
Texts = Annotated[
    tuple[Annotated[str, StringConstraints(min_length=1)], ...], BeforeValidator(_as_list)
]


def walk(folder: Path, strict: bool = True, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Links are followed, unless they lead in a circle.

    A folder that may not be read is an error, or is passed over if not `strict`.
    """
    if (real := folder.resolve()) in above or not (strict or os.access(folder, os.R_OK)):
        return
    with os.scandir(folder) as found:
        items = sorted(found, key=lambda item: item.name)
    for item in items:
        if is_hidden(item.name):
            continue
        if item.is_dir():
            yield from walk(folder / item.name, strict, above | {real})
        else:
            yield folder / item.name


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in HIDDEN


def not_ignored(files: Sequence[Path], root: Path, patterns: Sequence[str]) -> Sequence[int]:
    """Their positions. The folders above `root` are no part of a match."""
    if not patterns:
        return range(len(files))
    ignored = matcher(patterns)
    below = (file.relative_to(root) if file.is_relative_to(root) else file for file in files)
    kept = [position for position, path in enumerate(below) if not ignored(path.parts)]
    log.info("dataset.ignore leaves out %s of %s files.", len(files) - len(kept), len(files))
    return kept


def matcher(patterns: Iterable[str]) -> Callable[[Sequence[str]], bool]:
    """Tells whether a pattern fits any run of a path's parts, in any letter case."""
    runs = [re.split(r"[/\\]+", pattern.casefold()) for pattern in patterns]
    runs = [[part for part in run if part not in ("", ".", "**")] or ["*"] for run in runs]

    def matches(parts: Sequence[str]) -> bool:
        return any(
            all(map(_fits, parts[start:], run))
            for run in runs
            for start in range(len(parts) - len(run) + 1)
        )

    return matches


def _fits(name: str, pattern: str) -> bool:
    return name.casefold() == pattern or fnmatchcase(name.casefold(), pattern)
