"""What a user says of each image, as text, checked and turned into an `ImageSet`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fednas.data.faults import listed
from fednas.data.images import ImageSet, Pixels, Shard, natural_order, positions_by_name
from fednas.errors import FedNASError

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class Annotations:
    """One entry an image in each array. Make it with `of`."""

    classes: tuple[str, ...]
    labels: np.ndarray  # indices into `classes`
    splits: np.ndarray  # "train", "val" or "test"
    owners: np.ndarray | None = None
    groups: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        labels: Iterable[object],
        owners: Iterable[object] | None = None,
        groups: Iterable[object] | None = None,
        splits: Iterable[object] | None = None,
    ) -> Self:
        names = _texts(labels)
        columns = {"owners": owners, "groups": groups, "splits": splits}
        given = {kind: _texts(column) for kind, column in columns.items() if column is not None}
        for kind, column in given.items():
            if len(column) != len(names):
                raise FedNASError(f"There are {len(names):,} labels, but {len(column):,} {kind}.")
        classes = tuple(sorted(set(names), key=natural_order))
        index = {name: label for label, name in enumerate(classes)}
        annotations = cls(
            classes,
            np.array([index[name] for name in names], dtype=np.int64),
            _texts(map(_split_name, given.get("splits", ["train"] * len(names)))),
            given.get("owners"),
            given.get("groups"),
        )
        annotations._check()
        return annotations

    def __getitem__(self, which: np.ndarray) -> Self:
        """Some of the images. The classes keep their indices."""
        return replace(
            self,
            labels=self.labels[which],
            splits=self.splits[which],
            owners=None if self.owners is None else self.owners[which],
            groups=None if self.groups is None else self.groups[which],
        )

    def image_set(self, pixels: Pixels, rows: np.ndarray | None = None) -> ImageSet:
        """The images at these rows of the pixel file, or all of them."""
        rows = np.arange(len(self.labels)) if rows is None else rows
        chosen = Shard(rows, self.labels[rows])
        train, val, test = (chosen[self.splits[rows] == name] for name in ("train", "val", "test"))
        owners, groups = self.owners, self.groups
        return ImageSet(pixels, self.classes, train, test, val, owners, groups, declared=True)

    def _check(self) -> None:
        trained = self.splits == "train"
        if not trained.any():
            raise FedNASError("The data has no training images. Put some in the train split.")
        if len(self.classes) < 2:
            raise FedNASError(
                f"Every image has the class {self.classes[0]!r}. A classifier needs two or more."
            )
        if self.owners is not None and (self.owners[trained] == "").any():
            raise FedNASError("Some training images have no client. Give one to all, or to none.")
        groups = {} if self.groups is None else positions_by_name(self.groups)
        spans = {name: sorted(set(self.splits[members])) for name, members in groups.items()}
        if torn := [f"{name!r} is in {' and '.join(s)}" for name, s in spans.items() if len(s) > 1]:
            raise FedNASError(
                f"All images of a group must be in one split, but:\n{listed(torn, '  ')}\n"
                "Move each group into one split. If each client numbers its own groups, put the "
                "client's name in their ids."
            )


def _texts(values: Iterable[object]) -> np.ndarray:
    # Objects, as an array of fixed-width strings makes every entry as long as the longest.
    return np.array([str(value) for value in values], dtype=object)


def _split_name(text: str) -> str:
    try:
        return SPLIT_NAMES[text.strip().lower()]
    except KeyError:
        raise FedNASError(f"{text!r} is no split. Use train, val or test.") from None
