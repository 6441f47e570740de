"""Records the images that a model was trained or validated on, so that it is not tested on them.

A site (a hospital, or a simulated client) stores this record in its folder when a run ends, as its
data may later grow or move. An `ImageSet` is a dataset, and `rows` are numbers of images in it.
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
from fednas.data.labels.near_copies import THUMBNAIL_SIDE, find_near_copies
from fednas.data.labels.spelling import normalise_name
from fednas.evaluation.cases import patient_numbers
from fednas.evaluation.page import Cohort
from fednas.inference.site_images import SiteImages
from fednas.site.storage import SEEN, groups_of

FORMAT = "1"
NO_PATIENT = 0  # in place of a checksum


@dataclass(frozen=True)
class SeenImages:
    """A model's training and validation images. Each array has an entry for each image."""

    trained: np.ndarray  # False for a validation image
    labels: np.ndarray
    ids: np.ndarray  # a hash of the image's file
    contents: np.ndarray  # a hash of its pixels, which is the same in any file format
    patients: np.ndarray  # a checksum of its patient's id
    thumbnails: np.ndarray  # by which near-copies are found; blank where the reader makes none

    @classmethod
    def of(cls, site_images: SiteImages) -> Self:
        """Record a site's training and validation images."""
        images = site_images.images
        shard = site_images.train + site_images.val
        assert images.ids is not None
        assert images.contents is not None
        return cls(
            trained=np.arange(len(shard)) < len(site_images.train),
            labels=shard.labels,
            ids=images.ids[shard.rows],
            contents=images.contents[shard.rows],
            patients=_patient_checksums(images, shard.rows),
            thumbnails=_read_thumbnails(images, shard.rows),
        )

    @classmethod
    def join(cls, records: Sequence[Self]) -> Self:
        """Combine several sites' records into one."""
        arrays = {
            field.name: np.concatenate([getattr(record, field.name) for record in records])
            for field in fields(cls)
        }
        return cls(**arrays)

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """Read the record in a site's folder, or return None if it has none that can be read."""
        with suppress(OSError, SafetensorError, TypeError):
            return cls(**safetensors.numpy.load((folder / SEEN).read_bytes()))
        return None

    def save(self, folder: Path) -> None:
        """Write the record into a site's folder. One that is lost is made again from the data."""
        content = safetensors.numpy.save(asdict(self), {"format": FORMAT})
        write_bytes(folder / SEEN, content, durable=False)

    def cohorts(self) -> dict[str, Cohort]:
        """Return the classes and patients of the training and validation images, by heading."""
        checksums = self.patients.tolist()
        patients = patient_numbers(["" if key == NO_PATIENT else str(key) for key in checksums])
        masks = {"Training": self.trained, "Validation": ~self.trained}
        return {name: Cohort(self.labels[mask], patients[mask]) for name, mask in masks.items()}

    def find_among(self, images: ImageSet, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Tell which of those `rows` of the dataset `images` the model has seen.

        Returns:
            Three masks over `rows`. "training" and "validation" mark exact copies. "related" also
            marks near-copies, and all images of a patient who has any such copy.
        """
        assert images.ids is not None
        assert images.contents is not None
        training, validation = (
            np.isin(images.ids[rows], self.ids[split])
            | np.isin(images.contents[rows], self.contents[split])
            for split in (self.trained, ~self.trained)
        )
        is_copy = training | validation
        if images.thumbnails is not None:
            # Without the exact copies, which would crowd out the other neighbours.
            new = np.flatnonzero(~is_copy)
            is_copy[new] = self._are_near_copies(_read_thumbnails(images, rows[new]))
        patients = patient_numbers(groups_of(images, rows))
        related = np.isin(patients, patients[is_copy])
        return {"training": training, "validation": validation, "related": related}

    def count_shared_patients(self, images: ImageSet, rows: np.ndarray) -> int:
        """Count the patients of those `rows` of `images` whose id is that of a seen patient."""
        shared = np.intersect1d(_patient_checksums(images, rows), self.patients)
        return int(np.count_nonzero(shared != NO_PATIENT))

    def _are_near_copies(self, thumbnails: np.ndarray) -> np.ndarray:
        """Tell for each new thumbnail whether it shows a seen image, rescaled or recompressed."""
        seen_count = len(self.thumbnails)
        is_copy = np.zeros(len(thumbnails), bool)
        for pair in find_near_copies(np.concatenate([self.thumbnails, thumbnails])):
            if pair.first < seen_count <= pair.second:
                is_copy[pair.second - seen_count] = True
        return is_copy


def _patient_checksums(images: ImageSet, rows: np.ndarray) -> np.ndarray:
    """Return a 64-bit checksum of each image's patient id, or `NO_PATIENT` where it has none."""
    groups = groups_of(images, rows).tolist()
    checksums = {"": NO_PATIENT}
    for name in set(groups) - {""}:
        checksums[name] = content_id(normalise_name(name).encode(errors="backslashreplace"))
    return np.array([checksums[name] for name in groups], np.uint64)


def _read_thumbnails(images: ImageSet, rows: np.ndarray) -> np.ndarray:
    """Return those images' tiny grey thumbnails, or blank ones if the dataset has none."""
    if images.thumbnails is None:
        return np.zeros((len(rows), 1, THUMBNAIL_SIDE, THUMBNAIL_SIDE), np.uint8)
    return np.asarray(images.thumbnails.open()[rows])
