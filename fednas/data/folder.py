"""Reads the user's images from folders whose names give their classes, and any sites and splits.

A site is a data holder, such as a hospital. A group is a set of images, such as a patient's, that
must stay in one split. An `Entry` is one file (`source`) with its label, site (`client`), group and
split. `self.version` is that of the reading rules, which a stored run keeps.
"""

import logging
import re
from collections import Counter
from pathlib import Path

from fednas.data.files.decode import SUFFIXES, is_dicom, is_image
from fednas.data.images import ImageSet
from fednas.data.labels.annotations import Annotations, Entry, relabel
from fednas.data.labels.name_groups import AUTO
from fednas.data.labels.spelling import normalise_name
from fednas.data.listing.layout import (
    CONTAINERS,
    LAYOUTS,
    SETTINGS,
    Layout,
    describe_reading,
    read_layout,
)
from fednas.data.listing.masks import Variants, find_masks, find_variants
from fednas.data.listing.walk import StringList, positions_not_ignored, walk
from fednas.data.own_files import OwnFiles
from fednas.errors import FedNASError

# A folder with such a name sorts files by their format, and is no site.
FORMAT_NAMES = frozenset({"dicom", "dcm", "png", "jpg", "jpeg", "tif", "tiff"})
# Pictures, volumes and videos that no decoder here reads. Skipping them could lose a whole class.
UNREAD_PICTURES = re.compile(
    r"\.(hei[cf]|jxl|dng|cr[23]|nef|arw|svs|ndpi|czi|nii(\.gz)?|nrrd|mh[ad]|mp4|mov|avi|mkv|webm)$",
    re.IGNORECASE,
)

log = logging.getLogger(__name__)


