"""Scores as sums over images, which add up across sites and describe no single image."""

from collections import Counter
from statistics import fmean
from typing import Self

import numpy as np
import torch
from torchmetrics.functional.classification import binary_auroc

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
        pairs, counts = np.unique([labels, named], axis=1, return_counts=True)
        confusion = np.vstack([pairs, counts]).T.tolist()
        if not in_full:
            return cls(confusion=confusion)
        chances = _chances(logits)
        sure = chances.max(1)
        tenths = np.minimum((sure * CONFIDENCE_BINS).astype(int), CONFIDENCE_BINS - 1)
        members = ((int(tenth), tenths == tenth) for tenth in np.unique(tenths))
        right = named == labels
        confidence = [(x, int(at.sum()), sure[at].sum(), int(right[at].sum())) for x, at in members]
        areas = [
            binary_auroc(
                torch.tensor(chances[:, x]), torch.tensor(labels == x), validate_args=False
            )
            for x in np.unique(labels)
            if (labels != x).any()
        ]
        auroc = torch.stack(areas).mean().item() if areas else None
        return cls(confusion=confusion, confidence=tuple(confidence), auroc=auroc)

    @classmethod
    def total(cls, parts: list[Self]) -> Self:
        pairs: Counter[tuple[int, int]] = Counter()
        bins = np.zeros((CONFIDENCE_BINS, 3))
        for part in parts:
            pairs.update({(true, named): images for true, named, images in part.confusion})
            for tenth, *sums in part.confidence:
                bins[tenth] += sums
        return cls(
            confusion=tuple((*pair, pairs[pair]) for pair in sorted(pairs)),
            confidence=tuple((tenth, *sums) for tenth, sums in enumerate(bins.tolist()) if sums[0]),
        )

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


def histograms(logits: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Counts by class, by whether an image has that class, and by its score for that class."""
    counts = np.zeros(histogram_shape(classes), np.min_scalar_type(len(labels)))
    if len(labels):
        with np.errstate(divide="ignore"):
            odds = np.log(chances := _chances(logits)) - np.log1p(-chances) + np.log(classes - 1)
        place = np.arcsinh(odds.clip(-FARTHEST, FARTHEST) / FINEST) / np.arcsinh(FARTHEST / FINEST)
        bins = np.rint((place + 1) / 2 * (counts.shape[2] - 1)).astype(int)
        each = np.arange(classes)
        np.add.at(counts, (each, (labels[:, None] == each).astype(int), bins), 1)
    return counts


def auroc(counts: np.ndarray) -> float | None:
    """One class against the rest, averaged over those that occur. Scores in one bin are tied."""
    others, own = counts[:, 0].astype(float), counts[:, 1].astype(float)
    wins, pairs = (own * (others.cumsum(1) - others / 2)).sum(1), own.sum(1) * others.sum(1)
    return float(np.mean(wins[pairs > 0] / pairs[pairs > 0])) if pairs.any() else None


def clearly_better(one: np.ndarray, other: np.ndarray, labels: np.ndarray, balanced: bool) -> bool:
    """A paired test of two models' logits. Only images on which they disagree are evidence."""
    gains = (named_classes(one) == labels).astype(float) - (named_classes(other) == labels)
    gains /= np.bincount(labels)[labels] if balanced else 1
    return bool(gains.sum() > (ENOUGH_EVIDENCE + 1e-9) * np.linalg.norm(gains))


def named_classes(logits: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(logits).all(1), logits.argmax(1), logits.shape[1])


def _chances(logits: np.ndarray) -> np.ndarray:
    return torch.from_numpy(logits).double().softmax(1).nan_to_num(0).numpy()
