"""Chooses the images of a site on which a closed-form head is solved.

The coordinator knows each site's number of images in each class, so it can tell what a sample holds
without asking. That lets it weigh the classes, and see which sums would cover too few images. A
`Shard` is a list of images with their labels.
"""

import math

import numpy as np

from fednas.data.images import Shard
from fednas.options import CountOrZero, Options

SMALLEST_SAMPLE = 8


class Sample(Options):
    """How many training and validation images a site uses.

    They are the first ones in a fixed order, so a larger sample contains every smaller one.
    """

    train: CountOrZero
    val: CountOrZero
    classes: tuple[CountOrZero, ...] | None = None  # those that take part; None is all

    def eligible(self, counts: np.ndarray) -> np.ndarray:
        """Return the image counts by class, with zeros for the classes that do not take part."""
        if self.classes is None:
            return counts
        return np.where(np.isin(np.arange(len(counts)), self.classes), counts, 0)

    def train_counts(self, counts: np.ndarray, site: int) -> np.ndarray:
        """Count the sample's training images in each class.

        Args:
            counts: All of the site's training images, counted by class.
            site: The site's index, on which the order of the classes depends.
        """
        labels = np.repeat(np.arange(len(counts)), self.eligible(counts))
        taken = labels[_round_robin_order(labels, site)[: self.train]]
        return np.bincount(taken, minlength=len(counts))

    def shuffled(self, shard: Shard, rng: np.random.Generator) -> Shard:
        """Return the images of the classes that take part, in a random order."""
        if self.classes is not None:
            shard = shard[np.isin(shard.labels, self.classes)]
        return shard[rng.permutation(len(shard))]

    def by_turns(self, shard: Shard, site: int, rng: np.random.Generator) -> Shard:
        """Order training images so that the classes take turns. A small sample then has rare ones.

        Args:
            shard: The site's training images.
            site: The site's index, on which the order of the classes depends.
            rng: Shuffles the images within each class.
        """
        shuffled = self.shuffled(shard, rng)
        return shuffled[_round_robin_order(shuffled.labels, site)]


def sample_size(images: int, share: float) -> int:
    """Return a sample size near `share` of a site's `images`: a power of two, or all of them.

    Sizes double, so two samples never differ by a few images, which their sums would give away.
    """
    size = SMALLEST_SAMPLE
    while size < share * images / math.sqrt(2):
        size *= 2
    return size if 2 * size <= images else images


def fitting_weights(
    sample_counts: np.ndarray, all_counts: np.ndarray, balanced: bool
) -> np.ndarray:
    """Return, for each class, the weight of one of its images in the fit of a head.

    The weights average 1 over the sample.

    Args:
        sample_counts: The images that the head is solved on, counted by class.
        all_counts: The images that the sample was taken from, counted by class.
        balanced: Whether every class counts alike, as for balanced accuracy. Otherwise a class
            counts by its share of `all_counts`.
    """
    shares = np.where(sample_counts > 0, 1.0 if balanced else all_counts, 0)
    return shares * sample_counts.sum() / max(1, shares.sum()) / np.maximum(sample_counts, 1)


def _round_robin_order(labels: np.ndarray, site: int) -> np.ndarray:
    """Return the indices that order images so that each class has one before any has two.

    Args:
        labels: The images' class numbers.
        site: The site's index, on which the order of the classes depends.
    """
    by_class = np.argsort(labels, kind="stable")
    sorted_labels = labels[by_class]
    turn = np.arange(len(labels)) - np.searchsorted(sorted_labels, sorted_labels)
    # Sites start with different classes, or small samples would all hold the same few.
    place_in_turn = (sorted_labels * 7919 + site * 104729) % 1009
    return by_class[np.lexsort((place_in_turn, turn))]
