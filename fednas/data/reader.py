"""The base classes of dataset readers.

A reader holds the `dataset.*` settings, and returns an `ImageSet`: the decoded images in one file,
with their labels, splits, owners and groups. An owner is the site or user that the data names for
an image. A group is a set of images, such as a patient's, that must stay in one split.

The rules for reading data have a version. A stored run keeps the version that it began with, so
that it always gets the same images and splits.
"""

from abc import abstractmethod
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Annotated, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from fednas.data.augment import Augmentation
from fednas.data.faults import format_lines, recorded_warnings, set_temporarily, warn
from fednas.data.files.scale import NEWEST, Bits, Decoding, Fit, Version, Window
from fednas.data.images import ImageSet, array_ids, content_id, positions_by_name, sample_ids
from fednas.data.labels.leaks import remove_leaks, warn_of_copies
from fednas.data.labels.look_alikes import group_near_copies, move_groups_to_one_split
from fednas.data.labels.near_copies import thumbnail
from fednas.data.labels.spelling import normalise_name, unify_spellings
from fednas.errors import FedNASError
from fednas.options import Component, Count
from fednas.seeding import stream

Side = Annotated[int, Field(ge=8, le=2048)]  # an image's height or width, in pixels

# True while a real site reads its own data, which may lack classes or splits that others have.
reading_one_site = ContextVar("reading_one_site", default=False)


class Forecast(NamedTuple):
    """An estimate of the size of a dataset that has not been downloaded yet."""

    images: int  # for training
    clients: int
    classes: int
    download_bytes: int
    disk_bytes: int  # for the download and the decoded images together
    advice: str = ""  # for the user, on how to get a first result sooner


class Reader(Component):
    """A dataset's settings, with the code that reads its images. Subclasses implement `read`.

    Attributes:
        quick_preset: The name of an `experiment` that gives a first result soon, if there is one.
        is_benchmark: Whether the images are cropped and split as in the literature.
        declares_sites: Whether site names are exact, so that similar spellings are not merged.
        root: Where the data is.
        limit: The largest number of training images to use.
        image_size: The side, or the height and width, to which images are resized, in pixels.
        augment: How images are normalised and augmented.
        decoding: The version of the reading rules that a stored run began with. None is the newest.
    """

    quick_preset: ClassVar[str | None] = None
    is_benchmark: ClassVar[bool] = False
    declares_sites: ClassVar[bool] = False

    root: str | None = None
    limit: Count | None = None
    image_size: Side | tuple[Side, Side]
    augment: Augmentation = Augmentation()
    decoding: Version | None = None

    @abstractmethod
    def read(self) -> ImageSet:
        """Decode the dataset's images at `size`, and return them with their labels and splits."""

    def load(self, one_site: bool = False) -> ImageSet:
        """Read the dataset, check it, and handle copies of images so that it is safe to split.

        Args:
            one_site: Whether this is the data of one real site of a federation, which may hold a
                single class.
        """
        with (
            set_temporarily(recorded_warnings, []) as recorded,
            set_temporarily(reading_one_site, one_site),
        ):
            images = self.read()
            # Ids that are taken from the pixels change with image_size, and splits must not.
            image_keys = np.arange(len(images.pixels.open())) if images.ids is None else images.ids
            ids = array_ids(images.pixels.open()) if images.ids is None else images.ids
            sample = sample_ids(ids) if images.source_sample is None else images.source_sample
            contents = ids if images.contents is None else images.contents
            images = replace(images, ids=ids, source_sample=sample, contents=contents)
            self._refuse_blanks(images.pixels.open())
            if self.legacy:
                warn_of_copies(images)
            else:
                images = self._prepare_for_splitting(images)
            if self.uses_own_data_rules:
                images = replace(images, split_keys=_split_keys(images, image_keys))
        return replace(images, warnings=(*images.warnings, *dict.fromkeys(recorded or ())))

    def _prepare_for_splitting(self, images: ImageSet) -> ImageSet:
        """Unify the sites' spellings, drop or group copies of images, and apply `limit`."""
        if images.owners is not None and not self.declares_sites:
            images = replace(images, owners=unify_spellings(images.owners, "sites"))
        classes_before = len(np.unique(images.train.labels))
        images = remove_leaks(images)
        if self.uses_own_data_rules:
            thumbnails = _load_thumbnails(images)
            if thumbnails is not None:
                images = group_near_copies(images, thumbnails)
            images = move_groups_to_one_split(images)
        if len(np.unique(images.train.labels)) < min(2, classes_before):
            raise FedNASError(
                "Without the copies, fewer than two classes are left to train on. Give each image "
                "one label and one split."
            )
        # For a reader that does not apply the limit itself.
        owners = None if images.owners is None else images.owners[images.train.rows]
        train = images.train[self.within_limit(images.train.labels, owners)]
        decoding = images.pixels.decoding or Decoding(self.version, fit=self.fit)
        return replace(images, train=train, pixels=replace(images.pixels, decoding=decoding))

    def _refuse_blanks(self, pixels: np.ndarray) -> None:
        """Refuse decoded images if most of a sample are blank, in just one or two grey levels."""
        step = len(pixels) // 200 | 1  # odd, and so at least 1
        sample = pixels[::step]
        blank_levels = [image.max() for image in sample if image.min() == image.max()]
        if 2 * len(blank_levels) > len(sample) and len(set(blank_levels)) <= 2:
            self.refuse(
                "Most images are blank once they are decoded. Check them in a viewer. If they have "
                "more than 8 bits, set the values that are black and white as dataset.window=[a,b]."
            )

    @property
    def version(self) -> Version:
        """The version of the reading rules in force: a stored run's own, or else the newest."""
        return self.decoding or NEWEST

    @property
    def legacy(self) -> bool:
        """Whether version 1 or 2 of the reading rules applies, as it does for old stored runs.

        Those versions take copies and spellings as they come, and `refuse` only warns.
        """
        return self.version < 3

    @property
    def uses_own_data_rules(self) -> bool:
        """Whether the rules that version 4 added for users' data apply. Benchmarks skip them.

        They stretch images instead of cropping them, group near-copies, and split by a hash.
        """
        return self.version > 3 and not self.is_benchmark

    @property
    def fit(self) -> Fit:
        """How `read` brings an image to `size`: "crop" or "stretch".

        An exported model does the same to new images.
        """
        return "crop"

    def refuse(self, message: str, files: Sequence[str] = ()) -> None:
        """Raise an error about the data, or only warn under `legacy` rules.

        An old release may have accepted this data, and a run begun on it must stay usable.

        Args:
            message: The problem and its fix.
            files: Lines to list below the message, such as the files concerned.
        """
        if not self.legacy:
            raise FedNASError(f"{message}\n{format_lines(files, '  ')}" if files else message)
        warn(message, files)

    def forecast(self) -> Forecast | None:
        """Estimate the dataset's size if `read` would start a long download, or else give None.

        This downloads nothing itself.
        """
        return None

    def quick_run_advice(self) -> str:
        """Return a sentence that tells a user whose run will take hours how to shorten it."""
        if self.quick_preset is None:
            return "For a first look, lower dataset.limit, dataset.image_size or rounds."
        root = "" if self.root is None else ", with your dataset.root"
        return f"For a first look: fednas experiment={self.quick_preset}{root}"

    @property
    def size(self) -> tuple[int, int]:
        """The height and width to which images are resized, in pixels."""
        size = self.image_size
        return (size, size) if isinstance(size, int) else size

    def existing_root(self) -> Path:
        """Return `dataset.root` as a path, or raise an error if it is not set or does not exist."""
        if self.root is None:
            raise FedNASError(f"dataset={self.name} needs dataset.root=PATH, where your data is.")
        root = Path(self.root).expanduser()
        if not root.exists():
            raise FedNASError(f"dataset.root: {root} does not exist. Check the path.")
        return root

    def within_limit(self, labels: np.ndarray, owners: np.ndarray | None = None) -> np.ndarray:
        """Choose at most `limit` images, stratified by owner and class, and alike for every seed.

        Args:
            labels: Each training image's class number.
            owners: Each one's site or user, if the data names them.

        Returns:
            The chosen images' positions in `labels`, in rising order.
        """
        if self.limit is None or self.limit >= len(labels):
            return np.arange(len(labels))
        classes = np.unique(labels)
        if owners is None and self.limit < len(classes):
            raise FedNASError(
                f"dataset.limit={self.limit} cannot hold all {len(classes)} classes. "
                f"Use at least {len(classes)}."
            )
        # Spread each class evenly over 0 to 1: any prefix then has the classes in proportion.
        rng = stream(0, "limit")
        priority = np.empty(len(labels))
        for label in classes:
            members = rng.permutation(np.flatnonzero(labels == label))
            priority[members] = np.arange(len(members)) / len(members)
        if owners is not None:  # spread each owner's images in the same way, keeping their order
            for members in positions_by_name(owners).values():
                in_order = members[np.argsort(priority[members], kind="stable")]
                priority[in_order] = np.arange(len(members)) / len(members)
        return np.sort(np.argsort(priority, kind="stable")[: self.limit])


