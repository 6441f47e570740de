"""A dataset as the rest of the program sees it: pixels in one file, and what is known of each."""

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
ALONE = "\0"  # begins the name of a group that stands for an image which has none


@dataclass(frozen=True)
class Pixels:
    """Names a uint8 array of images × channels × height × width on disk. Cheap to send."""

    path: Path
    sha256: str
    decoding: Decoding | None = None  # how they were made, where there is more than one way

    def open(self) -> np.ndarray:
        return np.load(self.path, mmap_mode="r")


@dataclass(frozen=True)
class Shard:
    """Some images: their rows in the pixel file, and their labels."""

    rows: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: np.ndarray | slice) -> "Shard":
        return Shard(self.rows[which], self.labels[which])

    def __add__(self, other: "Shard") -> "Shard":
        return Shard(np.append(self.rows, other.rows), np.append(self.labels, other.labels))

    def commonest_labels(self, units: list[np.ndarray]) -> np.ndarray:
        return np.array([np.bincount(self.labels[unit]).argmax() for unit in units], dtype=np.int64)

    @classmethod
    def empty(cls) -> "Shard":
        return cls(np.empty(0, dtype=np.int64), np.empty(0, dtype=np.int64))


class Provenance(NamedTuple):
    """Where an image came from. Both may name a patient, so neither may leave its site."""

    name: str  # its path below dataset.root or the table's folder, or else its row
    group: str  # as the data or the file's name gives it, or ""


@dataclass(frozen=True)
class ImageSet:
    """What a reader gives. `train` is partitioned among clients; `test` is the dataset's own.

    `owners` and `groups` hold a name for each row of the pixel file. An owner is a client of the
    data's own, or "" for a held-out image that has none. A group never spans two splits.
    A reader may leave out `ids` and all the fields after it: `Reader.load` fills in what it needs.
    """

    pixels: Pixels
    classes: tuple[str, ...]
    train: Shard
    test: Shard
    val: Shard = field(default_factory=Shard.empty)
    owners: np.ndarray | None = None
    groups: np.ndarray | None = None
    declared: bool = False  # the user chose `test`, so personalized clients are tested on it too
    warnings: tuple[str, ...] = ()  # what the reader found that bears on a result
    ids: np.ndarray | None = None  # a uint64 for each row: a hash of its source, at any size
    source_sample: np.ndarray | None = None  # the smallest ids of all images, before any limit
    contents: np.ndarray | None = None  # as `ids`, but equal for the same pixels in other formats
    names: np.ndarray | None = None  # of each row's file
    thumbnails: Pixels | None = None  # of each row's source, by which near-copies are found
    guessed_groups: np.ndarray | None = None  # from files' names. Each holds within one site
    stated_groups: np.ndarray | None = None  # `groups` before copies joined any
    split_keys: np.ndarray | None = None  # a uint64 for each row, whose hash decides its split

    def provenance(self, row: int) -> Provenance:
        """Tell which file and which group a row of the pixel file has."""
        name = f"row {row}" if self.names is None else self.names[row]
        groups = [
            each[row] for each in (self.stated_groups, self.guessed_groups) if each is not None
        ]
        return Provenance(name, next((str(group) for group in groups if group != ""), ""))

    def fingerprint(self) -> str:
        """Identifies the data by its content, wherever it lies."""
        digest = hashlib.sha256(json.dumps([self.pixels.sha256, self.classes]).encode())
        for shard in (self.train, self.test, *([self.val] if len(self.val) else [])):
            numbers = np.concatenate([[len(shard)], shard.rows, shard.labels])
            digest.update(numbers.astype("<i8").tobytes())
        for kind, names in (("owners", self.owners), ("groups", self.groups)):
            if names is not None:
                digest.update(json.dumps([kind, names.tolist()]).encode())
        return digest.hexdigest()

    def units(self, shard: Shard) -> list[np.ndarray]:
        """Positions in the shard that must stay together: each group, or else each image."""
        names = shard.rows if self.groups is None else self.groups[shard.rows]
        return list(positions_by_name(names).values())


def content_id(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def array_id(image: np.ndarray) -> int:
    return content_id(repr(image.shape).encode() + image.tobytes())


def array_ids(images: Iterable[np.ndarray]) -> np.ndarray:
    return np.fromiter(map(array_id, images), np.uint64)


def smallest(ids: np.ndarray) -> np.ndarray:
    """Two datasets that share many images share some of these. 0 stands for a missing file."""
    return np.unique(ids[ids > 0])[:SAMPLED_IDS]


def positions_by_name(names: np.ndarray) -> dict[Any, np.ndarray]:
    """Where each name occurs, in the order in which the names first appear."""
    positions = defaultdict(list)
    for position, name in enumerate(names.tolist()):
        positions[name].append(position)
    return {name: np.array(found) for name, found in positions.items()}


def natural_order(name: str) -> tuple[list[tuple[int, str]], str]:
    """A sort key that puts site2 before site10."""
    parts = re.split(r"0*([0-9]+)", name)
    return [(len(part) if index % 2 else 0, part) for index, part in enumerate(parts)], name
