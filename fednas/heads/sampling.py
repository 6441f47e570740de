"""Which of a site's images a head is solved on.

The coordinator knows each site's images by class, so it can tell what a sample holds without
asking. That lets it weigh the classes, and see which sums would cover too few images.
"""

import math

import numpy as np

from fednas.data.images import Shard
from fednas.options import CountOrZero, Options

SMALLEST_SAMPLE = 8


class Sample(Options):
    """The first images of each split, in an order that is the same for every sample."""

    train: CountOrZero
    val: CountOrZero
    classes: tuple[CountOrZero, ...] | None = None  # those that take part; None is all

    def eligible(self, counts: np.ndarray) -> np.ndarray:
        """Reduce images by class to those of the classes that take part."""
        if self.classes is None:
            return counts
        return np.where(np.isin(np.arange(len(counts)), self.classes), counts, 0)

    def train_counts(self, counts: np.ndarray, site: int) -> np.ndarray:
        """Count the sample's training images by class, at a site that has `counts` of them."""
        labels = np.repeat(np.arange(len(counts)), self.eligible(counts))
        taken = labels[_taking_turns(labels, site)[: self.train]]
        return np.bincount(taken, minlength=len(counts))

    def shuffled(self, shard: Shard, rng: np.random.Generator) -> Shard:
        """Put the eligible images in a random order, in which validation samples take them."""
        if self.classes is not None:
            shard = shard[np.isin(shard.labels, self.classes)]
        return shard[rng.permutation(len(shard))]

    def by_turns(self, shard: Shard, site: int, rng: np.random.Generator) -> Shard:
        """Order training images so that classes take turns. A small sample then has rare ones."""
        shuffled = self.shuffled(shard, rng)
        return shuffled[_taking_turns(shuffled.labels, site)]


def sample_size(images: int, share: float) -> int:
    """Choose how many of a site's images make up about that share.

    Sizes double, so two samples never differ by a few images, which their sums would give away.
    """
    size = SMALLEST_SAMPLE
    while size < share * images / math.sqrt(2):
        size *= 2
    return size if 2 * size <= images else images


def fitting_weights(in_sample: np.ndarray, in_all: np.ndarray, balanced: bool) -> np.ndarray:
    """Give the weight of an image of each class, so that a head suits the measure that selects.

    Args:
        in_sample: The images by class that the head is solved on. Their weights average 1.
        in_all: The images by class that the sample was taken from.
        balanced: Whether every class counts alike, or by its share of `in_all`.
    """
    shares = np.where(in_sample > 0, 1.0 if balanced else in_all, 0)
    return shares * in_sample.sum() / max(1, shares.sum()) / np.maximum(in_sample, 1)


def _taking_turns(labels: np.ndarray, site: int) -> np.ndarray:
    """Order images so that every class has its first before any has its second."""
    by_class = np.argsort(labels, kind="stable")
    sorted_labels = labels[by_class]
    turn = np.arange(len(labels)) - np.searchsorted(sorted_labels, sorted_labels)
    # Sites start with different classes, or small samples would all hold the same few.
    place_in_turn = (sorted_labels * 7919 + site * 104729) % 1009
    return by_class[np.lexsort((place_in_turn, turn))]
