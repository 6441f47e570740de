"""Scores as sums over images, which add up across sites and describe no single image."""

from collections import Counter
from collections.abc import Mapping
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch

from fednas.options import Count, CountOrZero, Options

CONFIDENCE_BINS = 10
# Of a class's log-odds less those of chance. Bins are finest there, where weak models crowd.
FINEST, FARTHEST = 0.05, 30.0
ENOUGH_EVIDENCE = 2.0  # standard errors; five images won and none lost are the least that pass


class Tally(Options):
    # True class, named class, images. An output that is no number names the class after the last.
    confusion: tuple[tuple[CountOrZero, CountOrZero, Count], ...] = ()
    # For each tenth of confidence: that tenth, images, their summed confidence, and hits.
    confidence: tuple[tuple[CountOrZero, Count, float, CountOrZero], ...] = ()
    auroc: float | None = None  # the one figure here that does not add up

    @classmethod
    def of(cls, logits: np.ndarray, labels: np.ndarray, in_full: bool = False) -> Self:
        if not len(labels):
            return cls()
        named = named_classes(logits)
        confusion = _cells(Counter(zip(labels.tolist(), named.tolist(), strict=True)))
        if not in_full:
            return cls(confusion=confusion)
        chances = _chances(logits)
        sure = chances.max(1)
        tenths = np.minimum((sure * CONFIDENCE_BINS).astype(int), CONFIDENCE_BINS - 1)
        sums = [np.bincount(tenths, each) for each in (None, sure, named == labels)]
        confidence = _occupied(np.transpose(sums))
        return cls(confusion=confusion, confidence=confidence, auroc=_exact_auroc(chances, labels))

    @classmethod
    def total(cls, parts: list[Self]) -> Self:
        pairs: Counter[tuple[int, int]] = Counter()
        bins = np.zeros((CONFIDENCE_BINS, 3))
        for part in parts:
            pairs.update({(true, named): images for true, named, images in part.confusion})
            for tenth, *sums in part.confidence:
                bins[tenth] += sums
        return cls(confusion=_cells(pairs), confidence=_occupied(bins))

    def counts(self) -> Counter[int]:
        """Images by true class."""
        found: Counter[int] = Counter()
        for true, _, images in self.confusion:
            found[true] += images
        return found

    def recalls(self) -> dict[int, float]:
        hits = {true: images for true, named, images in self.confusion if true == named}
        return {true: hits.get(true, 0) / images for true, images in self.counts().items()}

    def accuracy(self) -> float:
        hits = sum(images for true, named, images in self.confusion if true == named)
        return hits / self.counts().total()

    def accuracies(self, split: str) -> dict[str, float]:
        """Plain accuracy, and the mean recall of the classes that occur."""
        balanced = fmean(self.recalls().values())
        return {f"{split}_accuracy": self.accuracy(), f"{split}_balanced_accuracy": balanced}

    def errors(self) -> dict[str, list[list[float]]]:
        return {
            "confusion": [list(each) for each in self.confusion],
            "calibration": [[n, sure / n, hits / n] for _, n, sure, hits in self.confidence],
        }

    def fits(self, counts: np.ndarray) -> bool:
        """Whether it could come from a site with that many images of each class."""
        return (
            self.counts() == Counter(dict(enumerate(counts.tolist())))
            and all(named <= len(counts) for _, named, _ in self.confusion)
            and all(x < CONFIDENCE_BINS and 0 <= s <= n >= h for x, n, s, h in self.confidence)
            and sum(n for _, n, _, _ in self.confidence) <= counts.sum()
            and len({each[:2] for each in self.confusion}) == len(self.confusion)
            and 0 <= (self.auroc or 0) <= 1
        )


def histogram_shape(classes: int) -> tuple[int, int, int]:
    return classes, 2, int(np.clip(2**15 // classes, 512, 4096))


def histograms(logits: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Counts by class, by whether an image has that class, and by its score for that class.

    Only the bins that hold an image travel, by their numbers.
    """
    if not len(labels):
        return {}
    classes, _, steps = shape = histogram_shape(logits.shape[1])
    with np.errstate(divide="ignore"):
        odds = np.log(chances := _chances(logits)) - np.log1p(-chances) + np.log(classes - 1)
    place = np.arcsinh(odds.clip(-FARTHEST, FARTHEST) / FINEST) / np.arcsinh(FARTHEST / FINEST)
    step, each = np.rint((place + 1) / 2 * (steps - 1)).astype(int), np.arange(classes)
    numbers = np.ravel_multi_index((each, labels[:, None] == each, step), shape)
    bins, counts = np.unique(numbers, return_counts=True)
    return {"bins": bins.astype(np.uint32), "counts": counts.astype(np.uint32)}


def require_histograms(arrays: Mapping[str, np.ndarray], images: np.ndarray) -> None:
    """Raises ValueError unless they count that many images of each class."""
    bins, counts, steps = arrays["bins"], arrays["counts"], histogram_shape(len(images))[2]
    if not (bins.dtype == counts.dtype == np.uint32 and (bins < 2 * len(images) * steps).all()):
        raise ValueError("its histograms have the wrong size or type")
    others, own = np.bincount(bins // steps, counts, 2 * len(images)).reshape(-1, 2).T
    if (own != images).any() or (others != images.sum() - images).any():
        raise ValueError("its histograms do not add up to its images")


def add_histograms(total: np.ndarray, arrays: Mapping[str, np.ndarray]) -> None:
    np.add.at(total.reshape(-1), arrays["bins"], arrays["counts"])


def auroc(counts: np.ndarray) -> float | None:
    """One class against the rest, averaged over those that occur. Scores in one bin are tied."""
    others, own = counts[:, 0], counts[:, 1]
    wins, pairs = (own * (others.cumsum(1) - others / 2)).sum(1), own.sum(1) * others.sum(1)
    return float(np.mean(wins[pairs > 0] / pairs[pairs > 0])) if pairs.any() else None


def clearly_better(one: np.ndarray, other: np.ndarray, labels: np.ndarray, balanced: bool) -> bool:
    """A paired test of two models' logits. Only images on which they disagree are evidence."""
    gains = (named_classes(one) == labels).astype(float) - (named_classes(other) == labels)
    gains /= np.bincount(labels)[labels] if balanced else 1
    return bool(gains.sum() > (ENOUGH_EVIDENCE + 1e-9) * np.linalg.norm(gains))


def named_classes(logits: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(logits).all(1), logits.argmax(1), logits.shape[1])


def _exact_auroc(chances: np.ndarray, labels: np.ndarray) -> float | None:
    areas = []
    for label in np.unique(labels):
        own, others = chances[labels == label, label], np.sort(chances[labels != label, label])
        if len(others):
            beaten = (others.searchsorted(own, "left") + others.searchsorted(own, "right")) / 2
            areas.append(beaten.mean() / len(others))
    return fmean(areas) if areas else None


def _cells(pairs: Counter[tuple[int, int]]) -> tuple[tuple[int, int, int], ...]:
    return tuple((*pair, pairs[pair]) for pair in sorted(pairs))


def _occupied(bins: np.ndarray) -> tuple[Any, ...]:
    return tuple((tenth, *sums) for tenth, sums in enumerate(bins.tolist()) if sums[0])


def _chances(logits: np.ndarray) -> np.ndarray:
    return torch.from_numpy(logits).double().softmax(1).nan_to_num(0).numpy()
