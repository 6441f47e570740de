"""The figures that a site (a hospital, or a simulated client) reports of a model on one split.

They are all that the coordinator learns of single predictions. To protect patients, each figure
covers at least `min_images` images, and is withheld otherwise.
"""

from collections import Counter
from statistics import fmean
from typing import Annotated, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field

from fednas.evaluation import intervals
from fednas.options import Count, CountOrZero, Options

ENOUGH_EVIDENCE = 2.0  # standard errors; five images won and none lost are the fewest that pass

Share = Annotated[float, Field(ge=0, le=1)]
Difference = Annotated[float, Field(ge=-1, le=1)]
# True class, predicted class, images. An output that is no number gets the class after the last.
Cell = tuple[CountOrZero, CountOrZero, Count]


class Predictions(NamedTuple):
    """A model's outputs on some images. They never leave the site."""

    logits: np.ndarray  # images × classes
    labels: np.ndarray

    @property
    def predicted(self) -> np.ndarray:
        """Each image's likeliest class, or one past the last class if its logits are not finite."""
        if not len(self.labels):
            return self.labels
        finite = np.isfinite(self.logits).all(1)
        return np.where(finite, self.logits.argmax(1), self.logits.shape[1])

    @property
    def probabilities(self) -> np.ndarray:
        """The softmax of the logits, in float64. They are 0 where the logits are not finite."""
        return torch.from_numpy(self.logits).double().softmax(1).nan_to_num(0).numpy()

    def recalls(self) -> dict[int, float]:
        """Return the share of each class's images that were predicted rightly, by its number."""
        images = np.bincount(self.labels)
        hits = np.bincount(self.labels[self.predicted == self.labels], minlength=len(images))
        return {int(label): float(hits[label] / images[label]) for label in np.flatnonzero(images)}


class Accuracies(Options):
    """A model's plain and balanced accuracy on some images."""

    accuracy: Share
    balanced_accuracy: Share  # the mean recall of the classes that occur

    @classmethod
    def of(cls, predictions: Predictions, min_images: int) -> Self | None:
        """Compute the figures from a model's outputs, or return None for too few images."""
        images = len(predictions.labels)
        if images < min_images:
            return None
        hits = int(np.sum(predictions.predicted == predictions.labels))
        balanced = fmean(predictions.recalls().values())
        details = cls._details(predictions, min_images)
        return cls(accuracy=hits / images, balanced_accuracy=balanced, **details)

    @classmethod
    def _details(cls, predictions: Predictions, min_images: int) -> dict[str, object]:
        """Compute the further fields of a subclass, by name. This class has none."""
        return {}

    def named(self, split: str) -> dict[str, float]:
        """Return both accuracies as results.json names them: `val_accuracy` for the split "val"."""
        return {
            f"{split}_accuracy": self.accuracy,
            f"{split}_balanced_accuracy": self.balanced_accuracy,
        }


class Metrics(Accuracies):
    """The accuracies, and those rows of the confusion matrix whose classes have enough images."""

    confusion: tuple[Cell, ...] = ()

    @classmethod
    def _details(cls, predictions: Predictions, min_images: int) -> dict[str, object]:
        """Compute the confusion matrix's cells, for the true classes that have enough images."""
        images = np.bincount(predictions.labels)
        cells = Counter(
            zip(predictions.labels.tolist(), predictions.predicted.tolist(), strict=True)
        )
        shown = [cell for cell in sorted(cells) if images[cell[0]] >= min_images]
        return {"confusion": tuple((*cell, cells[cell]) for cell in shown)}

    def fits(self, counts: np.ndarray, min_images: int, exactly: bool) -> bool:
        """Tell whether these figures could be true of a site with that many images of each class.

        Args:
            counts: The site's images in this split, by class.
            exactly: Whether it must have every row that `min_images` allows.
        """
        row_totals: Counter[int] = Counter()
        for label, _, images in self.confusion:
            row_totals[label] += images
        by_class = dict(enumerate(counts.tolist()))
        shown = {label: images for label, images in by_class.items() if images >= min_images}
        hits = sum(images for label, predicted, images in self.confusion if label == predicted)
        hidden = int(counts.sum()) - row_totals.total()
        return (
            (row_totals == shown or not exactly)
            and all(total == by_class.get(label) for label, total in row_totals.items())
            and all(predicted <= len(counts) for _, predicted, _ in self.confusion)
            and len({cell[:2] for cell in self.confusion}) == len(self.confusion)
            and hits <= round(self.accuracy * counts.sum()) <= hits + hidden
        )


