"""The user's images, with their classes, and perhaps sites and splits, as folder names."""

import logging
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from fednas.data.annotations import SPLIT_NAMES
from fednas.data.faults import listed
from fednas.data.files.decode import DICOM_ADVICE, SUFFIXES, is_dicom
from fednas.data.own import Entry, OwnImages
from fednas.errors import FedNASError

# What systems leave in folders, and hide by other means than a leading dot.
HIDDEN = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "icon\r"})
LAYOUTS = "Use class/image or site/class/image, alone or inside train/, val/ and test/."

log = logging.getLogger(__name__)


class Folder(OwnImages):
    def entries(self) -> list[Entry]:
        root = self.existing_root()
        if not root.is_dir():
            raise FedNASError(
                f"dataset=folder needs a folder, and {root} is a file. "
                "For a CSV file, use dataset=table; an archive must be unpacked."
            )
        entries = _entries(root, _image_files(root))
        log.info(
            "Folders cannot say which images belong to one group, such as a patient, so a group "
            "may be both trained and tested on. dataset=table with a group column prevents that."
        )
        _warn_if_no_class_is_shared(entries)
        return entries


def _image_files(root: Path) -> list[Path]:
    images: list[Path] = []
    others: dict[str, list[Path]] = defaultdict(list)
    for file in _walk(root):
        suffix = file.suffix.lower()
        (images if suffix in SUFFIXES else others[suffix or "without extension"]).append(file)
    skipped = ", ".join(f"{len(files):,} {suffix}" for suffix, files in sorted(others.items()))
    if skipped:
        dicom = any(files[0].is_file() and is_dicom(files[0]) for files in others.values())
        skipped = f"Skipped files that are not readable images: {skipped}."
        skipped += f" {DICOM_ADVICE}" if dicom else ""
    if not images:
        raise FedNASError(f"{root} holds no images. {skipped or LAYOUTS}")
    if skipped:
        log.warning("%s", skipped)
    return images


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file that is not hidden. Links are followed, unless they lead in a circle."""
    if (real := folder.resolve()) in above:
        return
    with os.scandir(folder) as found:
        items = sorted(found, key=lambda item: item.name)
    for item in items:
        if item.name.startswith(".") or item.name.lower() in HIDDEN:
            continue
        if item.is_dir():
            yield from _walk(folder / item.name, above | {real})
        else:
            yield folder / item.name


def _entries(root: Path, files: list[Path]) -> list[Entry]:
    entries, shapes = [], []
    for file in files:
        names = [_as_text(name) for name in file.relative_to(root).parts[:-1]]
        # The last folder is always the class, which may well be "train".
        outer = [name for name in names[:-1] if name.lower() not in SPLIT_NAMES]
        splits = [SPLIT_NAMES[name.lower()] for name in names[:-1] if name.lower() in SPLIT_NAMES]
        fits = names and len(outer) <= 1 and len(set(splits)) <= 1
        label, split = names[-1] if names else "", splits[0] if splits else ""
        entries.append(Entry(file, label, client="".join(outer), split=split))
        shapes.append((bool(split), bool(outer)) if fits else None)

    if all(entry.label.lower() in SPLIT_NAMES for entry in entries):
        raise FedNASError(f"The folders in {root} name splits, but no classes. {LAYOUTS}")
    trained = (s for e, s in zip(entries, shapes, strict=True) if s and e.split in ("", "train"))
    usual = next(iter(Counter(trained).most_common(1)), ((True, True), 0))[0]
    strays = [
        str(entry.file)
        for entry, shape in zip(entries, shapes, strict=True)
        # Held-out images need no site.
        if shape != usual and not (usual[0] and shape and entry.split in ("val", "test"))
    ]
    if strays:
        raise FedNASError(
            f"{len(strays):,} of the {len(files):,} images in {root} do not fit the layout:\n"
            f"{listed(strays, '  ')}\n{LAYOUTS}"
        )
    return entries


def _as_text(name: str) -> str:
    """macOS spells accents apart from their letters, and a name on Linux may be any bytes."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _warn_if_no_class_is_shared(entries: list[Entry]) -> None:
    pairs = sorted({(entry.client, entry.label) for entry in entries if entry.client})
    if len({site for site, _ in pairs}) > 1 and len({label for _, label in pairs}) == len(pairs):
        log.warning(
            "%r was read as a site and %r as a class, but no two sites share a class. "
            "If the folders mean something else, such as class/patient, use dataset=table.",
            *pairs[0],
        )
