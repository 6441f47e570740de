"""What each level of an image's folders stands for."""

import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

from fednas.data.faults import listed
from fednas.data.labels.annotations import SPLIT_NAMES, Entry
from fednas.errors import FedNASError

LAYOUTS = "Use class/image or site/class/image, alone or inside train/, val/ and test/."
SETTINGS = (
    "dataset.layout says what the levels are, such as class, class/group or any/site/class, and "
    "dataset.ignore=[NAME] leaves a folder out."
)
CONTAINERS = frozenset({"images", "image", "imgs", "img", "jpegimages"})  # say nothing of them
ROLES = ("site", "class", "group")


def _checked(layout: str) -> str:
    levels = Counter(layout.split("/"))
    known = levels.keys() <= {*ROLES, "any"} and all(levels[role] <= 1 for role in ROLES)
    if not (known and levels["class"]):
        raise ValueError(
            "should name the levels of folders, such as site/class: class, and perhaps site, "
            "group and any. Folders that name a split are found without it"
        )
    return layout


Layout = Annotated[str, AfterValidator(_checked)]


class _Place(NamedTuple):
    split: str
    levels: dict[str, str] | None  # by role; None if the folders fit no layout


def laid_out(
    root: Path, files: Sequence[Path], layout: str | None, skip_containers: bool
) -> list[Entry]:
    folders = [[_as_text(name) for name in file.relative_to(root).parts[:-1]] for file in files]
    if layout:
        places = [_as_told(names, layout.split("/")) for names in folders]
    else:
        places = list(map(_guessed, _without_containers(folders) if skip_containers else folders))
    entries = [_entry(file, place) for file, place in zip(files, places, strict=True)]
    if not layout and all(names and names[-1].lower() in SPLIT_NAMES for names in folders):
        raise FedNASError(
            f"The folders in {root} name splits, but no classes. {LAYOUTS} {SETTINGS}"
        )

    shapes = [(bool(split), "site" in levels) if levels else None for split, levels in places]
    trained = (s for e, s in zip(entries, shapes, strict=True) if s and e.split in ("", "train"))
    usual = next(iter(Counter(trained).most_common(1)), ((True, True), 0))[0]
    strays = [
        str(entry.source)
        for entry, shape in zip(entries, shapes, strict=True)
        # Held-out images need no site.
        if shape != usual and not (usual[0] and shape and entry.split in ("val", "test"))
    ]
    if strays:
        raise FedNASError(
            f"{len(strays):,} of the {len(files):,} images in {root} do not fit the layout"
            f"{f' {layout}' if layout else ''}:\n{listed(strays, '  ')}\n{LAYOUTS} {SETTINGS}"
        )
    return entries


def understood(root: Path, entry: Entry) -> str:
    """How the folders were read, by one example."""
    found = zip(
        ("split", *ROLES), (entry.split, entry.client, entry.label, entry.group), strict=True
    )
    roles = ", ".join(f"{role} {name!r}" for role, name in found if name)
    return f"The folders {entry.source.parent.relative_to(root).as_posix()!r} were read as {roles}."


def _entry(file: Path, place: _Place) -> Entry:
    site, label, group = ((place.levels or {}).get(role, "") for role in ROLES)
    return Entry(file, label, site, group, place.split)


def _guessed(names: list[str]) -> _Place:
    # The last folder is always the class, which may well be "train".
    outer = [name for name in names[:-1] if name.lower() not in SPLIT_NAMES]
    splits = [SPLIT_NAMES[name.lower()] for name in names[:-1] if name.lower() in SPLIT_NAMES]
    if not names or len(outer) > 1 or len(set(splits)) > 1:
        return _Place("", None)
    levels = dict(zip(("class", "site"), (names[-1], *outer), strict=False))
    return _Place(splits[0] if splits else "", levels)


def _without_containers(folders: list[list[str]]) -> list[list[str]]:
    """class/images/ is class/, if that is how all training images lie."""

    def contained(names: list[str]) -> bool:
        named = any(name.lower() not in SPLIT_NAMES for name in names[:-1])
        return named and names[-1].lower() in CONTAINERS

    if all(contained(names) for names in folders if _guessed(names).split in ("", "train")):
        return [names[:-1] if contained(names) else names for names in folders]
    return folders


def _as_told(names: list[str], roles: list[str]) -> _Place:
    """Folders below the last level are passed over."""
    marker = next((name for name in names if name.lower() in SPLIT_NAMES), "")
    split, rest = SPLIT_NAMES.get(marker.lower(), ""), list(names)
    if marker:
        rest.remove(marker)
    if len(rest) == len(roles) - 1 and split in ("val", "test") and "site" in roles:
        roles = [role for role in roles if role != "site"]
    elif len(rest) < len(roles):  # a class or a site may well be called "train"
        split, rest = "", names
    return _Place(split, dict(zip(roles, rest, strict=False)) if len(rest) >= len(roles) else None)


def _as_text(name: str) -> str:
    """macOS spells accents apart from their letters, and a name on Linux may be any bytes."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))
