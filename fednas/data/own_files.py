"""The user's own data with a file for each image: from labelled files to an `ImageSet`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fednas.data.faults import listed, warn
from fednas.data.files.decode import Source
from fednas.data.files.frames import Frame
from fednas.data.files.generations import current_generation
from fednas.data.files.image_files import File, FileReader, stamps_of
from fednas.data.files.scale import Decoding
from fednas.data.images import ImageSet, positions_by_name, smallest
from fednas.data.labels.annotations import Advice, Annotations
from fednas.data.labels.leaks import refuse_torn
from fednas.data.labels.name_groups import (
    AUTO,
    GroupSetting,
    groups_by_pattern,
    guessed_groups,
    naming_sites,
)
from fednas.data.own import OwnReader
from fednas.errors import FedNASError

STRAY_SHARE = 0.05  # of a class at a site, up to which files with several frames are strays


class OwnFiles(OwnReader, FileReader):
    group: GroupSetting = AUTO
    frame: Frame | None = None

    @property
    def asked_decoding(self) -> Decoding:
        return replace(super().asked_decoding, frame=self.frame)

    @property
    def location(self) -> Path | str:
        """What the cache knows this dataset by."""
        return self.existing_root()

    def image_set(
        self,
        annotations: Annotations,
        sources: Sequence[Source],
        names: Sequence[str],
        advice: Advice,
        patients: bool,
        converted_from: Mapping[int, Path] | None = None,
    ) -> ImageSet:
        """Group the files, and decode those within `limit`.

        Args:
            annotations: What the data says of each file.
            sources: The files.
            names: Their paths as the user knows them, with forward slashes.
            advice: On where a file got its label.
            patients: Whether DICOM files name their own groups.
            converted_from: By position, the DICOM file that an image was made from.
        """
        rows = annotations.chosen(self, advice)
        cache = f"{current_generation(self.name, self.location, stamps_of(sources))}/images"
        files = self.identified(sources, cache)
        if self.own_rules and self.frame is None:
            _refuse_volumes(files, annotations)

        if self.group not in (AUTO, None):
            annotations = self._by_pattern(annotations, names)
        elif patients:
            patient_ids = [file.patient for file in files]
            if converted_from:
                originals = self.identified(list(converted_from.values()), cache)
                for row, original in zip(converted_from, originals, strict=True):
                    patient_ids[row] = original.patient
            annotations = _by_patient(annotations, patient_ids)
        guessed = None
        if self.group == AUTO and self.own_rules:
            guessed = _guessed(annotations, names)

        pixels, readable, contents = self.decoded([files[row] for row in rows], cache)
        kept = rows[readable]
        if len(kept) < len(rows):
            annotations[kept].check(self, lambda _: "Restore the skipped images.")
        ids = np.array([file.id for file in files], dtype=np.uint64)
        images = replace(
            annotations[kept].image_set(pixels),
            ids=ids[kept],
            source_sample=smallest(ids),
            contents=contents,
            names=np.array(names, dtype=object)[kept],
            guessed_groups=None if guessed is None else guessed[kept],
        )
        if not self.own_rules:
            return images
        thumbnails = self.thumbnails([files[row] for row in kept], pixels, cache)
        return replace(images, thumbnails=thumbnails)

    def _by_pattern(self, annotations: Annotations, names: Sequence[str]) -> Annotations:
        assert self.group is not None
        if annotations.groups is not None:
            raise FedNASError(
                "The data names each image's group, and so does dataset.group. Remove that, or "
                "pass over the data's own with dataset.columns.group=null or dataset.layout."
            )
        groups = groups_by_pattern(names, self.group)
        refuse_torn(groups, annotations.splits)
        return replace(annotations, groups=groups)


def _sites(annotations: Annotations) -> np.ndarray:
    if annotations.owners is None:
        return np.full(len(annotations.labels), "", dtype=object)
    return annotations.owners


def _by_patient(annotations: Annotations, patient_ids: Sequence[str]) -> Annotations:
    """Where all files of a site have one PatientID, they were anonymised."""
    pairs = list(zip(_sites(annotations), patient_ids, strict=True))
    patients = Counter(site for site, patient in set(pairs) if patient)
    groups = np.array([name if patients[site] > 1 else "" for site, name in pairs], dtype=object)
    if not any(groups):
        return annotations
    if annotations.groups is not None:
        groups = np.where(groups == "", annotations.groups, groups)
    refuse_torn(groups, annotations.splits)
    return replace(annotations, groups=groups)


def _guessed(annotations: Annotations, names: Sequence[str]) -> np.ndarray | None:
    """Groups for the files that have none."""
    sites = naming_sites(annotations.owners, len(names))
    guessed = np.full(len(names), "", dtype=object)
    ungrouped = np.arange(len(names))
    if annotations.groups is not None:
        ungrouped = ungrouped[annotations.groups == ""]
    for positions in positions_by_name(sites[ungrouped]).values():
        rows = ungrouped[positions]
        paths = [names[row] for row in rows]
        guessed[rows] = guessed_groups(paths, annotations.labels[rows], annotations.splits[rows])

    grouped = np.flatnonzero(guessed != "")
    if not len(grouped):
        return None
    groups = set(zip(sites[grouped], guessed[grouped], strict=True))
    first = grouped[0]
    example = np.flatnonzero((guessed == guessed[first]) & (sites == sites[first]))
    warn(
        f"{len(grouped):,} files whose names differ only in their last part form {len(groups):,} "
        "groups, each of which stays in one split. dataset.group=null turns this off.",
        [f"For example: {' and '.join(names[row] for row in example[:2])}"],
    )
    return guessed


def _refuse_volumes(files: Sequence[File], annotations: Annotations) -> None:
    """A few animations among photos are read by their first frame, and counted."""
    rows = [row for row, file in enumerate(files) if file.frames > 1]
    if not rows:
        return
    kinds = list(zip(_sites(annotations), annotations.labels.tolist(), strict=True))
    totals, counts = Counter(kinds), Counter(kinds[row] for row in rows)
    lines = [f"{files[row].source}: {files[row].frames:,} frames" for row in rows]
    if len(rows) > 1 and any(counts[kind] > STRAY_SHARE * totals[kind] for kind in counts):
        raise FedNASError(
            f"{len(rows):,} of the {len(files):,} files are volumes or clips:\n"
            f"{listed(lines, '  ')}\nA network sees one frame of each. Say which with "
            "dataset.frame=middle, first or a number from 0."
        )
    warn(f"Read only the first frame of {len(rows):,} files that have several.", lines)
