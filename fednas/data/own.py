"""What the readers of the user's own images share. Each has only to list them."""

import filecmp
import logging
import zlib
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fednas.data.annotations import Annotations
from fednas.data.faults import warn
from fednas.data.files.image_files import FileReader
from fednas.data.files.listing import Texts, matcher
from fednas.data.images import ImageSet, Pixels, positions_by_name
from fednas.data.labels import check_training, chosen_rows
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
    ignore: Texts = ()

    @abstractmethod
    def entries(self) -> list[Entry]: ...

    def advice(self, entry: Entry) -> str:
        """For a user who may not have meant this image to have its label."""
        return "Check the labels and the splits."

    def not_ignored(self, files: Sequence[Path], root: Path) -> list[int]:
        """Their positions. The folders above `root` are no part of a match."""
        if not self.ignore:
            return list(range(len(files)))
        ignored = matcher(self.ignore)
        below = (file.relative_to(root) if file.is_relative_to(root) else file for file in files)
        kept = [position for position, path in enumerate(below) if not ignored(path.parts)]
        log.info("dataset.ignore leaves out %s of %s files.", len(files) - len(kept), len(files))
        return kept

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

        def advice(position: int) -> str:
            return self.advice(entries[position])

        chosen = chosen_rows(self, annotations, advice)
        pixels, readable = self.decoded([files[position] for position in chosen])
        images = annotations[chosen[readable]].image_set(pixels)
        if not len(images.train):
            raise FedNASError("No training image can be read. Restore them.")
        if len(readable) < len(chosen):
            check_training(self, annotations, chosen[readable], lambda _: "Restore skipped images.")
        if len(pixels.open()) == len(readable):  # and not a dry run's sample
            _warn_of_copies(pixels, [entries[position] for position in chosen[readable]])
        return images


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
        warn("The same image has two labels, or is in two splits. Remove one of each pair.", lines)
