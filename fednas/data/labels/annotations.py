"""The one way from what the data says of each image, as text, to an `ImageSet`."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from fednas.data.faults import some, warn
from fednas.data.files.decode import Source
from fednas.data.files.image_files import File, FileReader
from fednas.data.images import ImageSet, Pixels, Shard, natural_order, smallest
from fednas.data.labels.combinations import ONE_LABEL, combinations
from fednas.data.labels.leaks import refuse_torn
from fednas.data.labels.spelling import merge_classes, respelled
from fednas.data.reader import Reader, fewest_classes
from fednas.errors import FedNASError

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

Advice = Callable[[int], str]  # on where the image at this position got its label


class Entry(NamedTuple):
    """One image. What is not known of it is empty."""

    source: Any  # its file, or whatever else its reader finds it by
    label: str
    client: str = ""
    group: str = ""
    split: str = ""  # train, val or test


@dataclass(frozen=True)
class Annotations:
    """Each array has one value an image. Make it with `of`."""

    classes: tuple[str, ...]
    labels: np.ndarray  # indices into `classes`
    splits: np.ndarray
    owners: np.ndarray | None
    groups: np.ndarray | None

    @classmethod
    def of(cls, reader: Reader, entries: Sequence[Entry], declared: bool = False) -> Self:
        """Classes that the data itself has `declared` stay apart, however alike their names."""
        # Objects, as an array of fixed-width strings makes every entry as long as the longest.
        facts = np.array([entry[1:] for entry in entries], dtype=object).reshape(-1, 4)
        names, owners, groups, splits = facts.T
        splits[splits == ""] = "train"
        if "train" not in splits:
            raise FedNASError("The data has no training images. Put some in the train split.")
        if declared or reader.legacy:
            classes = tuple(sorted(set(names), key=natural_order))
            index = {name: label for label, name in enumerate(classes)}
        else:
            classes, index = merge_classes([names])
        if not reader.legacy:
            owners = owners if reader.declares_sites else respelled(owners, "sites")
            groups = respelled(groups, "groups")
        if several := combinations(classes):
            reader.refuse(f"Some labels list several classes: {some(several)}. {ONE_LABEL}")
        refuse_torn(groups, splits)
        labels = np.array([index[name] for name in names], dtype=np.int64)
        sites = owners if any(owners[splits == "train"]) else None
        return cls(classes, labels, splits, sites, groups if any(groups) else None)

    def __getitem__(self, which: np.ndarray) -> Self:
        """Some of the images. The classes keep their indices."""
        arrays = {name: each for name, each in vars(self).items() if isinstance(each, np.ndarray)}
        return replace(self, **{name: each[which] for name, each in arrays.items()})

    def chosen(self, reader: Reader, advice: Advice) -> np.ndarray:
        """The positions of `limit` of the training images, and of all the others."""
        trained = self.splits == "train"
        train = self[trained]
        within = np.flatnonzero(trained)[reader.within_limit(train.labels, train.owners)]
        rows = np.union1d(within, np.flatnonzero(~trained))
        limited = "Raise dataset.limit. " * (set(self.labels[within]) < set(train.labels))
        self[rows].check(reader, lambda position: limited + advice(rows[position]))
        return rows

    def check(self, reader: Reader, advice: Advice) -> None:
        """Whether the training images can teach what the others are scored on."""
        train, classes = np.flatnonzero(self.splits == "train"), self.classes
        if not len(train):
            raise FedNASError("No training image can be read. Restore them.")
        if len(taught := np.unique(self.labels[train])) < fewest_classes.get():
            reader.refuse(
                f"Every training image has the class {classes[taught[0]]!r}. A classifier needs "
                f"two or more. {advice(train[0])}"
            )
        for split, name in (("val", "validation"), ("test", "test")):
            held = np.flatnonzero(self.splits == split)
            if len(strays := held[~np.isin(self.labels[held], taught)]):
                fault = (
                    f"{len(strays):,} of the {len(held):,} {name} images have a class that no "
                    f"training image has: {some(classes[each] for each in self.labels[strays])}."
                )
                if 2 * len(strays) >= len(held):
                    reader.refuse(f"{fault} The score would be meaningless. {advice(strays[0])}")
                else:
                    warn(f"{fault} They will count as mistakes.")

    def image_set(self, pixels: Pixels, rows: np.ndarray | None = None, **more: Any) -> ImageSet:
        """The images at these rows of the pixel file, or all of them."""
        rows = np.arange(len(self.labels)) if rows is None else rows
        chosen = Shard(rows, self.labels[rows])
        train, val, test = (chosen[self.splits[rows] == name] for name in ("train", "val", "test"))
        owners, groups = self.owners, self.groups
        return ImageSet(pixels, self.classes, train, test, val, owners, groups, True, **more)

    def of_files(
        self, reader: FileReader, sources: Sequence[Source], advice: Advice, patients: bool
    ) -> ImageSet:
        """Decodes the chosen images. With `patients`, DICOM files name their own groups."""
        rows, files = self.chosen(reader, advice), reader.identified(sources)
        grouped = self._by_patient(files) if patients else self
        pixels, readable, contents = reader.decoded([files[row] for row in rows])
        kept, ids = grouped[rows[readable]], np.array([each.id for each in files], dtype=np.uint64)
        if len(readable) < len(rows):
            kept.check(reader, lambda _: "Restore the skipped images.")
        known = {"ids": ids[rows[readable]], "source_sample": smallest(ids), "contents": contents}
        return kept.image_set(pixels, None, **known)

    def _by_patient(self, files: Sequence[File]) -> Self:
        """Where all files of a site have one PatientID, they were anonymised."""
        sites = [""] * len(files) if self.owners is None else self.owners
        pairs = [(site, file.patient) for site, file in zip(sites, files, strict=True)]
        patients = Counter(site for site, patient in set(pairs) if patient)
        groups = np.array(
            [name if patients[site] > 1 else "" for site, name in pairs], dtype=object
        )
        if not any(groups):
            return self
        groups = groups if self.groups is None else np.where(groups == "", self.groups, groups)
        refuse_torn(groups, self.splits)
        return replace(self, groups=groups)
