"""Works out what each level of an image's folders stands for: its split, site, class or group.

A layout, such as "site/class", names those levels, and each of its words is a "role". A group is a
set of images, such as a patient's, that must stay in one split. `names` are the folders of one
image, from the outermost. An `Entry` is one file with its label, site (`client`), group and split.
"""

import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

from fednas.data.faults import format_lines
from fednas.data.labels.annotations import SPLIT_NAMES, Entry
from fednas.errors import FedNASError

LAYOUTS = "Use class/image or site/class/image, alone or inside train/, val/ and test/."
SETTINGS = (
    "dataset.layout says what the levels are, such as class, class/group or any/site/class, and "
    "dataset.ignore=[NAME] leaves a folder out."
)
# Folders with these names only contain images, and say nothing about them.
CONTAINERS = frozenset({"images", "image", "imgs", "img", "jpegimages"})
ROLES = ("site", "class", "group")


def _validate_layout(layout: str) -> str:
    """Validate `dataset.layout`: it must name the class, and may name a site, a group and "any"."""
    levels = Counter(layout.split("/"))
    known = levels.keys() <= {*ROLES, "any"} and all(levels[role] <= 1 for role in ROLES)
    if not (known and levels["class"]):
        raise ValueError(
            "should name the levels of folders, such as site/class: class, and perhaps site, "
            "group and any. Folders that name a split are found without it"
        )
    return layout


Layout = Annotated[str, AfterValidator(_validate_layout)]


class _Reading(NamedTuple):
    """What one image's folders were taken to mean."""

    split: str  # "train", "val", "test", or "" if no folder names one
    levels: dict[str, str] | None  # each role's folder name; None if the folders fit no layout


class _Structure(NamedTuple):
    """Which optional levels an image's folders have. All images must agree on it."""

    has_split: bool
    has_site: bool


def read_layout(
    root: Path, files: Sequence[Path], layout: str | None, skip_containers: bool
) -> list[Entry]:
    """Label each file by its folders, or raise an error if some files do not fit the layout.

    Args:
        root: The dataset's folder.
        files: The images below it.
        layout: The user's `dataset.layout`, or None to guess it.
        skip_containers: Whether a guess reads class/images/ as class/.
    """
    folders = [[_as_text(name) for name in file.relative_to(root).parts[:-1]] for file in files]
    if layout:
        readings = [_apply_layout(names, layout.split("/")) for names in folders]
    else:
        if all(names and names[-1].lower() in SPLIT_NAMES for names in folders):
            raise FedNASError(
                f"The folders in {root} name splits, but no classes. {LAYOUTS} {SETTINGS}"
            )
        if skip_containers:
            folders = _drop_containers(folders)
        readings = [_guess_levels(names) for names in folders]

    misfits = [str(files[position]) for position in _find_misfits(readings)]
    if misfits:
        the_layout = f"the layout {layout}" if layout else "the layout"
        raise FedNASError(
            f"{len(misfits):,} of the {len(files):,} images in {root} do not fit {the_layout}:\n"
            f"{format_lines(misfits, '  ')}\n{LAYOUTS} {SETTINGS}"
        )
    return [_make_entry(file, reading) for file, reading in zip(files, readings, strict=True)]


def _find_misfits(readings: Sequence[_Reading]) -> list[int]:
    """List the positions of images whose folders differ in structure from most training ones."""
    structures = [
        _Structure(bool(reading.split), "site" in reading.levels) if reading.levels else None
        for reading in readings
    ]
    train_counts = Counter(
        structure
        for reading, structure in zip(readings, structures, strict=True)
        if structure and reading.split in ("", "train")
    )
    usual = train_counts.most_common(1)[0][0] if train_counts else _Structure(True, True)
    misfits = []
    for position, (reading, structure) in enumerate(zip(readings, structures, strict=True)):
        # Held-out images need no site.
        is_held_out = usual.has_split and structure is not None and reading.split in ("val", "test")
        if structure != usual and not is_held_out:
            misfits.append(position)
    return misfits


def describe_reading(root: Path, entry: Entry) -> str:
    """Write a sentence on how the folders of one image below `root` were interpreted."""
    levels = {
        "split": entry.split,
        "site": entry.client,
        "class": entry.label,
        "group": entry.group,
    }
    roles = ", ".join(f"{role} {name!r}" for role, name in levels.items() if name)
    return f"The folders {entry.source.parent.relative_to(root).as_posix()!r} were read as {roles}."


def _make_entry(file: Path, reading: _Reading) -> Entry:
    """Make a file's entry from what its folders were taken to mean."""
    site, label, group = ((reading.levels or {}).get(role, "") for role in ROLES)
    return Entry(file, label, site, group, reading.split)


def _guess_levels(names: list[str]) -> _Reading:
    """Interpret one image's folders as class or site/class, with a split at any outer level."""
    # The last folder is always the class, which may well be "train".
    outer = [name for name in names[:-1] if name.lower() not in SPLIT_NAMES]
    splits = [SPLIT_NAMES[name.lower()] for name in names[:-1] if name.lower() in SPLIT_NAMES]
    if not names or len(outer) > 1 or len(set(splits)) > 1:
        return _Reading("", None)
    levels = dict(zip(("class", "site"), (names[-1], *outer), strict=False))
    return _Reading(splits[0] if splits else "", levels)


def _drop_containers(folders: list[list[str]]) -> list[list[str]]:
    """Drop a last folder such as images/ from each path, if all training images lie in one.

    Args:
        folders: For each image, the names of its folders.
    """

    def ends_in_container(names: list[str]) -> bool:
        """Tell whether the last folder is a container, with a possible class above it."""
        named = any(name.lower() not in SPLIT_NAMES for name in names[:-1])
        return named and names[-1].lower() in CONTAINERS

    if all(
        ends_in_container(names) for names in folders if _guess_levels(names).split in ("", "train")
    ):
        return [names[:-1] if ends_in_container(names) else names for names in folders]
    return folders


def _apply_layout(names: list[str], roles: list[str]) -> _Reading:
    """Interpret one image's folders by the user's layout, ignoring any below its last level.

    Args:
        names: The image's folders. The first that names a split is taken for the split.
        roles: The layout's levels, such as ["site", "class"].
    """
    split_folder = next((name for name in names if name.lower() in SPLIT_NAMES), "")
    split = SPLIT_NAMES.get(split_folder.lower(), "")
    others = list(names)
    if split_folder:
        others.remove(split_folder)
    if len(others) == len(roles) - 1 and split in ("val", "test") and "site" in roles:
        roles = [role for role in roles if role != "site"]  # held-out images need no site
    elif len(others) < len(roles):  # a class or a site may well be called "train"
        split = ""
        others = names
    if len(others) < len(roles):
        return _Reading(split, None)
    return _Reading(split, dict(zip(roles, others, strict=False)))


def _as_text(name: str) -> str:
    """Turn a folder's name into valid, NFC-normalised text.

    macOS stores accents apart from their letters, and a name on Linux may be any bytes.
    """
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))
