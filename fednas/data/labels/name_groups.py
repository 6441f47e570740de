"""Finds groups of images in their files' names.

A group is a set of images that must stay in one split: those of one patient or one video, or the
augmented copies of one source. Functions return a group name for each file, with "" for none. A
"stem" is a file's name without its extension.
"""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Annotated

import numpy as np
from pydantic import AfterValidator

from fednas.data.faults import format_lines
from fednas.data.images import positions_by_name
from fednas.errors import FedNASError

AUTO = "auto"
# With fewer name prefixes than this in a class, they name cameras, batches or breeds.
MANY_GROUPS = 5
# If this share of the names recurs in other folders, each folder numbers its own files.
RECURRING_SHARE = 0.1
# Training images that join their held-out groups may enlarge the held-out splits by this share.
MOVABLE_SHARE = 0.1
EXTENSION = re.compile(r"(_[a-z]+\.rf\.\w+)?\.[a-z]\w{0,4}$", re.IGNORECASE)  # with Roboflow's hash
SEPARATED_LAST_PART = re.compile(r"[ _.(-]+[^ _.(-]+$")
LAST_NUMBER = re.compile(r"(?<=[^0-9])[0-9]+$")
HASH = re.compile(r"[0-9a-f]{8,}", re.IGNORECASE)
FIRST_WORD = re.compile(r"^[^\W\d_]+[ _.-]+")


def _require_regex(pattern: str) -> str:
    """Validate `dataset.group`: return the pattern unchanged if it is a regular expression."""
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"should be auto, null or a regular expression ({error})") from None
    return pattern


GroupSetting = Annotated[str, AfterValidator(_require_regex)] | None


def groups_by_pattern(paths: Sequence[str], pattern: str) -> np.ndarray:
    """Take each file's group from its name: what the pattern captures, or else what it matches."""
    search = re.compile(pattern).search
    matches = [search(PurePosixPath(path).name) for path in paths]
    groups = ["-".join(filter(None, match.groups() or [match[0]])) for match in matches if match]
    if len(groups) < len(paths):
        unmatched = [path for path, match in zip(paths, matches, strict=True) if not match]
        raise FedNASError(
            f"dataset.group does not fit the names of {len(unmatched):,} of the {len(paths):,} "
            f"files:\n{format_lines(unmatched, '  ')}\nCorrect it, or end it with |$ if these have "
            "no group."
        )
    if not any(groups):
        raise FedNASError("dataset.group captures nothing from any file's name. Correct it.")
    return np.array(groups, dtype=object)


def name_scopes(owners: np.ndarray | None, count: int) -> np.ndarray:
    """Return for each image the site within which its file name is compared with others.

    Each site goes by its own files, as a real one must. But a held-out image that has no site may
    come from any, and then all images get the one scope "".

    Args:
        owners: Each image's site name or "", or None if the data names no sites.
        count: The number of images.
    """
    return np.full(count, "", dtype=object) if owners is None or not all(owners) else owners


