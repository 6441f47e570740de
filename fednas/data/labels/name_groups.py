"""Groups that only the files' names tell: a patient, a video, or the source of augmented copies."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Annotated

import numpy as np
from pydantic import AfterValidator

from fednas.data.faults import listed
from fednas.data.images import positions_by_name
from fednas.errors import FedNASError

AUTO = "auto"
MANY_GROUPS = 5  # in a class. Fewer beginnings of names are those of cameras, batches or breeds
RECURRING_SHARE = 0.1  # of the names, from which folders count as numbering their files alone
MOVABLE_SHARE = 0.1  # of the held-out images: so many training images may join their groups
EXTENSION = re.compile(r"(_[a-z]+\.rf\.\w+)?\.[a-z]\w{0,4}$", re.IGNORECASE)  # with Roboflow's hash
SEPARATED_LAST_PART = re.compile(r"[ _.(-]+[^ _.(-]+$")
LAST_NUMBER = re.compile(r"(?<=[^0-9])[0-9]+$")
HASH = re.compile(r"[0-9a-f]{8,}", re.IGNORECASE)
FIRST_WORD = re.compile(r"^[^\W\d_]+[ _.-]+")


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"should be auto, null or a regular expression ({error})") from None
    return pattern


GroupSetting = Annotated[str, AfterValidator(_compiles)] | None


def groups_by_pattern(paths: Sequence[str], pattern: str) -> np.ndarray:
    """Take each file's group from its name: what the pattern captures, or else what it matches."""
    search = re.compile(pattern).search
    matches = [search(PurePosixPath(path).name) for path in paths]
    groups = ["-".join(filter(None, match.groups() or [match[0]])) for match in matches if match]
    if len(groups) < len(paths):
        misfits = [path for path, match in zip(paths, matches, strict=True) if not match]
        raise FedNASError(
            f"dataset.group does not fit the names of {len(misfits):,} of the {len(paths):,} files:"
            f"\n{listed(misfits, '  ')}\nCorrect it, or end it with |$ if these have no group."
        )
    if not any(groups):
        raise FedNASError("dataset.group captures nothing from any file's name. Correct it.")
    return np.array(groups, dtype=object)


def naming_sites(owners: np.ndarray | None, count: int) -> np.ndarray:
    """Tell for each of `count` images the site within which its name counts, or "" for all.

    Each site goes by its own files, as a real one must. But a held-out image that has no site may
    come from any.
    """
    return np.full(count, "", dtype=object) if owners is None or not all(owners) else owners


def guessed_groups(paths: Sequence[str], labels: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Group the files of one site whose names differ only in their last part.

    Args:
        paths: The files, with forward slashes.
        labels: Their classes.
        splits: Their declared splits. Groups that tear these apart are refused.

    Returns:
        A group's name for each file, or "" for one that is alone.
    """
    files = np.array([PurePosixPath(path) for path in paths], dtype=object)
    held_out = splits != "train"
    recurring = _recurring([file.name for file in files], splits.tolist())
    if not held_out.any() or recurring[held_out].mean() < RECURRING_SHARE:
        groups = _by_name(files, labels)
        _refuse_torn(groups, splits)
        return groups
    # Each split numbers its own files, so only names within one say anything.
    groups = np.full(len(files), "", dtype=object)
    for split, rows in positions_by_name(splits).items():
        names = _by_name(files[rows], labels[rows])
        groups[rows] = np.where(names == "", "", f"{split}/" + names)
    return groups


def _by_name(files: np.ndarray, labels: np.ndarray) -> np.ndarray:
    folders = [file.parent.name for file in files]
    stems = [EXTENSION.sub("", file.name) for file in files]
    prefixes = [""] * len(files)
    if _recurring(stems, folders).mean() >= RECURRING_SHARE:  # each folder numbers its own files
        prefixes = [f"{folder}/" for folder in folders]

    present = set(zip(prefixes, stems, strict=True))
    originals = [_original(*name, present) for name in zip(prefixes, stems, strict=True)]
    groups = np.full(len(files), "", dtype=object)
    # Where IMG_7 is no part of a group IMG, it still shares one with IMG_7_flipped.
    for keys in ([_without_last_part(stem) for stem in originals], originals, stems):
        names = np.array([a + b for a, b in zip(prefixes, keys, strict=True)], dtype=object)
        chosen = (groups == "") & _name_sources(names, files, labels)
        groups[chosen] = names[chosen]
    return groups


def _recurring(names: Sequence[str], places: Sequence[str]) -> np.ndarray:
    """Tell for each name whether it occurs in another place too."""
    places_of = Counter(name for name, _ in set(zip(names, places, strict=True)))
    return np.array([places_of[name] > 1 for name in names])


def _without_last_part(stem: str) -> str:
    if HASH.fullmatch(stem):
        return stem
    part = SEPARATED_LAST_PART.search(stem) or LAST_NUMBER.search(stem)
    return stem[: part.start()] if part and part.start() else stem


def _original(prefix: str, stem: str, present: set[tuple[str, str]]) -> str:
    """7_flipped and flipped_7 are versions of 7, if there is such a file."""
    for shorter in (_without_last_part(stem), FIRST_WORD.sub("", stem)):
        if shorter != stem and (prefix, shorter) in present:
            return _original(prefix, shorter, present)
    return stem


def _name_sources(names: np.ndarray, files: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Tell for each file whether it shares its name with others because they have one source."""
    # Files of the very same name, in several folders, count as one.
    sizes = Counter(name for name, _ in {(a, b.name) for a, b in zip(names, files, strict=True)})
    classes = positions_by_name(labels).values()
    counts_by_class = [Counter(names[rows].tolist()) for rows in classes]
    shared = [sum(count > 1 for count in counts.values()) for counts in counts_by_class]
    # Where most classes have many patients, the few of a rare class are patients too.
    is_convention = 2 * sum(count >= MANY_GROUPS for count in shared) >= len(shared)

    is_source = np.zeros(len(names), dtype=bool)
    for rows, counts in zip(classes, counts_by_class, strict=True):
        if is_convention or len(counts) >= MANY_GROUPS:
            for row, name in zip(rows, names[rows], strict=True):
                # A word that most of a class begins with names the class or the camera.
                is_common_word = 2 * counts[name] > len(rows) and not re.search("[0-9]", name)
                is_source[row] = sizes[name] > 1 and not is_common_word
    return is_source


def _refuse_torn(groups: np.ndarray, splits: np.ndarray) -> None:
    """A few such groups are moved into one split later. Many would make other splits of them."""
    torn, rows_of_torn = [], []
    for group, rows in positions_by_name(groups).items():
        if group and len(spanned := sorted(set(splits[rows]))) > 1:
            torn.append(f"{group}… is in {' and '.join(spanned)}")
            rows_of_torn += rows.tolist()
    to_move = np.count_nonzero(splits[rows_of_torn] == "train")
    if to_move > MOVABLE_SHARE * np.count_nonzero(splits != "train"):
        raise FedNASError(
            "Files whose names differ only in their last part seem to show one patient or source, "
            f"and must be in one split, but:\n{listed(torn, '  ')}\nMove each group into one "
            "split. If the names mean no such thing, set dataset.group=null."
        )
