"""A client's images as batches. The same request always gives the same batches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fednas.data.augment import Augmentation, rescaled
from fednas.data.images import Shard
from fednas.data.resident import Resident
from fednas.on_device import sent
from fednas.seeding import stream


class Batch(NamedTuple):
    images: Tensor
    labels: Tensor


@dataclass(frozen=True)
class Feed:
    pixels: np.ndarray
    shard: Shard
    augmentation: Augmentation
    batch_size: int
    device: torch.device
    seed: int
    client: int
    keys: tuple[int | str, ...] = ()
    resident: Resident | None = None
    size: tuple[int, int] | None = None  # of the network's input, if not that of the pixels

    def keyed(self, *keys: int | str) -> "Feed":
        """The same images, with shuffles and augmentation independent of this feed's."""
        return replace(self, keys=(*self.keys, *keys))

    def rng(self, purpose: str) -> np.random.Generator:
        return stream(self.seed, purpose, self.client, *self.keys)

    def __len__(self) -> int:
        return math.ceil(len(self.shard) / self.batch_size)

    def shuffled(self) -> Iterator[Batch]:
        """One augmented pass, last batch included."""
        rng = self.rng("batches")
        for part in self._parts(self.shard[rng.permutation(len(self.shard))]):
            # BN cannot train on one value a channel, and a repeated image has the same mean loss.
            pixels, labels = self._load(part[np.zeros(2, dtype=int)] if len(part) == 1 else part)
            yield Batch(self.augmentation(pixels, rng), labels)

    def cycled(self) -> Iterator[Batch]:
        """Pass after pass, without end."""
        return chain.from_iterable(self.keyed(lap).shuffled() for lap in count())

    def in_order(self) -> Iterator[Batch]:
        """Every image once, without augmentation, for scoring."""
        for part in self._parts(self.shard):
            pixels, labels = self._load(part)
            yield Batch(self.augmentation.normalise(pixels), labels)

    def halves(self, fixed: bool = True) -> tuple["Feed", "Feed"]:
        """Two disjoint halves, the same in every round if `fixed`. A lone image is in both."""
        rng = stream(self.seed, "halves", self.client) if fixed else self.rng("halves")
        order = rng.permutation(len(self.shard))
        first, second = np.array_split(order, 2) if len(order) > 1 else (order, order)
        return (
            replace(self.keyed("first"), shard=self.shard[first]),
            replace(self.keyed("second"), shard=self.shard[second]),
        )

    def _parts(self, shard: Shard) -> Iterator[Shard]:
        size = self.batch_size
        return (shard[start : start + size] for start in range(0, len(shard), size))

    def _load(self, part: Shard) -> tuple[Tensor, Tensor]:
        if self.size:
            stored = torch.from_numpy(np.asarray(self.pixels[part.rows]))
            pixels = sent(rescaled(stored, self.size), self.device)
        elif self.resident and self.resident.holds(part.rows):
            pixels = self.resident.take(part.rows)
        else:
            pixels = sent(np.asarray(self.pixels[part.rows]), self.device)
        return pixels, sent(part.labels.copy(), self.device)
