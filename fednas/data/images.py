"""Describes a dataset as the rest of the program sees it.

All decoded images lie in one uint8 array on disk, the "pixel file", and an image is known by its
row there. A `Shard` is a subset of the rows with their labels. An image's owner is the site or user
that the data names for it. A group is a set of images, such as a patient's, that must stay in one
split.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fednas.data.files.scale import Decoding

SAMPLED_IDS = 128
UNGROUPED_PREFIX = "\0"  # begins the made-up group name of an image that is in no group


@dataclass(frozen=True)
class Pixels:
    """A small reference to a pixel file, which is uint8 of images × channels × height × width."""

    path: Path
    sha256: str
    decoding: Decoding | None = None  # how they were made, where there is more than one way

    def open(self) -> np.ndarray:
        """Map the pixel file into memory as a read-only array."""
        return np.load(self.path, mmap_mode="r")


@dataclass(frozen=True)
class Shard:
    """A subset of the images: their rows in the pixel file, and their class numbers."""

    rows: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        """Count the images."""
        return len(self.rows)

    def __getitem__(self, selection: np.ndarray | slice) -> "Shard":
        """Select images by positions in this shard, by a boolean mask or by a slice."""
        return Shard(self.rows[selection], self.labels[selection])

    def __add__(self, other: "Shard") -> "Shard":
        """Concatenate two shards."""
        return Shard(np.append(self.rows, other.rows), np.append(self.labels, other.labels))

    def majority_labels(self, groups: list[np.ndarray]) -> np.ndarray:
        """Return each group's most frequent label. A group lists positions in this shard."""
        labels = [np.bincount(self.labels[positions]).argmax() for positions in groups]
        return np.array(labels, dtype=np.int64)

    @classmethod
    def empty(cls) -> "Shard":
        """Make a shard without images."""
        return cls(np.empty(0, dtype=np.int64), np.empty(0, dtype=np.int64))


class Provenance(NamedTuple):
    """Where an image came from. Both may name a patient, so neither may leave its site."""

    name: str  # its path below dataset.root or the table's folder, or else its row
    group: str  # as the data or the file's name gives it, or ""


@dataclass(frozen=True)
class ImageSet:
    """A whole dataset as its reader returns it, before it is divided among clients.

    The arrays have one entry for each row of the pixel file, except `source_sample`. A reader may
    leave out `ids` and all later fields, as `Reader.load` fills in what it needs.

    Attributes:
        pixels: The pixel file.
        classes: The classes' names, in the order of their labels.
        train: The images to divide among the clients.
        test: The dataset's own test images, if any.
        val: Its own validation images, if any.
        owners: Each image's site or user, or "" for a held-out image that has none.
        groups: The name of each image's group. A group never spans two splits.
        declared: Whether the user chose `test`, so that personalized clients are tested on it too.
        warnings: What the reader found that affects a result.
        ids: A uint64 hash of each image's source, which does not depend on the image size.
        source_sample: The smallest ids of all images, before any limit. Overlapping datasets share
            some.
        contents: Like `ids`, but equal for the same pixels in different file formats.
        names: The name of each image's file.
        thumbnails: A tiny grey version of each image's source, for finding near-copies.
        guessed_groups: Groups guessed from the files' names. Each holds within one site.
        stated_groups: `groups` as they were before copies of an image merged any.
        split_keys: A uint64 for each image, whose hash decides its split.
    """

    pixels: Pixels
    classes: tuple[str, ...]
    train: Shard
    test: Shard
    val: Shard = field(default_factory=Shard.empty)
    owners: np.ndarray | None = None
    groups: np.ndarray | None = None
    declared: bool = False
    warnings: tuple[str, ...] = ()
    ids: np.ndarray | None = None
    source_sample: np.ndarray | None = None
    contents: np.ndarray | None = None
    names: np.ndarray | None = None
    thumbnails: Pixels | None = None
    guessed_groups: np.ndarray | None = None
    stated_groups: np.ndarray | None = None
    split_keys: np.ndarray | None = None

    def provenance(self, row: int) -> Provenance:
        """Return the file name and the group of the image at this row of the pixel file."""
        name = f"row {row}" if self.names is None else self.names[row]
        for groups in (self.stated_groups, self.guessed_groups):
            if groups is not None and groups[row] != "":
                return Provenance(name, str(groups[row]))
        return Provenance(name, "")

    def fingerprint(self) -> str:
        """Hash the pixels, classes, splits, owners and groups, to identify the data anywhere."""
        digest = hashlib.sha256(json.dumps([self.pixels.sha256, self.classes]).encode())
        shards = [self.train, self.test]
        if len(self.val):
            shards.append(self.val)
        for shard in shards:
            numbers = np.concatenate([[len(shard)], shard.rows, shard.labels])
            digest.update(numbers.astype("<i8").tobytes())
        for kind, names in (("owners", self.owners), ("groups", self.groups)):
            if names is not None:
                digest.update(json.dumps([kind, names.tolist()]).encode())
        return digest.hexdigest()

    def group_positions(self, shard: Shard) -> list[np.ndarray]:
        """List, for each group in the shard, its images' positions in the shard.

        If the dataset has no groups, each image is a group by itself.
        """
        names = shard.rows if self.groups is None else self.groups[shard.rows]
        return list(positions_by_name(names).values())


def content_id(content: bytes) -> int:
    """Hash bytes to a 64-bit number."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def array_id(image: np.ndarray) -> int:
    """Hash an image's shape and values to a 64-bit number."""
    return content_id(repr(image.shape).encode() + image.tobytes())


def array_ids(images: Iterable[np.ndarray]) -> np.ndarray:
    """Hash each image's shape and values, giving a vector of uint64."""
    return np.fromiter(map(array_id, images), np.uint64)


def sample_ids(ids: np.ndarray) -> np.ndarray:
    """Return the `SAMPLED_IDS` smallest distinct image hashes, ignoring the 0 of a missing file.

    Two datasets that share many images share some of these.
    """
    return np.unique(ids[ids > 0])[:SAMPLED_IDS]


def positions_by_name(names: np.ndarray) -> dict[Any, np.ndarray]:
    """Map each distinct value of a vector to the positions that hold it, in order of appearance."""
    positions = defaultdict(list)
    for position, name in enumerate(names.tolist()):
        positions[name].append(position)
    return {name: np.array(indices) for name, indices in positions.items()}


def natural_order(name: str) -> tuple[list[tuple[int, str]], str]:
    """Return a sort key that compares numbers in a name by value, so site2 comes before site10."""
    parts = re.split(r"0*([0-9]+)", name)
    return [(len(part) if index % 2 else 0, part) for index, part in enumerate(parts)], name
