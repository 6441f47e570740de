"""The one way from what the data says of each image, as text, to an `ImageSet`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from fednas.data.faults import some, warn
from fednas.data.images import ImageSet, Pixels, Shard, natural_order
from fednas.data.labels.class_names import (
    means_no_class,
    refuse_near_matches,
    rename_setting,
    require_matching_classes,
)
from fednas.data.labels.combinations import ONE_LABEL, combinations
from fednas.data.labels.leaks import refuse_torn
from fednas.data.labels.spelling import merge_classes, plain, respelled
from fednas.data.own import OwnReader
from fednas.data.reader import Reader, reading_one_site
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


def relabelled(reader: OwnReader, entries: Sequence[Entry], declared: bool = False) -> list[Entry]:
    """Apply `dataset.rename`, and leave out the images whose label says that they have none.

    Args:
        reader: Holds the settings.
        entries: The images, as the data labels them.
        declared: Whether the data lists its classes itself, so that only exact names count.
    """

    def spelling(name: str) -> str:
        return name if declared or len(name) == 1 else plain(name)  # A and a may be two classes

    labels = {entry.label for entry in entries}
    renames = dict(reader.rename or ())
    by_spelling = {spelling(old): new for old, new in renames.items()}
    new_names = {label: renames.get(label, by_spelling.get(spelling(label))) for label in labels}
    present = set(map(spelling, labels))
    idle = [old for old in renames if spelling(old) not in present]
    if idle and not reading_one_site.get():  # all sites of a study may give the same setting
        raise FedNASError(f"dataset.rename: there is no class {some(idle)}, only {some(labels)}.")

    unlabelled = set()
    if reader.own_rules:
        unlabelled = {label for label in labels if not new_names[label] and means_no_class(label)}
    kept = [
        entry._replace(label=new_names[entry.label] or entry.label)
        for entry in entries
        if entry.label not in unlabelled
    ]
    if unlabelled:
        setting = rename_setting(reader.rename, {label: label for label in sorted(unlabelled)})
        warn(
            f"Left out {len(entries) - len(kept):,} images that have no label: {some(unlabelled)}. "
            f"If that is a class, keep it with {setting}."
        )
    return kept


@dataclass(frozen=True)
class Annotations:
    """Each array has one value an image. Make it with `of`."""

    classes: tuple[str, ...]
    labels: np.ndarray  # indices into `classes`
    splits: np.ndarray
    owners: np.ndarray | None
    groups: np.ndarray | None
    declared: bool  # the data lists its classes itself, once for all sites
    only_tests: bool = False  # as a real site may, that takes part without training

    @classmethod
    def of(cls, reader: Reader, entries: Sequence[Entry], declared: bool = False) -> Self:
        """Classes that the data itself has `declared` stay apart, however alike their names."""
        # Objects, as an array of fixed-width strings makes every entry as long as the longest.
        facts = np.array([entry[1:] for entry in entries], dtype=object).reshape(-1, 4)
        names, owners, groups, splits = facts.T
        splits[splits == ""] = "train"
        only_tests = "train" not in splits
        if only_tests and not (reading_one_site.get() and entries):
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
        named_groups = groups if any(groups) else None
        return cls(classes, labels, splits, sites, named_groups, declared, only_tests)

    def __getitem__(self, which: np.ndarray) -> Self:
        """Some of the images. The classes keep their indices."""
        arrays = {name: each for name, each in vars(self).items() if isinstance(each, np.ndarray)}
        return replace(self, **{name: each[which] for name, each in arrays.items()})

    def require_matching_names(self, reader: OwnReader, may_be_disjoint: bool = False) -> None:
        """Refuse sites, or splits, that seem to call one class by different names."""
        if self.declared or not reader.own_rules:
            return
        if self.owners is not None:
            require_matching_classes(self._classes_by(self.owners), reader.rename, may_be_disjoint)
        refuse_near_matches(self._classes_by(self.splits), reader.rename)

    def _classes_by(self, holders: np.ndarray) -> dict[str, list[str]]:
        classes = defaultdict(list)
        for holder, label in sorted(set(zip(holders, self.labels.tolist(), strict=True))):
            if holder:
                classes[holder].append(self.classes[label])
        return classes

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
        if self.only_tests:  # other sites teach its classes
            return
        train, classes = np.flatnonzero(self.splits == "train"), self.classes
        if not len(train):
            raise FedNASError("No training image can be read. Restore them.")
        if len(taught := np.unique(self.labels[train])) < 2 and not reading_one_site.get():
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
