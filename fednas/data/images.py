"""A dataset as the rest of the program sees it: pixels in one file, and what is known of each."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Pixels:
    """Names a uint8 array of images × channels × height × width on disk. Cheap to send."""

    path: Path
    sha256: str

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

    @classmethod
    def empty(cls) -> "Shard":
        return cls(np.empty(0, dtype=np.int64), np.empty(0, dtype=np.int64))


@dataclass(frozen=True)
class ImageSet:
    """What a reader gives. `train` is partitioned among clients; `test` is the dataset's own."""

    pixels: Pixels
    classes: tuple[str, ...]
    train: Shard
    test: Shard

    def fingerprint(self) -> str:
        """Identifies the data by its content, wherever it lies."""
        digest = hashlib.sha256(json.dumps([self.pixels.sha256, self.classes]).encode())
        for shard in (self.train, self.test):
            numbers = np.concatenate([[len(shard)], shard.rows, shard.labels])
            digest.update(numbers.astype("<i8").tobytes())
        return digest.hexdigest()
