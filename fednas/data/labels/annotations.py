"""Turns what the data says of each image, as text, into checked labels and a finished dataset.

An image's owner or client is the site that the data names for it. A group is a set of images, such
as a patient's, that must stay in one split. `reader` holds the `dataset.*` settings. Classes are
"declared" if the data lists them itself, and their names are then taken exactly as they are.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from fednas.data.faults import format_names, warn
from fednas.data.images import ImageSet, Pixels, Shard, natural_order
from fednas.data.labels.class_names import (
    format_rename_setting,
    means_no_class,
    refuse_near_matches,
    require_matching_classes,
)
from fednas.data.labels.combinations import ONE_LABEL_ADVICE, find_multi_labels
from fednas.data.labels.leaks import refuse_groups_across_splits
from fednas.data.labels.spelling import merge_classes, normalise_name, unify_spellings
from fednas.data.own import OwnReader
from fednas.data.reader import Reader, reading_one_site
from fednas.errors import FedNASError

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

# Takes an image's position, and tells the user where that image got its label, for an error.
Advice = Callable[[int], str]


class Entry(NamedTuple):
    """One image, as the data describes it in text. An unknown field is ""."""

    source: Any  # its file, or whatever else its reader finds it by
    label: str
    client: str = ""
    group: str = ""
    split: str = ""  # train, val or test


def relabel(reader: OwnReader, entries: Sequence[Entry], declared: bool = False) -> list[Entry]:
    """Apply `dataset.rename`, and leave out the images whose label says that they have none.

    Args:
        reader: Holds the settings.
        entries: The images, as the data labels them.
        declared: Whether the data lists its classes itself, so that only exact names count.
    """

    def spelling(name: str) -> str:
        """Return the form of a class name by which it is matched to `dataset.rename`."""
        return (
            name if declared or len(name) == 1 else normalise_name(name)
        )  # A and a may be two classes

    labels = {entry.label for entry in entries}
    renames = dict(reader.rename or ())
    by_spelling = {spelling(old): new for old, new in renames.items()}
    new_names = {label: renames.get(label, by_spelling.get(spelling(label))) for label in labels}
    present = set(map(spelling, labels))
    unmatched = [old for old in renames if spelling(old) not in present]
    if unmatched and not reading_one_site.get():  # all sites of a study may give the same setting
        raise FedNASError(
            f"dataset.rename: there is no class {format_names(unmatched)}, "
            f"only {format_names(labels)}."
        )

    unlabelled = set()
    if reader.uses_own_data_rules:
        unlabelled = {label for label in labels if not new_names[label] and means_no_class(label)}
    kept = [
        entry._replace(label=new_names[entry.label] or entry.label)
        for entry in entries
        if entry.label not in unlabelled
    ]
    if unlabelled:
        setting = format_rename_setting(
            reader.rename, {label: label for label in sorted(unlabelled)}
        )
        warn(
            f"Left out {len(entries) - len(kept):,} images that have no label: "
            f"{format_names(unlabelled)}. If that is a class, keep it with {setting}."
        )
    return kept


@dataclass(frozen=True)
class Annotations:
    """The class, split, site and group of every image. Each array has one value for each image."""

    classes: tuple[str, ...]
    labels: np.ndarray  # indices into `classes`
    splits: np.ndarray  # "train", "val" or "test"
    owners: np.ndarray | None  # site names, or None if the data names no sites
    groups: np.ndarray | None  # group names, or None if the data names no groups
    declared: bool  # the data lists its classes itself, once for all sites
    only_tests: bool = False  # no image is for training, as at a real site that only evaluates

    @classmethod
    def from_entries(cls, reader: Reader, entries: Sequence[Entry], declared: bool = False) -> Self:
        """Number the entries' classes, unify the spellings of names, and check the groups.

        Args:
            reader: Holds the settings.
            entries: One for each image. One without a split is for training.
            declared: Whether the data lists its classes, which then stay apart however alike their
                names are.
        """
        # Objects, as an array of fixed-width strings makes every entry as long as the longest.
        fields = np.array([entry[1:] for entry in entries], dtype=object).reshape(-1, 4)
        class_names, owners, groups, splits = fields.T
        splits[splits == ""] = "train"
        only_tests = "train" not in splits
        if only_tests and not (reading_one_site.get() and entries):
            raise FedNASError("The data has no training images. Put some in the train split.")
        if declared or reader.legacy:
            classes = tuple(sorted(set(class_names), key=natural_order))
            label_of = {name: label for label, name in enumerate(classes)}
        else:
            classes, label_of = merge_classes([class_names])
        if not reader.legacy:
            if not reader.declares_sites:
                owners = unify_spellings(owners, "sites")
            groups = unify_spellings(groups, "groups")
        if multi_labels := find_multi_labels(classes):
            reader.refuse(
                f"Some labels list several classes: {format_names(multi_labels)}. "
                f"{ONE_LABEL_ADVICE}"
            )
        refuse_groups_across_splits(groups, splits)
        return cls(
            classes,
            labels=np.array([label_of[name] for name in class_names], dtype=np.int64),
            splits=splits,
            owners=owners if any(owners[splits == "train"]) else None,
            groups=groups if any(groups) else None,
            declared=declared,
            only_tests=only_tests,
        )

    def __getitem__(self, selection: np.ndarray) -> Self:
        """Select images by positions or by a boolean mask. The classes keep their numbers."""
        selected = {
            name: value[selection]
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray)
        }
        return replace(self, **selected)

    def require_matching_names(self, reader: OwnReader, may_be_disjoint: bool = False) -> None:
        """Refuse sites, or splits, that seem to call one class by different names.

        Args:
            reader: Holds the settings, including any `dataset.rename`.
            may_be_disjoint: Whether a site may share no class with the others.
        """
        if self.declared or not reader.uses_own_data_rules:
            return
        if self.owners is not None:
            require_matching_classes(self._classes_by(self.owners), reader.rename, may_be_disjoint)
        refuse_near_matches(self._classes_by(self.splits), reader.rename)

    def _classes_by(self, holders: np.ndarray) -> dict[str, list[str]]:
        """List the class names at each site or split. `holders` names one for each image."""
        classes = defaultdict(list)
        for holder, label in sorted(set(zip(holders, self.labels.tolist(), strict=True))):
            if holder:
                classes[holder].append(self.classes[label])
        return classes

    def select_rows(self, reader: Reader, advice: Advice) -> np.ndarray:
        """Return the positions of up to `dataset.limit` training images, and all held-out ones.

        The selection is checked with `check_classes`.

        Args:
            reader: Holds the limit.
            advice: Explains, for an error, where the image at a position got its label.
        """
        is_train = self.splits == "train"
        train = self[is_train]
        train_rows = np.flatnonzero(is_train)[reader.within_limit(train.labels, train.owners)]
        rows = np.union1d(train_rows, np.flatnonzero(~is_train))
        limit_lost_a_class = set(self.labels[train_rows]) < set(train.labels)
        prefix = "Raise dataset.limit. " if limit_lost_a_class else ""
        self[rows].check_classes(reader, lambda position: prefix + advice(rows[position]))
        return rows

    def check_classes(self, reader: Reader, advice: Advice) -> None:
        """Require two or more training classes, and that they cover most held-out images.

        A few held-out images of a class that is never trained on only get a warning.

        Args:
            reader: Raises the error, or only warns for an old stored run.
            advice: Explains, for an error, where the image at a position got its label.
        """
        if self.only_tests:  # other sites train on its classes
            return
        train = np.flatnonzero(self.splits == "train")
        if not len(train):
            raise FedNASError("No training image can be read. Restore them.")
        trained_labels = np.unique(self.labels[train])
        if len(trained_labels) < 2 and not reading_one_site.get():
            reader.refuse(
                f"Every training image has the class {self.classes[trained_labels[0]]!r}. "
                f"A classifier needs two or more. {advice(train[0])}"
            )
        for split, split_name in (("val", "validation"), ("test", "test")):
            held_out = np.flatnonzero(self.splits == split)
            unseen = held_out[~np.isin(self.labels[held_out], trained_labels)]
            if not len(unseen):
                continue
            unseen_classes = format_names(self.classes[label] for label in self.labels[unseen])
            problem = (
                f"{len(unseen):,} of the {len(held_out):,} {split_name} images have a class that "
                f"no training image has: {unseen_classes}."
            )
            if 2 * len(unseen) >= len(held_out):
                reader.refuse(f"{problem} The score would be meaningless. {advice(unseen[0])}")
            else:
                warn(f"{problem} They will count as mistakes.")

    def build_image_set(
        self, pixels: Pixels, rows: np.ndarray | None = None, **fields: Any
    ) -> ImageSet:
        """Combine these annotations with the decoded images into a dataset with declared splits.

        Args:
            pixels: The file of decoded images, with one for each annotated image.
            rows: The positions of the images to use. None uses all.
            fields: Further fields of the `ImageSet`.
        """
        if rows is None:
            rows = np.arange(len(self.labels))
        used = Shard(rows, self.labels[rows])
        splits = self.splits[rows]
        return ImageSet(
            pixels,
            self.classes,
            train=used[splits == "train"],
            test=used[splits == "test"],
            val=used[splits == "val"],
            owners=self.owners,
            groups=self.groups,
            declared=True,
            **fields,
        )
