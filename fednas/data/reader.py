"""What every dataset's reader has in common."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from fednas.data.augment import Augmentation
from fednas.data.faults import listed, noting_warnings, warn
from fednas.data.files.scale import NEWEST, Bits, Decoding, Version, Window
from fednas.data.images import ImageSet, positions_by_name
from fednas.errors import FedNASError
from fednas.options import Component, Count
from fednas.seeding import stream

Side = Annotated[int, Field(ge=8, le=2048)]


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

    root: str | None = None
    limit: Count | None = None
    image_size: Side | tuple[Side, Side]
    augment: Augmentation = Augmentation()
    decoding: Version | None = None  # that with which the run began, or else the newest

    @abstractmethod
    def read(self) -> ImageSet: ...

    def load(self) -> ImageSet:
        """What `read` gives, with the warnings that it gave."""
        with noting_warnings() as noted:
            images = self.read()
        import hashlib

        ids = np.array(
            [
                int.from_bytes(hashlib.sha256(x.tobytes()).digest()[:8])
                for x in images.pixels.open()
            ],
            np.uint64,
        )
        images = replace(images, ids=ids, source_sample=np.unique(ids)[:128])
        return replace(images, warnings=(*images.warnings, *noted))

    @property
    def version(self) -> Version:
        return self.decoding or NEWEST

    def refuse(self, message: str, files: Sequence[str] = ()) -> None:
        """Data that decoding 1 accepted. A run that began on it stays open, with a warning."""
        if self.version > 1:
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


class DeepReader(Reader):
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
        return Decoding(self.version, self.bits, self.window)

    def key(self, stamps: object) -> list[Any]:
        """For the cache. Decoding 1 keeps the key under which it has always stored its pixels."""
        later = [self.version, self.window] if self.version > 1 or self.window else []
        return [stamps, self.bits, *later]
