"""The user's images, with their classes, and perhaps sites and splits, as folder names."""

import logging
from collections import Counter, defaultdict
from pathlib import Path

from fednas.data.companions import find_companions, is_container
from fednas.data.faults import warn
from fednas.data.files.decode import DICOM_ADVICE, SUFFIXES, is_dicom, is_image
from fednas.data.files.listing import walk
from fednas.data.layout import LAYOUTS, SETTINGS, Layout, laid_out, understood
from fednas.data.own import Entry, OwnImages
from fednas.errors import FedNASError

log = logging.getLogger(__name__)


class Folder(OwnImages):
    layout: Layout | None = None

    def entries(self) -> list[Entry]:
        root = self.existing_root()
        if not root.is_dir():
            raise FedNASError(
                f"dataset=folder needs a folder, and {root} is a file. "
                "For a CSV file, use dataset=table; an archive must be unpacked."
            )
        files = self._image_files(root)
        self._check_companions(root, files)
        entries = laid_out(root, files, self.layout, skip_containers=self.version > 1)
        if len({entry.label for entry in entries}) < 2:
            raise FedNASError(
                f"Every image has the class {entries[0].label!r}. A classifier needs two or more. "
                + self.advice(entries[0])
            )
        if not entries[0].group:
            log.info(
                "These folders do not say which images belong to one group, such as a patient, so "
                "a group may be both trained and tested on. dataset.layout=class/group, or "
                "dataset=table with a group column, prevents that."
            )
        if not self.layout:
            self._check_containers(entries)
            self._check_sites(entries)
        _warn_of_conversions(files)
        return entries

    def advice(self, entry: Entry) -> str:
        return f"{understood(self.existing_root(), entry)} {SETTINGS}"

    def _image_files(self, root: Path) -> list[Path]:
        files = list(walk(root))
        files = [files[position] for position in self.not_ignored(files, root)]
        converted = {file.with_suffix("") for file in files if file.suffix.lower() in SUFFIXES}
        images: list[Path] = []
        others: dict[str, list[Path]] = defaultdict(list)
        for file in files:
            suffix = file.suffix.lower()
            # A DICOM file that has been converted, to PNG say, is read once.
            fresh = self.version > 1 and not {file, file.with_suffix("")} & converted
            wanted = suffix in SUFFIXES or (fresh and is_image(file))
            (images if wanted else others[suffix or "without extension"]).append(file)
        skipped = ", ".join(f"{len(each):,} {suffix}" for suffix, each in sorted(others.items()))
        if skipped:
            skipped = f"Skipped files that are not readable images: {skipped}."
            if any(is_dicom(each[0]) for each in others.values()):
                twin = "A DICOM file is left out where an image beside it has its name."
                skipped += f" {twin if self.version > 1 else DICOM_ADVICE}"
        if not images:
            ignoring = " that dataset.ignore leaves" if self.ignore else ""
            raise FedNASError(f"{root} holds no images{ignoring}. {skipped or LAYOUTS}")
        if skipped:
            log.warning("%s", skipped)
        return images

    def _check_companions(self, root: Path, files: list[Path]) -> None:
        if not (found := find_companions(root, files)):
            return
        count = f"{sum(len(each.files) for each in found):,} of the {len(files):,} files"
        examples = [str(each.files[0]) for each in found]
        patterns = [each.pattern for each in found]
        if found[0].certain:
            self.refuse(
                f"{count} seem to be masks or other companions of the images. They would be read "
                "as images, with their folders as classes. Leave them out with "
                f'"dataset.ignore=[{",".join([*self.ignore, *patterns])}]". For example:',
                examples,
            )
        else:
            warn(
                f"{count} seem to go with another image, yet count as images of their own, so a "
                "pair may be both trained and tested on. dataset.ignore leaves files out, such as "
                f"{' or '.join(patterns)}.",
                examples,
            )

    def _check_containers(self, entries: list[Entry]) -> None:
        """A folder called "images" is hardly one class, or one site, among others."""
        trained = [entry for entry in entries if entry.split in ("", "train")]
        several_sites = len({entry.client for entry in trained}) > 1
        for entry in trained:
            if is_container(entry.label) or (several_sites and is_container(entry.client)):
                self.refuse(
                    f"A folder of images was taken for a class or a site. {self.advice(entry)}"
                )
                return

    def _check_sites(self, entries: list[Entry]) -> None:
        """Sites that share no class are more often classes, each with folders of its own."""
        pairs = {(entry.client, entry.label) for entry in entries if entry.client}
        classes = Counter(site for site, _ in pairs)
        if len(classes) > 1 and len({label for _, label in pairs}) == len(pairs):
            example = next(entry for entry in entries if entry.client)
            (self.refuse if min(classes.values()) > 1 else warn)(
                f"{understood(self.existing_root(), example)} But no two sites share a class. If "
                "the outer folders are the classes, set dataset.layout=class, or class/group for "
                "patients. If they are sites, set dataset.layout=site/class."
            )


def _warn_of_conversions(files: list[Path]) -> None:
    converted = {(each.parent.name, each.stem) for each in files if each.suffix.lower() in SUFFIXES}
    originals = (each for each in files if each.suffix.lower() not in SUFFIXES)
    if twins := [str(each) for each in originals if (each.parent.name, each.stem) in converted]:
        warn(
            f"{len(twins):,} DICOM files have the class and the name of another image. If that "
            "was converted from them, leave one kind out, such as with dataset.ignore=*.dcm.",
            twins,
        )