class Folder(OwnFiles):
    """The reader of `dataset=folder`."""

    layout: Layout | None = None  # what each level of folders is, such as "site/class"
    ignore: StringList = ()  # patterns of files and folders to leave out

    def read(self) -> ImageSet:
        """Find the images below `dataset.root`, label them by their folders, and decode them."""
        root = self.existing_root()
        if not root.is_dir():
            raise FedNASError(
                f"dataset=folder needs a folder, and {root} is a file. "
                "For a CSV file, use dataset=table; an archive must be unpacked."
            )
        files, dicom_originals = self._list_images(root)
        paths = [file.relative_to(root) for file in files]
        variants = find_variants(paths)
        self._refuse_masks(root, paths, variants)
        entries = read_layout(root, files, self.layout, skip_containers=self.version > 1)
        has_groups = bool(entries[0].group)
        if variants and self.version == 3 and self.group == AUTO and not has_groups:
            entries = _group_variants(entries, paths, variants)
        entries = relabel(self, entries)
        files = [entry.source for entry in entries]

        def advice(position: int) -> str:
            """Explain how the folders of the image at this position gave it its label."""
            return f"{describe_reading(root, entries[position])} {SETTINGS}"

        annotations = Annotations.from_entries(self, entries)
        annotations.require_matching_names(self, may_be_disjoint=True)
        if not self.layout and len(annotations.classes) > 1:
            # Sites that share no class may be a misread level, which is the likelier cause.
            self._check_levels(root, [entry for entry in entries if entry.split in ("", "train")])
            annotations.require_matching_names(self)
        names = [file.relative_to(root).as_posix() for file in files]
        converted_from = {
            row: dicom_originals[file.with_suffix("")]
            for row, file in enumerate(files)
            if file.with_suffix("") in dicom_originals
        }
        return self.build_image_set(
            annotations, files, names, advice, not has_groups, converted_from
        )

    def _list_images(self, root: Path) -> tuple[list[Path], dict[Path, Path]]:
        """List the image files below `root`, and log which other files are skipped.

        Returns:
            The images, in the same order on every file system. Also each DICOM file that has a
            converted image beside it, by that image's path without the suffix.
        """
        files = sorted(walk(root), key=Path.as_posix)
        files = [files[position] for position in positions_not_ignored(files, root, self.ignore)]
        image_stems = {file.with_suffix("") for file in files if file.suffix.lower() in SUFFIXES}
        images = []
        unsupported = []
        dicom_originals = {}
        skipped_suffixes = Counter[str]()
        for file in files:
            # A DICOM file that has been converted, to PNG say, is read once.
            stems = (file, file.with_suffix(""))
            converted_stem = next((stem for stem in stems if stem in image_stems), None)
            if file.suffix.lower() in SUFFIXES or (
                self.version > 1 and not converted_stem and is_image(file)
            ):
                images.append(file)
                continue
            skipped_suffixes[file.suffix.lower() or "without extension"] += 1
            if converted_stem and self.uses_own_data_rules and is_dicom(file):
                dicom_originals[converted_stem] = file
            elif not converted_stem and UNREAD_PICTURES.search(file.name):
                unsupported.append(file)

        skipped = _describe_skipped(skipped_suffixes)
        if not images:
            ignoring = " that dataset.ignore leaves" if self.ignore else ""
            raise FedNASError(f"{root} holds no images{ignoring}. {skipped or LAYOUTS}")
        if unsupported and self.uses_own_data_rules:
            patterns = [*self.ignore, *sorted({f"*{file.suffix.lower()}" for file in unsupported})]
            self.refuse(
                f"{len(unsupported):,} files hold pictures in a format that is not read. "
                "Save them as PNG or JPEG, or leave them out with "
                f'"dataset.ignore=[{",".join(patterns)}]":',
                list(map(str, unsupported)),
            )
        if skipped:
            log.warning("%s", skipped)
        return images, dicom_originals

    def _refuse_masks(self, root: Path, paths: list[Path], variants: Variants) -> None:
        """Refuse the data if some files look like segmentation masks or thumbnails.

        Args:
            root: The dataset's folder.
            paths: All image files, relative to `root`.
            variants: Those that are named after another file, as 7_mask.png is after 7.png.
        """
        masks = find_masks(root, paths, variants)
        if masks:
            self.refuse(
                f"{sum(map(len, masks.values())):,} of the {len(paths):,} files seem to be masks "
                "or thumbnails. They would be read as images. Leave them out with "
                f'"dataset.ignore=[{",".join([*self.ignore, *masks])}]". For example:',
                [str(root / members[0]) for members in masks.values()],
            )

    def _check_levels(self, root: Path, train_entries: list[Entry]) -> None:
        """Refuse a guessed layout that the user is unlikely to mean.

        That is one where a folder such as "images" or "png" became a class or a site, or where no
        two sites share a class.

        Args:
            root: The dataset's folder.
            train_entries: The training images, as the guessed layout labels them.
        """
        examples = {(entry.client, entry.label): entry for entry in train_entries}
        pairs = {(normalise_name(site), normalise_name(label)) for site, label in examples}
        several_sites = len({site for site, _ in pairs}) > 1
        for (site, label), entry in examples.items():
            site_is_file_type = several_sites and site.lower() in CONTAINERS | FORMAT_NAMES
            if site_is_file_type or label.lower() in CONTAINERS:
                self.refuse(
                    "A folder of images was taken for a class or a site. "
                    f"{describe_reading(root, entry)} {SETTINGS}"
                )
                return
        if several_sites and len({label for _, label in pairs}) == len(pairs):
            self.refuse(
                f"{describe_reading(root, train_entries[0])} But no two sites share a class. "
                "If the outer folders are the classes, set dataset.layout=class, or class/group "
                "for patients. If they are sites that call the same classes by other names, merge "
                "those with dataset.rename={OLD:NEW}. If their classes differ, set "
                "dataset.layout=site/class."
            )


def _group_variants(entries: list[Entry], paths: list[Path], variants: Variants) -> list[Entry]:
    """Put each image in one group with its variants, such as 7.png with 7_flipped.png.

    Version 3 of the reading rules knew no other groups in files' names.

    Args:
        entries: All images.
        paths: Their files, relative to the dataset's folder.
        variants: The files that are named after another one, each with that original's stem.
    """
    originals = {(path.parent, variant.original_stem) for path, variant in variants.items()}
    grouped = []
    for entry, path in zip(entries, paths, strict=True):
        stem = variants[path].original_stem if path in variants else path.stem
        if (path.parent, stem) in originals:
            entry = entry._replace(group=Path(path.parent, stem).as_posix())
        grouped.append(entry)
    return grouped


def _describe_skipped(suffix_counts: Counter[str]) -> str:
    """Write a sentence on how many files of each suffix were skipped, or "" if none was."""
    if not suffix_counts:
        return ""
    counts = ", ".join(f"{count:,} {suffix}" for suffix, count in sorted(suffix_counts.items()))
    return f"Skipped files that are no images, or were converted: {counts}."