class ScaledReader(Reader):
    """A reader of images that may have more than 8 bits, and so must be scaled to 0 to 255."""

    bits: Bits | None = None  # how many bits of 16-bit values are in use
    window: Window | None = None  # the values that become black and white

    @model_validator(mode="after")
    def _one_scale(self) -> Self:
        """Refuse settings that give both `bits` and `window`."""
        if self.bits and self.window:
            raise ValueError("dataset.bits and dataset.window both set the scale. Remove one")
        return self

    @property
    def requested_decoding(self) -> Decoding:
        """How the settings say that images are decoded, before any scale is measured on them."""
        return Decoding(self.version, self.bits, self.window, fit=self.fit)


def _load_thumbnails(images: ImageSet) -> np.ndarray | None:
    """Return a tiny grey thumbnail of every image, making them if the reader gave none.

    A dry run that has decoded only a sample of the images gets None.
    """
    assert images.ids is not None
    if images.thumbnails is None:
        thumbnails = np.stack([thumbnail(image) for image in images.pixels.open()])
    else:
        thumbnails = np.array(images.thumbnails.open())
    return thumbnails if len(thumbnails) == len(images.ids) else None


def _split_keys(images: ImageSet, image_keys: np.ndarray) -> np.ndarray:
    """Give each image the uint64 whose hash will decide its split.

    An image in a group gets a hash of the group's name, which stays the same when the group grows.

    Args:
        images: The dataset.
        image_keys: A number that identifies each image, used for those in no group.
    """
    groups = np.array([images.provenance(row).group for row in range(len(image_keys))], object)
    keys = image_keys.astype(np.uint64)
    for name, rows in positions_by_name(groups).items():
        if name:
            keys[rows] = content_id(normalise_name(name).encode(errors="backslashreplace"))
    return keys
