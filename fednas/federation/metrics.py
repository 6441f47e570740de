"""Scores from logits and labels. Every image counts once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc, multiclass_stat_scores

CONFIDENCE_BINS = 10


def accuracies(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Plain accuracy, and the mean recall of the classes that occur."""
    hits, counts = _hits_by_class(logits, labels)
    return (hits.sum() / counts.sum()).item(), (hits / counts).nanmean().item()


def majority_accuracy(train_labels: np.ndarray, test_labels: np.ndarray) -> float:
    """The score of always naming the commonest training class."""
    return float(np.mean(test_labels == np.bincount(train_labels).argmax()))


def class_report(logits: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    """Each class's recall, and one-against-the-rest AUROC averaged over the classes that occur."""
    hits, counts = _hits_by_class(logits, labels)
    chances = _chances(logits)
    areas = [
        binary_auroc(chances[:, label], torch.from_numpy(labels == label), validate_args=False)
        for label in range(len(counts))
        if 0 < counts[label] < len(labels)
    ]
    recalls = zip(hits.tolist(), counts.tolist(), strict=True)
    return {
        "class_recall": [hit / count if count else None for hit, count in recalls],
        "auroc": torch.stack(areas).mean().item() if areas else None,
    }


def confusion(logits: np.ndarray, labels: np.ndarray) -> list[list[int]]:
    """[true class, named class, images], for each pair that occurs."""
    pairs, counts = np.unique([labels, _named_classes(logits)], axis=1, return_counts=True)
    return np.vstack([pairs, counts]).T.tolist()


def calibration(logits: np.ndarray, labels: np.ndarray) -> list[list[float]]:
    """[images, their mean confidence, their accuracy], for each bin of confidence that has some."""
    confidence = _chances(logits).amax(1).numpy()
    right = _named_classes(logits) == labels
    bins = np.minimum((confidence * CONFIDENCE_BINS).astype(int), CONFIDENCE_BINS - 1)
    members = (bins == each for each in np.unique(bins))
    return [
        [int(at.sum()), float(confidence[at].mean()), float(right[at].mean())] for at in members
    ]


def _chances(logits: np.ndarray) -> Tensor:
    return torch.from_numpy(logits).double().softmax(1).nan_to_num(0)


def _named_classes(logits: np.ndarray) -> np.ndarray:
    """An output that is not a number names an extra class, so it is never right."""
    return np.where(np.isfinite(logits).all(1), logits.argmax(1), logits.shape[1])


def _hits_by_class(logits: np.ndarray, labels: np.ndarray) -> tuple[Tensor, Tensor]:
    classes, named = logits.shape[1], _named_classes(logits)
    scores = multiclass_stat_scores(
        torch.tensor(named), torch.tensor(labels), classes + 1, average=None, validate_args=False
    ).double()
    return scores[:classes, 0], scores[:classes, -1]
