"""Scores from logits and labels. Every image counts once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc, multiclass_stat_scores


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
    chances = torch.from_numpy(logits).double().softmax(1).nan_to_num(0)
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


def _hits_by_class(logits: np.ndarray, labels: np.ndarray) -> tuple[Tensor, Tensor]:
    classes = logits.shape[1]
    # An output that is not a number names an extra class, so it is never right.
    named = np.where(np.isfinite(logits).all(1), logits.argmax(1), classes)
    scores = multiclass_stat_scores(
        torch.tensor(named), torch.tensor(labels), classes + 1, average=None, validate_args=False
    ).double()
    return scores[:classes, 0], scores[:classes, -1]
