"""A site's figures for one model on one split. Each covers at least `min_images` images."""

from collections import Counter
from statistics import fmean
from typing import Annotated, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field

from fednas.evaluation import intervals
from fednas.options import Count, CountOrZero, Options

ENOUGH_EVIDENCE = 2.0  # standard errors; five images won and none lost are the least that pass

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
        if not len(self.labels):
            return self.labels
        finite = np.isfinite(self.logits).all(1)
        return np.where(finite, self.logits.argmax(1), self.logits.shape[1])

    @property
    def probabilities(self) -> np.ndarray:
        return torch.from_numpy(self.logits).double().softmax(1).nan_to_num(0).numpy()

    def recalls(self) -> dict[int, float]:
        """Give the share of each class's images that were predicted rightly."""
        images = np.bincount(self.labels)
        hits = np.bincount(self.labels[self.predicted == self.labels], minlength=len(images))
        return {int(label): float(hits[label] / images[label]) for label in np.flatnonzero(images)}


class Accuracies(Options):
    accuracy: Share
    balanced_accuracy: Share  # the mean recall of the classes that occur

    @classmethod
    def of(cls, predictions: Predictions, min_images: int) -> Self | None:
        """Work the figures out, or give None for too few images."""
        images = len(predictions.labels)
        if images < min_images:
            return None
        hits = int(np.sum(predictions.predicted == predictions.labels))
        balanced = fmean(predictions.recalls().values())
        details = cls._details(predictions, min_images)
        return cls(accuracy=hits / images, balanced_accuracy=balanced, **details)

    @classmethod
    def _details(cls, predictions: Predictions, min_images: int) -> dict[str, object]:
        return {}

    def named(self, split: str) -> dict[str, float]:
        """Give both under the names that results have, such as `val_accuracy`."""
        return {
            f"{split}_accuracy": self.accuracy,
            f"{split}_balanced_accuracy": self.balanced_accuracy,
        }


class Metrics(Accuracies):
    """With the rows of the confusion matrix whose classes have enough images."""

    confusion: tuple[Cell, ...] = ()

    @classmethod
    def _details(cls, predictions: Predictions, min_images: int) -> dict[str, object]:
        images = np.bincount(predictions.labels)
        cells = Counter(
            zip(predictions.labels.tolist(), predictions.predicted.tolist(), strict=True)
        )
        shown = [cell for cell in sorted(cells) if images[cell[0]] >= min_images]
        return {"confusion": tuple((*cell, cells[cell]) for cell in shown)}

    def fits(self, counts: np.ndarray, min_images: int, exactly: bool) -> bool:
        """Tell whether it could come from a site with that many images of each class.

        Args:
            exactly: Whether it must have every row that `min_images` allows.
        """
        rows: Counter[int] = Counter()
        for label, _, images in self.confusion:
            rows[label] += images
        by_class = dict(enumerate(counts.tolist()))
        shown = {label: images for label, images in by_class.items() if images >= min_images}
        hits = sum(images for label, predicted, images in self.confusion if label == predicted)
        hidden = int(counts.sum()) - rows.total()
        return (
            (rows == shown or not exactly)
            and all(rows[label] == by_class.get(label) for label in rows)
            and all(predicted <= len(counts) for _, predicted, _ in self.confusion)
            and len({cell[:2] for cell in self.confusion}) == len(self.confusion)
            and hits <= round(self.accuracy * counts.sum()) <= hits + hidden
        )


class FinalMetrics(Metrics):
    """For test images: also the figures that need each image's probabilities."""

    auroc: Share | None = None  # one class against the rest, averaged over those that occur
    ece: Share = 0.0  # the mean gap between confidence and accuracy (Guo et al., 2017)
    ece_by_chance: Share = 0.0  # what a perfectly calibrated model would show on so few images

    @classmethod
    def _details(cls, predictions: Predictions, min_images: int) -> dict[str, object]:
        labels, probabilities = predictions.labels, predictions.probabilities
        # Against a single positive image, an AUROC would be that image's rank.
        outside_largest_class = len(labels) - np.bincount(labels).max()
        auroc = _auroc(probabilities, labels) if outside_largest_class >= min_images else None

        confidence = probabilities.max(1)
        bins = intervals.confidence_bins(confidence)
        images, expected_hits = np.bincount(bins), np.bincount(bins, confidence)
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
        """Work them out, or give None for too few images."""
        labels = first.labels
        if len(labels) < min_images:
            return None
        hits = first.predicted == labels, second.predicted == labels
        plain, balanced = (
            intervals.paired_difference(*hits, patients, weights)[1:]
            for weights in (
                intervals.even_weights(len(labels)),
                intervals.balancing_weights(labels),
            )
        )
        return cls(accuracy=plain, balanced_accuracy=balanced)


def clearly_better(first: Predictions, second: Predictions, balanced: bool) -> bool:
    """Test in pairs whether the first model is better. Only images on which they differ count."""
    labels = first.labels
    gains = (first.predicted == labels).astype(float) - (second.predicted == labels)
    if balanced:
        gains /= np.bincount(labels)[labels]
    return bool(gains.sum() > (ENOUGH_EVIDENCE + 1e-9) * np.linalg.norm(gains))


def _auroc(probabilities: np.ndarray, labels: np.ndarray) -> float:
    def area(label: int) -> float:
        scores, positive = probabilities[:, label], labels == label
        return intervals.placements(scores[positive], scores[~positive]).mean()

    return fmean(map(area, np.unique(labels)))