class FinalMetrics(Metrics):
    """The figures of the test images, which add those that need each image's probabilities."""

    auroc: Share | None = None  # one class against the rest, averaged over those that occur
    ece: Share = 0.0  # the mean gap between confidence and accuracy (Guo et al., 2017)
    ece_by_chance: Share = 0.0  # what a perfectly calibrated model would show on so few images

    @classmethod
    def _details(cls, predictions: Predictions, min_images: int) -> dict[str, object]:
        """Compute the confusion matrix's cells, the AUROC and the calibration errors."""
        labels = predictions.labels
        probabilities = predictions.probabilities
        # Against a single positive image, an AUROC would be that image's rank.
        outside_largest_class = len(labels) - np.bincount(labels).max()
        auroc = _mean_auroc(probabilities, labels) if outside_largest_class >= min_images else None

        confidence = probabilities.max(1)
        bins = intervals.confidence_bins(confidence)
        images = np.bincount(bins)
        expected_hits = np.bincount(bins, confidence)
        hits = np.bincount(bins, predictions.predicted == labels)
        variances = expected_hits * np.abs(1 - expected_hits / np.maximum(images, 1))
        return super()._details(predictions, min_images) | {
            "auroc": auroc,
            "ece": min(1.0, float(np.abs(expected_hits - hits).sum() / len(labels))),
            "ece_by_chance": float(np.sqrt(2 / np.pi * variances).sum() / len(labels)),
        }


class GainIntervals(Options):
    """The 95% intervals of one model's accuracies less another's, on the same images."""

    accuracy: tuple[Difference, Difference]
    balanced_accuracy: tuple[Difference, Difference]

    @classmethod
    def of(
        cls, first: Predictions, second: Predictions, patients: np.ndarray, min_images: int
    ) -> Self | None:
        """Estimate the gain of the `first` model over the `second`, or None for too few images.

        Args:
            patients: A number from 0 for each image, equal for one patient's.
        """
        labels = first.labels
        if len(labels) < min_images:
            return None
        hits = first.predicted == labels, second.predicted == labels
        plain = intervals.paired_difference(*hits, patients, intervals.even_weights(len(labels)))
        balanced = intervals.paired_difference(*hits, patients, intervals.balancing_weights(labels))
        return cls(
            accuracy=(plain.low, plain.high), balanced_accuracy=(balanced.low, balanced.high)
        )


def is_clearly_better(first: Predictions, second: Predictions, balanced: bool) -> bool:
    """Tell by a paired test whether the `first` model is more accurate than the `second`.

    Only the images on which they differ count. If `balanced`, every class counts alike.
    """
    labels = first.labels
    gains = (first.predicted == labels).astype(float) - (second.predicted == labels)
    if balanced:
        gains /= np.bincount(labels)[labels]
    return bool(gains.sum() > (ENOUGH_EVIDENCE + 1e-9) * np.linalg.norm(gains))


def _mean_auroc(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Average the AUROC of each class among `labels` against the rest, from images × classes."""
    areas = []
    for label in np.unique(labels):
        scores = probabilities[:, label]
        positive = labels == label
        areas.append(intervals.placements(scores[positive], scores[~positive]).mean())
    return fmean(areas)
