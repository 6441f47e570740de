"""Turns the user's labelled image files into a dataset, for the folder, table and Hub readers.

`Annotations` hold each image's label, split, site (`owners`) and group. A group is a set of images,
such as a patient's, that must stay in one split. An `ImageSet` is the finished dataset: decoded
pixels in the cache, with those annotations.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fednas.data.faults import format_lines, warn
from fednas.data.files.decode import Source
from fednas.data.files.frames import Frame
from fednas.data.files.generations import claim_generation
from fednas.data.files.image_files import File, FileReader, source_stamps
from fednas.data.files.scale import Decoding
from fednas.data.images import ImageSet, positions_by_name, sample_ids
from fednas.data.labels.annotations import Advice, Annotations
from fednas.data.labels.leaks import refuse_groups_across_splits
from fednas.data.labels.name_groups import (
    AUTO,
    GroupSetting,
    groups_by_pattern,
    guess_groups,
    name_scopes,
)
from fednas.data.own import OwnReader
from fednas.errors import FedNASError

# Up to this share of a class at a site may be files with several frames, without `dataset.frame`.
STRAY_SHARE = 0.05


class OwnFiles(OwnReader, FileReader):
    """A reader of the user's own data in which each image is a file."""

    group: GroupSetting = AUTO  # "auto", None, or a regular expression on the files' names
    frame: Frame | None = None  # which frame of a volume or a clip to read

    @property
    def requested_decoding(self) -> Decoding:
        """How the settings say that files are decoded, including which frame is read."""
        return replace(super().requested_decoding, frame=self.frame)

    @property
    def location(self) -> Path | str:
        """The dataset's path, or a name for it, by which the cache tells it from other datasets."""
        return self.existing_root()

    def build_image_set(
        self,
        annotations: Annotations,
        sources: Sequence[Source],
        names: Sequence[str],
        advice: Advice,
        use_patient_ids: bool,
        converted_from: Mapping[int, Path] | None = None,
    ) -> ImageSet:
        """Find the files' groups, decode those within `limit`, and return the finished dataset.

        Args:
            annotations: Each file's label, split, site and any group.
            sources: The files, in the same order.
            names: Their paths as the user knows them, with forward slashes.
            advice: Explains, for an error, where the file at a position got its label.
            use_patient_ids: Whether to group DICOM files by their PatientID.
            converted_from: By position, the DICOM file that an image was made from.
        """
        selected = annotations.select_rows(self, advice)
        cache_name = f"{claim_generation(self.name, self.location, source_stamps(sources))}/images"
        files = self.identify_files(sources, cache_name)
        if self.uses_own_data_rules and self.frame is None:
            _refuse_volumes(files, annotations)

        if self.group not in (AUTO, None):
            annotations = self._group_by_pattern(annotations, names)
        elif use_patient_ids:
            patient_ids = [file.patient for file in files]
            if converted_from:
                originals = self.identify_files(list(converted_from.values()), cache_name)
                for row, original in zip(converted_from, originals, strict=True):
                    patient_ids[row] = original.patient
            annotations = _group_by_patient(annotations, patient_ids)
        guessed = None
        if self.group == AUTO and self.uses_own_data_rules:
            guessed = _guess_missing_groups(annotations, names)

        pixels, readable, contents = self.decode_files([files[row] for row in selected], cache_name)
        kept = selected[readable]
        if len(kept) < len(selected):
            annotations[kept].check_classes(self, lambda _: "Restore the skipped images.")
        ids = np.array([file.id for file in files], dtype=np.uint64)
        images = replace(
            annotations[kept].build_image_set(pixels),
            ids=ids[kept],
            source_sample=sample_ids(ids),
            contents=contents,
            names=np.array(names, dtype=object)[kept],
            guessed_groups=None if guessed is None else guessed[kept],
        )
        if not self.uses_own_data_rules:
            return images
        thumbnails = self.make_thumbnails([files[row] for row in kept], pixels, cache_name)
        return replace(images, thumbnails=thumbnails)

    def _group_by_pattern(self, annotations: Annotations, names: Sequence[str]) -> Annotations:
        """Return the annotations with the groups that `dataset.group` finds in the files' names."""
        assert self.group is not None
        if annotations.groups is not None:
            raise FedNASError(
                "The data names each image's group, and so does dataset.group. Remove that, or "
                "ignore the data's groups with dataset.columns.group=null or dataset.layout."
            )
        groups = groups_by_pattern(names, self.group)
        refuse_groups_across_splits(groups, annotations.splits)
        return replace(annotations, groups=groups)


def _sites(annotations: Annotations) -> np.ndarray:
    """Return each image's site name, or "" for every image if the data names no sites."""
    if annotations.owners is None:
        return np.full(len(annotations.labels), "", dtype=object)
    return annotations.owners


def _group_by_patient(annotations: Annotations, patient_ids: Sequence[str]) -> Annotations:
    """Return the annotations with each image's DICOM PatientID as its group.

    A site whose files all have the same id was anonymised, so its ids are ignored.

    Args:
        annotations: What is known of the images so far.
        patient_ids: Each image's PatientID, or "" if it has none.
    """
    pairs = list(zip(_sites(annotations), patient_ids, strict=True))
    patient_counts = Counter(site for site, patient in set(pairs) if patient)
    groups = np.array(
        [patient if patient_counts[site] > 1 else "" for site, patient in pairs], dtype=object
    )
    if not any(groups):
        return annotations
    if annotations.groups is not None:
        groups = np.where(groups == "", annotations.groups, groups)
    refuse_groups_across_splits(groups, annotations.splits)
    return replace(annotations, groups=groups)


def _guess_missing_groups(annotations: Annotations, names: Sequence[str]) -> np.ndarray | None:
    """Guess groups from the names of the files that have none, site by site, and warn of them.

    Args:
        annotations: What is known of the files so far.
        names: Their paths, with forward slashes.

    Returns:
        A group name or "" for each file, or None if no group was found.
    """
    sites = name_scopes(annotations.owners, len(names))
    guessed = np.full(len(names), "", dtype=object)
    ungrouped = np.arange(len(names))
    if annotations.groups is not None:
        ungrouped = ungrouped[annotations.groups == ""]
    for positions in positions_by_name(sites[ungrouped]).values():
        rows = ungrouped[positions]
        paths = [names[row] for row in rows]
        guessed[rows] = guess_groups(paths, annotations.labels[rows], annotations.splits[rows])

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
    """Refuse files with several frames, for a run that has not said which frame to read.

    A few animations among photos only get a warning, and are read by their first frame.

    Args:
        files: The image files, each with its number of frames.
        annotations: Their sites and classes, within each of which the share is counted.
    """
    rows = [row for row, file in enumerate(files) if file.frames > 1]
    if not rows:
        return
    site_and_class = list(zip(_sites(annotations), annotations.labels.tolist(), strict=True))
    totals = Counter(site_and_class)
    volume_counts = Counter(site_and_class[row] for row in rows)
    lines = [f"{files[row].source}: {files[row].frames:,} frames" for row in rows]
    if len(rows) > 1 and any(
        volume_counts[pair] > STRAY_SHARE * totals[pair] for pair in volume_counts
    ):
        raise FedNASError(
            f"{len(rows):,} of the {len(files):,} files are volumes or clips:\n"
            f"{format_lines(lines, '  ')}\nA network sees one frame of each. Say which with "
            "dataset.frame=middle, first or a number from 0."
        )
    warn(f"Read only the first frame of {len(rows):,} files that have several.", lines)