def guess_groups(paths: Sequence[str], labels: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Group the files of one site whose names differ only in their last part.

    Args:
        paths: The files, with forward slashes.
        labels: Their classes.
        splits: Their declared splits. If many groups span several, the data is refused.

    Returns:
        A group's name for each file, or "" for one that is alone.
    """
    files = np.array([PurePosixPath(path) for path in paths], dtype=object)
    held_out = splits != "train"
    recurring = _recurs_elsewhere([file.name for file in files], splits.tolist())
    if not held_out.any() or recurring[held_out].mean() < RECURRING_SHARE:
        groups = _group_by_stem(files, labels)
        _refuse_many_across_splits(groups, splits)
        return groups
    # Each split numbers its own files, so only names within one say anything.
    groups = np.full(len(files), "", dtype=object)
    for split, rows in positions_by_name(splits).items():
        names = _group_by_stem(files[rows], labels[rows])
        groups[rows] = np.where(names == "", "", f"{split}/" + names)
    return groups


def _group_by_stem(files: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Group files by the common beginning of their stems, where that seems to name a source.

    Args:
        files: The files, as `PurePosixPath`s.
        labels: Their class numbers.
    """
    folders = [file.parent.name for file in files]
    stems = [EXTENSION.sub("", file.name) for file in files]
    prefixes = [""] * len(files)
    if _recurs_elsewhere(stems, folders).mean() >= RECURRING_SHARE:
        prefixes = [f"{folder}/" for folder in folders]  # each folder numbers its own files

    prefixed_stems = list(zip(prefixes, stems, strict=True))
    present = set(prefixed_stems)
    originals = [_original_stem(prefix, stem, present) for prefix, stem in prefixed_stems]
    groups = np.full(len(files), "", dtype=object)
    # The coarsest grouping goes first. Where IMG_7 is no part of a group IMG, it still shares one
    # with IMG_7_flipped.
    for keys in ([_without_last_part(stem) for stem in originals], originals, stems):
        names = [prefix + key for prefix, key in zip(prefixes, keys, strict=True)]
        candidates = np.array(names, dtype=object)
        accepted = (groups == "") & _is_real_group(candidates, files, labels)
        groups[accepted] = candidates[accepted]
    return groups


def _recurs_elsewhere(names: Sequence[str], places: Sequence[str]) -> np.ndarray:
    """Tell for each file's name whether it also occurs in another place: a folder or a split.

    Args:
        names: Each file's name.
        places: Each file's folder or split.
    """
    places_of = Counter(name for name, _ in set(zip(names, places, strict=True)))
    return np.array([places_of[name] > 1 for name in names])


def _without_last_part(stem: str) -> str:
    """Cut the last word or number off a stem, so that CNV-1016-2 gives CNV-1016.

    A hash, or a stem with only one part, stays whole.
    """
    if HASH.fullmatch(stem):
        return stem
    part = SEPARATED_LAST_PART.search(stem) or LAST_NUMBER.search(stem)
    return stem[: part.start()] if part and part.start() else stem


def _original_stem(prefix: str, stem: str, present: set[tuple[str, str]]) -> str:
    """Trace a stem such as 7_flipped or flipped_7 back to its original 7, if that file exists.

    Args:
        prefix: The file's folder, if stems are compared only within folders, and otherwise "".
        stem: The file's stem, which is returned if it has no original.
        present: The prefix and stem of every file.
    """
    for shorter in (_without_last_part(stem), FIRST_WORD.sub("", stem)):
        if shorter != stem and (prefix, shorter) in present:
            return _original_stem(prefix, shorter, present)
    return stem


def _is_real_group(candidates: np.ndarray, files: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Tell for each file whether its candidate group is one source, such as a patient.

    A candidate is rejected if it has only one file, or if it seems to name a class or a camera.

    Args:
        candidates: Each file's candidate group name, which is a part of its stem.
        files: The files, as `PurePosixPath`s.
        labels: Their class numbers.
    """
    # Files of the very same name, in several folders, count as one.
    members = {(group, file.name) for group, file in zip(candidates, files, strict=True)}
    group_sizes = Counter(group for group, _ in members)
    rows_by_class = positions_by_name(labels).values()
    counts_by_class = [Counter(candidates[rows].tolist()) for rows in rows_by_class]
    groups_per_class = [sum(count > 1 for count in counts.values()) for counts in counts_by_class]
    # Where most classes have many patients, the few of a rare class are patients too.
    classes_with_many = sum(count >= MANY_GROUPS for count in groups_per_class)
    is_convention = 2 * classes_with_many >= len(groups_per_class)

    is_real = np.zeros(len(candidates), dtype=bool)
    for rows, counts in zip(rows_by_class, counts_by_class, strict=True):
        if is_convention or len(counts) >= MANY_GROUPS:
            for row, group in zip(rows, candidates[rows], strict=True):
                # A word that most of a class begins with names the class or the camera.
                is_common_word = 2 * counts[group] > len(rows) and not re.search("[0-9]", group)
                is_real[row] = group_sizes[group] > 1 and not is_common_word
    return is_real


def _refuse_many_across_splits(groups: np.ndarray, splits: np.ndarray) -> None:
    """Raise an error if many training images share a guessed group with held-out ones.

    A few such images are moved to their group's split later. Moving many would replace the splits
    that the user chose.

    Args:
        groups: Each file's guessed group name, or "".
        splits: Each file's split name.
    """
    problems = []
    affected_rows = []
    for group, rows in positions_by_name(groups).items():
        spanned = sorted(set(splits[rows]))
        if group and len(spanned) > 1:
            problems.append(f"{group}… is in {' and '.join(spanned)}")
            affected_rows += rows.tolist()
    to_move = np.count_nonzero(splits[affected_rows] == "train")
    if to_move > MOVABLE_SHARE * np.count_nonzero(splits != "train"):
        raise FedNASError(
            "Files whose names differ only in their last part seem to show one patient or source, "
            f"and must be in one split, but:\n{format_lines(problems, '  ')}\nMove each group into "
            "one split. If the names mean no such thing, set dataset.group=null."
        )
