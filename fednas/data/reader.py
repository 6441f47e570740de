"""What every dataset's reader has in common."""

from abc import abstractmethod
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Annotated, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from fednas.data.augment import Augmentation
from fednas.data.faults import holding, listed, noted_warnings, warn
from fednas.data.files.scale import NEWEST, Bits, Decoding, Fit, Version, Window
from fednas.data.images import ImageSet, array_ids, content_id, positions_by_name, smallest
from fednas.data.labels.leaks import warn_of_copies, without_leaks
from fednas.data.labels.look_alikes import with_groups_whole, with_near_copies_joined
from fednas.data.labels.near_copies import thumbnail
from fednas.data.labels.spelling import plain, respelled
from fednas.errors import FedNASError
from fednas.options import Component, Count
from fednas.seeding import stream

Side = Annotated[int, Field(ge=8, le=2048)]

reading_one_site = ContextVar("reading_one_site", default=False)


class Forecast(NamedTuple):
    """What a dataset that is not here yet will be like."""

    images: int
    clients: int
    classes: int
    download_bytes: int
    disk_bytes: int
    advice: str = ""


class Reader(Component):
    """A dataset's settings, and the way to its images. Its fields are the `dataset.*` keys."""

    quick_preset: ClassVar[str | None] = None
    is_benchmark: ClassVar[bool] = False  # so that it is cropped and split as in the literature
    declares_sites: ClassVar[bool] = False  # so that they stay apart, however alike their names

    root: str | None = None
    limit: Count | None = None
    image_size: Side | tuple[Side, Side]
    augment: Augmentation = Augmentation()
    decoding: Version | None = None  # that with which the run began, or else the newest

    @abstractmethod
    def read(self) -> ImageSet: ...

    def load(self, one_site: bool = False) -> ImageSet:
        """What `read` gives, made safe to split. `one_site` of a federation may hold one class."""
        with holding(noted_warnings, []) as noted, holding(reading_one_site, one_site):
            images = self.read()
            # Ids that are taken from the pixels change with image_size, and splits must not.
            image_keys = np.arange(len(images.pixels.open())) if images.ids is None else images.ids
            ids = array_ids(images.pixels.open()) if images.ids is None else images.ids
            sample = smallest(ids) if images.source_sample is None else images.source_sample
            contents = ids if images.contents is None else images.contents
            images = replace(images, ids=ids, source_sample=sample, contents=contents)
            self._refuse_blanks(images.pixels.open())
            if self.legacy:
                warn_of_copies(images)
            else:
                images = self._settled(images)
            if self.own_rules:
                images = replace(images, split_keys=_split_keys(images, image_keys))
        return replace(images, warnings=(*images.warnings, *dict.fromkeys(noted or ())))

    def _settled(self, images: ImageSet) -> ImageSet:
        if images.owners is not None and not self.declares_sites:
            images = replace(images, owners=respelled(images.owners, "sites"))
        images, train = without_leaks(images), images.train
        if self.own_rules:
            if (thumbnails := _thumbnails(images)) is not None:
                images = with_near_copies_joined(images, thumbnails)
            images = with_groups_whole(images)
        if len(np.unique(images.train.labels)) < min(2, len(np.unique(train.labels))):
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
        sample = pixels[:: len(pixels) // 200 | 1]
        levels = [image.max() for image in sample if image.min() == image.max()]
        if 2 * len(levels) > len(sample) and len(set(levels)) <= 2:
            self.refuse(
                "Most images are blank once they are decoded. Check them in a viewer. If they have "
                "more than 8 bits, set the values that are black and white as dataset.window=[a,b]."
            )

    @property
    def version(self) -> Version:
        return self.decoding or NEWEST

    @property
    def legacy(self) -> bool:
        """Whether a stored run needs the images, labels and splits that its release gave it."""
        return self.version < 3

    @property
    def own_rules(self) -> bool:
        """Whether the rules for own images apply: whole images, near-copies and stable splits."""
        return self.version > 3 and not self.is_benchmark

    @property
    def fit(self) -> Fit:
        """How `read` brings an image to `size`. A model does the same to new images."""
        return "crop"

    def refuse(self, message: str, files: Sequence[str] = ()) -> None:
        """Data that a release may have accepted. A run begun on it stays open, with a warning."""
        if not self.legacy:
            raise FedNASError(f"{message}\n{listed(files, '  ')}" if files else message)
        warn(message, files)

    def forecast(self) -> Forecast | None:
        """Given if `read` is about to start a long download. It downloads nothing itself."""
        return None

    def quicker(self) -> str:
        """What to tell a user whose run will take hours."""
        if self.quick_preset is None:
            return "For a first look, lower dataset.limit, dataset.image_size or rounds."
        root = "" if self.root is None else ", with your dataset.root"
        return f"For a first look: fednas experiment={self.quick_preset}{root}"

    @property
    def size(self) -> tuple[int, int]:
        """Height and width."""
        size = self.image_size
        return (size, size) if isinstance(size, int) else size

    def existing_root(self) -> Path:
        if self.root is None:
            raise FedNASError(f"dataset={self.name} needs dataset.root=PATH, where your data is.")
        root = Path(self.root).expanduser()
        if not root.exists():
            raise FedNASError(f"dataset.root: {root} does not exist. Check the path.")
        return root

    def within_limit(self, labels: np.ndarray, owners: np.ndarray | None = None) -> np.ndarray:
        """Positions of `limit` images, stratified by owner and class, and alike for every seed."""
        if self.limit is None or self.limit >= len(labels):
            return np.arange(len(labels))
        classes = np.unique(labels)
        if owners is None and self.limit < len(classes):
            raise FedNASError(
                f"dataset.limit={self.limit} cannot hold all {len(classes)} classes. "
                f"Use at least {len(classes)}."
            )
        # Spread each class evenly over 0 to 1: any prefix then has the classes in proportion.
        rng, place = stream(0, "limit"), np.empty(len(labels))
        for label in classes:
            members = rng.permutation(np.flatnonzero(labels == label))
            place[members] = np.arange(len(members)) / len(members)
        for members in () if owners is None else positions_by_name(owners).values():
            in_order = members[np.argsort(place[members], kind="stable")]
            place[in_order] = np.arange(len(members)) / len(members)
        return np.sort(np.argsort(place, kind="stable")[: self.limit])


class ScaledReader(Reader):
    """A dataset whose images may have more than 8 bits."""

    bits: Bits | None = None
    window: Window | None = None

    @model_validator(mode="after")
    def _one_scale(self) -> Self:
        if self.bits and self.window:
            raise ValueError("dataset.bits and dataset.window both set the scale. Remove one")
        return self

    @property
    def asked_decoding(self) -> Decoding:
        """It lacks the scale, which only the images can tell."""
        return Decoding(self.version, self.bits, self.window, fit=self.fit)


def _thumbnails(images: ImageSet) -> np.ndarray | None:
    """None in a dry run that has decoded only a sample."""
    assert images.ids is not None
    if images.thumbnails is None:
        thumbnails = np.stack([thumbnail(image) for image in images.pixels.open()])
    else:
        thumbnails = np.array(images.thumbnails.open())
    return thumbnails if len(thumbnails) == len(images.ids) else None


def _split_keys(images: ImageSet, image_keys: np.ndarray) -> np.ndarray:
    """An image in a group goes by the group's name, which stays when the group grows."""
    groups = np.array([images.provenance(row).group for row in range(len(image_keys))], object)
    keys = image_keys.astype(np.uint64)
    for name, rows in positions_by_name(groups).items():
        if name:
            keys[rows] = content_id(plain(name).encode(errors="backslashreplace"))
    return keys
