"""Serves one client's images as batches. The same request always gives the same batches.

All of a dataset's images lie in one uint8 array. A `Shard` is a subset of them: row numbers in that
array, with their labels.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fednas.data.augment import Augmentation, rescale
from fednas.data.images import Shard
from fednas.data.resident import Resident
from fednas.on_device import to_device
from fednas.seeding import stream


class Batch(NamedTuple):
    """A batch of images with their labels, on the device that trains."""

    images: Tensor  # normalised floats, images × channels × height × width
    labels: Tensor  # class numbers


@dataclass(frozen=True)
class Feed:
    """A client's data loader, whose shuffles and augmentation are reproducible.

    Attributes:
        pixels: All of the dataset's images as uint8, images × channels × height × width.
        shard: The images to serve.
        augmentation: How they are augmented and normalised.
        batch_size: The number of images in a batch.
        device: Where the batches go.
        seed: The run's seed.
        client: The client's index, which gives each client its own random draws.
        keys: Further values that seed the draws, such as the round's number.
        resident: A copy of the client's images on the GPU, if there is one.
        size: The height and width of the network's input, if they differ from those of `pixels`.
    """

    pixels: np.ndarray
    shard: Shard
    augmentation: Augmentation
    batch_size: int
    device: torch.device
    seed: int
    client: int
    keys: tuple[int | str, ...] = ()
    resident: Resident | None = None
    size: tuple[int, int] | None = None

    def keyed(self, *keys: int | str) -> "Feed":
        """Return a feed of the same images whose random draws are also seeded by `keys`.

        Its shuffles and augmentation are independent of this feed's.
        """
        return replace(self, keys=(*self.keys, *keys))

    def rng(self, purpose: str) -> np.random.Generator:
        """Make a random generator seeded by the run, the client, the feed's keys and `purpose`.

        Args:
            purpose: Any label. Different labels give independent draws.
        """
        return stream(self.seed, purpose, self.client, *self.keys)

    def __len__(self) -> int:
        """Count the batches in one epoch, including a smaller last one."""
        return math.ceil(len(self.shard) / self.batch_size)

    def shuffled(self) -> Iterator[Batch]:
        """Yield one epoch of shuffled, augmented batches, including a smaller last one."""
        rng = self.rng("batches")
        for part in self._cut_into_batches(self.shard[rng.permutation(len(self.shard))]):
            if len(part) == 1:
                # Batch norm cannot train on one value a channel. Repeating keeps the mean loss.
                part = part[np.zeros(2, dtype=int)]
            pixels, labels = self._load(part)
            yield Batch(self.augmentation(pixels, rng), labels)

    def cycled(self) -> Iterator[Batch]:
        """Yield shuffled, augmented batches without end, with a new shuffle for each epoch."""
        return chain.from_iterable(self.keyed(epoch).shuffled() for epoch in count())

    def in_order(self) -> Iterator[Batch]:
        """Yield every image once, in order and without augmentation, for scoring."""
        for part in self._cut_into_batches(self.shard):
            pixels, labels = self._load(part)
            yield Batch(self.augmentation.normalise(pixels), labels)

    def halves(self, fixed: bool = True) -> tuple["Feed", "Feed"]:
        """Divide the images at random into two disjoint feeds. A single image goes into both.

        Args:
            fixed: Whether the division is the same in every round. If not, it follows the feed's
                keys.
        """
        rng = stream(self.seed, "halves", self.client) if fixed else self.rng("halves")
        order = rng.permutation(len(self.shard))
        first, second = np.array_split(order, 2) if len(order) > 1 else (order, order)
        return (
            replace(self.keyed("first"), shard=self.shard[first]),
            replace(self.keyed("second"), shard=self.shard[second]),
        )

    def _cut_into_batches(self, shard: Shard) -> Iterator[Shard]:
        """Cut a shard into consecutive pieces of `batch_size` images."""
        size = self.batch_size
        return (shard[start : start + size] for start in range(0, len(shard), size))

    def _load(self, part: Shard) -> tuple[Tensor, Tensor]:
        """Put one batch's uint8 pixels and labels on the device, resized to any `size`."""
        if self.size:
            stored = torch.from_numpy(np.asarray(self.pixels[part.rows]))
            pixels = to_device(rescale(stored, self.size), self.device)
        elif self.resident and self.resident.holds(part.rows):
            pixels = self.resident.take(part.rows)
        else:
            pixels = to_device(np.asarray(self.pixels[part.rows]), self.device)
        return pixels, to_device(part.labels.copy(), self.device)
