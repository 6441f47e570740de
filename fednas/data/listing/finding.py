"""From a path or an id, as a table has it, to the file."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from fednas.data.faults import listed
from fednas.data.files import dicom
from fednas.data.files.decode import SUFFIXES
from fednas.data.listing.walk import matcher, walk
from fednas.errors import FedNASError


def locator(base: Path) -> Callable[[str], Path]:
    """Finds a path as Windows and macOS would, whatever its slashes, case and accents."""

    @cache
    def contents(folder: Path) -> dict[str, set[str]]:
        names: dict[str, set[str]] = {}
        try:
            for name in os.listdir(folder):
                names.setdefault(_plain(name), set()).add(name)
        except (OSError, ValueError):
            pass  # its images will be listed as missing
        return names

    def locate(written: str) -> Path:
        found = base
        for name in _parts(written):
            alike = contents(found).get(_plain(name), set())
            found /= next(iter(alike)) if len(alike) == 1 else name
        return found

    base = base.absolute()
    return locate


def find_files(
    written: Collection[str], base: Path, folders: Sequence[Path], ignore: Sequence[str]
) -> dict[str, Path]:
    """In `folders`, or else below `base`. What is not found keeps the path that it would have."""
    locate = locator(folders[0] if folders else base)
    files = {each: locate(each) for each in written}
    # With several folders, even a file that is in the first may have a namesake in another.
    sought = [
        each
        for each, file in files.items()
        if not os.path.isfile(file) or (len(folders) > 1 and not os.path.isabs(each))
    ]
    if not sought:
        return files
    taken = {files[each] for each in files.keys() - set(sought)}
    search = _searcher(folders or [base.absolute()], ignore, taken)
    several, elsewhere = [], []
    for each in sought:
        found = search(each)
        in_place = [
            file for file in found if _plain(str(file.with_suffix(""))) == _plain(str(files[each]))
        ]
        if len(folders) < 2:
            found = in_place or found
        if len(found) > 1:
            several.append(f"{each}: {' or '.join(map(str, found[:3]))}")
        elif found:
            files[each] = found[0]
            elsewhere += [] if in_place else [f"{each}: {found[0]}"]
    if several:
        raise FedNASError(
            f"{len(several):,} paths of the table fit several files:\n{listed(several, '  ')}"
            "\nName the right folders with dataset.images=[FOLDER,…], or leave the wrong files out "
            "with dataset.ignore=[PATTERN,…]."
        )
    # Where other paths are right as they stand, a namesake may be a mask or a backup.
    if 0 < len(elsewhere) < len(written) and not folders and _some_in_place(files, locate):
        raise FedNASError(
            f"{len(elsewhere):,} images are not where the table says, though files of their names "
            f"are:\n{listed(elsewhere, '  ')}\nIf those are the images, name all folders that hold "
            "some with dataset.images=[FOLDER,…]. If not, leave them out with dataset.ignore."
        )
    return files


def path_in_address(written: str) -> str:
    """Take the path out of a web address, such as Label Studio's /data/local-files/?d=a%5Cb.jpg."""
    if parameter := re.search(r"[?&]d=([^&]*)", written):
        return unquote(parameter[1])
    if address := re.match(r"[a-z0-9]+://[^/]*(/[^?#]*)", written, re.IGNORECASE):
        return unquote(address[1])
    return unquote(written)


def _some_in_place(files: dict[str, Path], locate: Callable[[str], Path]) -> bool:
    return any(
        os.path.isfile(file) and file.parent == locate(each).parent for each, file in files.items()
    )


def _searcher(
    folders: Sequence[Path], ignore: Sequence[str], taken: set[Path]
) -> Callable[[str], list[Path]]:
    """A file fits if its path ends as the written one does, or the other way round."""
    by_name: dict[str, list[tuple[Path, list[str]]]] = defaultdict(list)
    ignored = matcher(ignore)
    for folder in folders:
        for file in walk(folder, strict=False):
            parts = file.relative_to(folder).parts
            if file not in taken and not ignored(parts):
                for name in _names(file):
                    by_name[_plain(name)].append((file, list(map(_plain, parts[:-1]))))

    def search(written: str) -> list[Path]:
        *above, name = [_plain(part) for part in _parts(written) if part != ".."] or [""]
        fitting = (
            file
            for file, its in by_name.get(name, ())
            if all(a == b for a, b in zip(reversed(above), reversed(its), strict=False))
        )
        return sorted(set(fitting))

    return search


def _names(file: Path) -> Iterator[str]:
    yield file.name
    if file.suffix.lower() in SUFFIXES | dicom.SUFFIXES:
        yield file.stem


def _parts(written: str) -> tuple[str, ...]:
    return Path(os.path.normpath(os.path.expanduser(written.replace("\\", "/")))).parts


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
