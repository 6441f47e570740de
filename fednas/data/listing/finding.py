"""Finds the image file that a path or an id in a user's table refers to.

A "written" path is the text of the table's cell. It may come from another system, lack its folders
or its extension, or differ in case. `ignore` holds the glob patterns of `dataset.ignore`.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from fednas.data.faults import format_lines
from fednas.data.files import dicom
from fednas.data.files.decode import SUFFIXES
from fednas.data.listing.walk import make_matcher, walk
from fednas.errors import FedNASError


def make_locator(base: Path) -> Callable[[str], Path]:
    """Return a function that resolves a written path from the folder `base`.

    As on Windows and macOS, the kind of slashes, the case and the Unicode form do not matter. A
    file that does not exist keeps its written name.
    """
    base = base.absolute()

    @cache
    def list_folder(folder: Path) -> dict[str, set[str]]:
        """Return the real names in a folder, by their case-folded form."""
        names: dict[str, set[str]] = {}
        try:
            for name in os.listdir(folder):
                names.setdefault(_fold_case(name), set()).add(name)
        except (OSError, ValueError):
            pass  # its images will be listed as missing
        return names

    def locate(written: str) -> Path:
        """Follow a written path from `base`, taking each part's real spelling if it has one."""
        path = base
        for name in _path_parts(written):
            spellings = list_folder(path).get(_fold_case(name), set())
            path /= next(iter(spellings)) if len(spellings) == 1 else name
        return path

    return locate


def find_files(
    written: Collection[str], base: Path, folders: Sequence[Path], ignore: Sequence[str]
) -> dict[str, Path]:
    """Find the file of each written path, searching by its name if it is not where it says.

    Args:
        written: The paths or ids in the table.
        base: The table's folder, which is used if there are no `folders`.
        folders: The folders of `dataset.images`.
        ignore: Patterns of files that a search must not find.

    Returns:
        The file of each written path. One that is not found keeps the path that it would have.
    """
    locate = make_locator(folders[0] if folders else base)
    files = {text: locate(text) for text in written}
    # With several folders, even a file that is in the first may have a namesake in another.
    to_search = [
        text
        for text, file in files.items()
        if not os.path.isfile(file) or (len(folders) > 1 and not os.path.isabs(text))
    ]
    if not to_search:
        return files
    taken = {files[text] for text in files.keys() - set(to_search)}
    search = _make_searcher(folders or [base.absolute()], ignore, taken)
    ambiguous = []
    elsewhere = []
    for text in to_search:
        matches = search(text)
        # These are where the table says, and only their extension was left out.
        expected = _fold_case(str(files[text]))
        in_place = [file for file in matches if _fold_case(str(file.with_suffix(""))) == expected]
        if in_place and len(folders) < 2:
            matches = in_place
        if len(matches) > 1:
            ambiguous.append(f"{text}: {' or '.join(map(str, matches[:3]))}")
        elif matches:
            files[text] = matches[0]
            if not in_place:
                elsewhere.append(f"{text}: {matches[0]}")
    if ambiguous:
        raise FedNASError(
            f"{len(ambiguous):,} paths of the table fit several files:\n"
            f"{format_lines(ambiguous, '  ')}\nName the right folders with "
            "dataset.images=[FOLDER,…], or leave the wrong files out with "
            "dataset.ignore=[PATTERN,…]."
        )
    # Where other paths are right as they stand, a namesake may be a mask or a backup.
    if 0 < len(elsewhere) < len(written) and not folders and _any_found_as_written(files, locate):
        raise FedNASError(
            f"{len(elsewhere):,} images are not where the table says, though files of their names "
            f"are:\n{format_lines(elsewhere, '  ')}\nIf those are the images, name all folders "
            "that hold some with dataset.images=[FOLDER,…]. If not, leave them out with "
            "dataset.ignore."
        )
    return files


def path_in_address(written: str) -> str:
    """Take the path out of a web address, such as Label Studio's /data/local-files/?d=a%5Cb.jpg."""
    if parameter := re.search(r"[?&]d=([^&]*)", written):
        return unquote(parameter[1])
    if address := re.match(r"[a-z0-9]+://[^/]*(/[^?#]*)", written, re.IGNORECASE):
        return unquote(address[1])
    return unquote(written)


def _any_found_as_written(files: dict[str, Path], locate: Callable[[str], Path]) -> bool:
    """Tell whether any image was found in the very folder that its written path names.

    Args:
        files: The file that was found for each written path.
        locate: Resolves a written path without searching.
    """
    return any(
        os.path.isfile(file) and file.parent == locate(written).parent
        for written, file in files.items()
    )


def _make_searcher(
    folders: Sequence[Path], ignore: Sequence[str], taken: set[Path]
) -> Callable[[str], list[Path]]:
    """Index the files below the folders, and return a function that searches for a written path.

    A file matches if its path ends as the written one does, or the other way round.

    Args:
        folders: Where to search.
        ignore: Patterns of files to leave out.
        taken: Files to leave out because other rows of the table have them.
    """
    # By file name: each such file, with the names of its parent folders.
    by_name: dict[str, list[tuple[Path, list[str]]]] = defaultdict(list)
    ignored = make_matcher(ignore)
    for folder in folders:
        for file in walk(folder, strict=False):
            parts = file.relative_to(folder).parts
            if file not in taken and not ignored(parts):
                for name in _lookup_names(file):
                    by_name[_fold_case(name)].append((file, list(map(_fold_case, parts[:-1]))))

    def search(written: str) -> list[Path]:
        """List the files that match a written path, in sorted order."""
        parts = [_fold_case(part) for part in _path_parts(written) if part != ".."]
        if not parts:
            return []
        *written_parents, name = parts
        matches = set()
        for file, parents in by_name.get(name, ()):
            innermost_first = zip(reversed(written_parents), reversed(parents), strict=False)
            if all(expected == actual for expected, actual in innermost_first):
                matches.add(file)
        return sorted(matches)

    return search


def _lookup_names(file: Path) -> Iterator[str]:
    """Yield the names by which a table may refer to a file: in full, and an image's stem too."""
    yield file.name
    if file.suffix.lower() in SUFFIXES | dicom.SUFFIXES:
        yield file.stem


def _path_parts(written: str) -> tuple[str, ...]:
    """Split a written path into its parts, accepting backslashes and expanding a leading ~."""
    return Path(os.path.normpath(os.path.expanduser(written.replace("\\", "/")))).parts


def _fold_case(name: str) -> str:
    """Normalise a name's case and Unicode form, for comparing file names."""
    return unicodedata.normalize("NFC", name).casefold()
