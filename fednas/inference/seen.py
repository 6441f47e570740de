"""The images that a model was trained and validated on, so that it is never tested on them.

A site notes them in its folder when a run ends, as its data may later grow or move.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from fednas.atomic import write_bytes
from fednas.data.images import ImageSet, content_id
from fednas.data.labels.near_copies import SIDE, near_copies
from fednas.data.labels.spelling import plain
from fednas.evaluation.cases import patient_numbers
from fednas.evaluation.page import Cohort
from fednas.inference.site_images import SiteImages
from fednas.site.storage import SEEN, groups_of

FORMAT = "1"


@dataclass(frozen=True)
class SeenImages:
    """Each array has a value for each image."""

    trained: np.ndarray  # False for a validation image
    labels: np.ndarray
    ids: np.ndarray  # as `ImageSet` has them, as are the next
    contents: np.ndarray
    patients: np.ndarray  # a checksum of the group's name, or 0
    thumbnails: np.ndarray  # blank where the reader makes none

    @classmethod
    def of(cls, own: SiteImages) -> Self:
        images, shard = own.images, own.train + own.val
        assert images.ids is not None
        assert images.contents is not None
        return cls(
            np.arange(len(shard)) < len(own.train),
            shard.labels,
            images.ids[shard.rows],
            images.contents[shard.rows],
            _patient_checksums(images, shard.rows),
            _thumbnails(images, shard.rows),
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(x, f.name) for x in parts]) for f in fields(cls)))

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """Read a site's record. Gives None where it has none that can be read."""
        with suppress(OSError, SafetensorError, TypeError):
            return cls(**safetensors.numpy.load((folder / SEEN).read_bytes()))
        return None

    def save(self, folder: Path) -> None:
        content = safetensors.numpy.save(asdict(self), {"format": FORMAT})
        write_bytes(folder / SEEN, content, durable=False)

    def cohorts(self) -> dict[str, Cohort]:
        patients = patient_numbers([str(checksum or "") for checksum in self.patients.tolist()])
        splits = {"Training": self.trained, "Validation": ~self.trained}
        return {name: Cohort(self.labels[at], patients[at]) for name, at in splits.items()}

    def among(self, images: ImageSet, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Tell for each of those rows whether it was seen, by the reasons of evaluation.json."""
        assert images.ids is not None
        assert images.contents is not None
        ids, contents = images.ids[rows], images.contents[rows]
        training, validation = (
            np.isin(ids, self.ids[split]) | np.isin(contents, self.contents[split])
            for split in (self.trained, ~self.trained)
        )
        related = training | validation
        if images.thumbnails is not None:
            # Without those already found, whose twins would crowd out the other neighbours.
            new, count = np.flatnonzero(~related), len(self.thumbnails)
            both = np.concatenate([self.thumbnails, _thumbnails(images, rows[new])])
            pairs = (pair for pair in near_copies(both) if pair.first < count <= pair.second)
            related[new[[pair.second - count for pair in pairs]]] = True
        patients = patient_numbers(groups_of(images, rows))
        related = np.isin(patients, patients[related])
        return {"training": training, "validation": validation, "related": related}

    def count_namesakes(self, images: ImageSet, rows: np.ndarray) -> int:
        """Count the patients of those rows who have the id of a patient that was seen."""
        return len(
            set(_patient_checksums(images, rows).tolist()) & set(self.patients.tolist()) - {0}
        )


def _patient_checksums(images: ImageSet, rows: np.ndarray) -> np.ndarray:
    groups = groups_of(images, rows).tolist()
    checksums = {
        name: content_id(plain(name).encode(errors="backslashreplace")) for name in {*groups}
    }
    return np.array([checksums[name] if name else 0 for name in groups], np.uint64)


def _thumbnails(images: ImageSet, rows: np.ndarray) -> np.ndarray:
    if images.thumbnails is None:
        return np.zeros((len(rows), 1, SIDE, SIDE), np.uint8)
    return np.asarray(images.thumbnails.open()[rows])
