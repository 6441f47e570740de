"""What the readers of the user's own images share. Each has only to list them."""

import filecmp
import logging
import re
import unicodedata
import zlib
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fednas.data.annotations import Annotations
from fednas.data.faults import listed
from fednas.data.files.image_files import FileReader
from fednas.data.images import ImageSet, Pixels, positions_by_name
from fednas.errors import FedNASError

log = logging.getLogger(__name__)


class Entry(NamedTuple):
    """One image. What is not known of it is empty."""

    file: Path
    label: str
    client: str = ""
    group: str = ""
    split: str = ""


class OwnImages(FileReader):
    @abstractmethod
    def entries(self) -> list[Entry]: ...

    def read(self) -> ImageSet:
        # In one order, so that neither the file system nor a sorted spreadsheet changes a run.
        entries = sorted(self.entries(), key=lambda entry: entry.file.as_posix())
        files, labels, clients, groups, splits = zip(*entries, strict=True)
        has_clients = any(entry.client for entry in entries if entry.split in ("", "train"))
        annotations = Annotations.of(
            labels,
            clients if has_clients else None,
            groups if any(groups) else None,
            splits if any(splits) else None,
        )
        chosen = self._chosen(annotations)
        pixels, readable = self.decoded([files[position] for position in chosen])
        annotations = annotations[chosen[readable]]
        images = annotations.image_set(pixels)
        if not len(images.train):
            raise FedNASError("No training image can be read. Restore them.")
        _warn_of_spellings("classes", images.classes)
        _warn_of_spellings("clients", clients)
        _warn_of_spellings("groups", groups)
        if len(pixels.open()) == len(readable):  # and not a dry run's sample
            _warn_of_copies(pixels, [entries[position] for position in chosen[readable]])
        return images

    def _chosen(self, annotations: Annotations) -> np.ndarray:
        """`limit` of the training images, and all the others."""
        trained = annotations.splits == "train"
        train = annotations[trained]
        within = np.flatnonzero(trained)[self.within_limit(train.labels, train.owners)]
        return np.union1d(within, np.flatnonzero(~trained))


def _warn_of_spellings(kind: str, names: Sequence[str]) -> None:
    distinct = np.array(sorted(set(names)), dtype=object)
    folded = np.array([_plainly(name) for name in distinct], dtype=object)
    alike = (distinct[found] for found in positions_by_name(folded).values() if len(found) > 1)
    if lines := [" and ".join(map(repr, spellings)) for spellings in alike]:
        log.warning(
            "These count as different %s. If they are the same, spell them alike:\n%s",
            kind,
            listed(lines, "  "),
        )


def _plainly(name: str) -> str:
    """Without what typing and word processors vary: case, spaces, apostrophes and full stops."""
    return re.sub(r"[\s'’]|\.$", "", unicodedata.normalize("NFKC", name).casefold())


def _warn_of_copies(pixels: Pixels, entries: Sequence[Entry]) -> None:
    """Identical files that have two labels, or lie in two splits."""
    checksums = np.array([zlib.crc32(image) for image in pixels.open()])
    lines = []
    for positions in positions_by_name(checksums).values():
        first, *others = (entries[position] for position in positions)
        for other in others:
            facts = ((first.label, other.label), (first.split, other.split))
            clash = next((pair for pair in facts if pair[0] != pair[1]), None)
            if clash and filecmp.cmp(first.file, other.file, shallow=False):
                lines.append(f"{first.file} ({clash[0]}) and {other.file} ({clash[1]})")
    if lines:
        log.warning(
            "The same image has two labels, or is in two splits. Remove one of each pair:\n%s",
            listed(lines, "  "),
        )
