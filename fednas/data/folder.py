"""The user's images, with their classes, and perhaps sites and splits, as folder names."""

import logging
import re
from collections import Counter
from pathlib import Path

from fednas.data.files.decode import SUFFIXES, is_dicom, is_image
from fednas.data.images import ImageSet
from fednas.data.labels.annotations import Annotations, Entry, relabelled
from fednas.data.labels.name_groups import AUTO
from fednas.data.labels.spelling import plain
from fednas.data.listing.layout import CONTAINERS, LAYOUTS, SETTINGS, Layout, laid_out, understood
from fednas.data.listing.masks import masks, versions
from fednas.data.listing.walk import Texts, not_ignored, walk
from fednas.data.own_files import OwnFiles
from fednas.errors import FedNASError

FORMATS = frozenset({"dicom", "dcm", "png", "jpg", "jpeg", "tif", "tiff"})
# Pictures, volumes and videos that no decoder here reads. Skipping them could lose a whole class.
UNREAD_PICTURES = re.compile(
    r"\.(hei[cf]|jxl|dng|cr[23]|nef|arw|svs|ndpi|czi|nii(\.gz)?|nrrd|mh[ad]|mp4|mov|avi|mkv|webm)$",
    re.IGNORECASE,
)

log = logging.getLogger(__name__)


class Folder(OwnFiles):
    layout: Layout | None = None
    ignore: Texts = ()

    def read(self) -> ImageSet:
        root = self.existing_root()
        if not root.is_dir():
            raise FedNASError(
                f"dataset=folder needs a folder, and {root} is a file. "
                "For a CSV file, use dataset=table; an archive must be unpacked."
            )
        files, dicom_originals = self._image_files(root)
        paths = [file.relative_to(root) for file in files]
        derived = versions(paths)
        if found := masks(root, paths, derived):
            self.refuse(
                f"{sum(map(len, found.values())):,} of the {len(files):,} files seem to be masks "
                "or thumbnails. They would be read as images. Leave them out with "
                f'"dataset.ignore=[{",".join([*self.ignore, *found])}]". For example:',
                [str(root / each[0]) for each in found.values()],
            )
        entries = laid_out(root, files, self.layout, skip_containers=self.version > 1)
        grouped = bool(entries[0].group)
        # Before `name_groups`, only an image and its versions were one group.
        if derived and self.version == 3 and self.group == AUTO and not grouped:
            families = {(path.parent, stem) for path, (stem, _) in derived.items()}
            for row, path in enumerate(paths):
                if (family := (path.parent, derived.get(path, [path.stem])[0])) in families:
                    entries[row] = entries[row]._replace(group=Path(*family).as_posix())
        entries = relabelled(self, entries)
        files = [entry.source for entry in entries]

        def advice(position: int) -> str:
            return f"{understood(root, entries[position])} {SETTINGS}"

        annotations = Annotations.of(self, entries)
        annotations.require_matching_names(self, may_be_disjoint=True)
        if not self.layout and len(annotations.classes) > 1:
            # Sites that share no class may be a misread level, which is the likelier cause.
            self._check_levels(root, [each for each in entries if each.split in ("", "train")])
            annotations.require_matching_names(self)
        names = [file.relative_to(root).as_posix() for file in files]
        converted_from = {
            row: dicom_originals[file.with_suffix("")]
            for row, file in enumerate(files)
            if file.with_suffix("") in dicom_originals
        }
        return self.image_set(annotations, files, names, advice, not grouped, converted_from)

    def _image_files(self, root: Path) -> tuple[list[Path], dict[Path, Path]]:
        """List the images in one order, whatever the file system.

        Also gives each DICOM file that was converted, by its image's path without the suffix.
        """
        files = sorted(walk(root), key=Path.as_posix)
        files = [files[position] for position in not_ignored(files, root, self.ignore)]
        converted = {file.with_suffix("") for file in files if file.suffix.lower() in SUFFIXES}
        images, unread, dicom_originals, others = [], [], {}, Counter[str]()
        for file in files:
            # A DICOM file that has been converted, to PNG say, is read once.
            twin = next((stem for stem in (file, file.with_suffix("")) if stem in converted), None)
            if file.suffix.lower() in SUFFIXES or (
                self.version > 1 and not twin and is_image(file)
            ):
                images.append(file)
                continue
            others[file.suffix.lower() or "without extension"] += 1
            if twin and self.own_rules and is_dicom(file):
                dicom_originals[twin] = file
            elif not twin and UNREAD_PICTURES.search(file.name):
                unread.append(file)
        counts = ", ".join(f"{count:,} {suffix}" for suffix, count in sorted(others.items()))
        skipped = counts and f"Skipped files that are no images, or were converted: {counts}."
        if not images:
            ignoring = " that dataset.ignore leaves" if self.ignore else ""
            raise FedNASError(f"{root} holds no images{ignoring}. {skipped or LAYOUTS}")
        if unread and self.own_rules:
            patterns = [*self.ignore, *sorted({f"*{file.suffix.lower()}" for file in unread})]
            self.refuse(
                f"{len(unread):,} files hold pictures in a format that is not read. Save them as "
                f'PNG or JPEG, or leave them out with "dataset.ignore=[{",".join(patterns)}]":',
                list(map(str, unread)),
            )
        if skipped:
            log.warning("%s", skipped)
        return images, dicom_originals

    def _check_levels(self, root: Path, trained: list[Entry]) -> None:
        """Without a layout, refuses a reading of the folders that is hardly meant."""
        examples = {(each.client, each.label): each for each in trained}
        pairs = {(plain(site), plain(label)) for site, label in examples}
        several_sites = len({site for site, _ in pairs}) > 1
        for (site, label), entry in examples.items():
            kind_of_file = several_sites and site.lower() in CONTAINERS | FORMATS
            if kind_of_file or label.lower() in CONTAINERS:
                return self.refuse(
                    "A folder of images was taken for a class or a site. "
                    f"{understood(root, entry)} {SETTINGS}"
                )
        if several_sites and len({label for _, label in pairs}) == len(pairs):
            self.refuse(
                f"{understood(root, trained[0])} But no two sites share a class. If the outer "
                "folders are the classes, set dataset.layout=class, or class/group for patients. "
                "If they are sites that call the same classes by other names, merge those with "
                "dataset.rename={OLD:NEW}. If their classes differ, set dataset.layout=site/class."
            )
        return None
