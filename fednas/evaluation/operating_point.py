"""Chooses and applies a threshold on one class's probability, which is called an operating point.

The threshold is chosen on validation images, to reach a wanted sensitivity or specificity.
"""

import math
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field

from fednas.errors import FedNASError
from fednas.options import Count, NonNegative, Options

Measure = Literal["sensitivity", "specificity"]
ROUNDING = 1e-9


class OperatingPoint(Options):
    """A rule that predicts `positive` from `threshold` up, and else the likeliest other class."""

    positive: str
    threshold: NonNegative
    measure: Measure
    target: Annotated[float, Field(gt=0, lt=1)]
    patients: Count  # behind it: those with the class for a sensitivity, else those without

    @classmethod
    def choose(
        cls,
        positive: str,
        measure: Measure,
        target: float,
        scores: np.ndarray,
        has_class: np.ndarray,
        patients: np.ndarray,
    ) -> Self:
        """Choose the tightest threshold at which new patients are expected to reach the target.

        This is conformal prediction with each patient counting once (Lee et al., 2023): the new
        patient is counted too, as if all their images were missed.

        Args:
            positive: The name of the class that the threshold is for.
            measure: What the threshold aims at.
            target: The wanted value of that measure, between 0 and 1.
            scores: Each validation image's probability of the positive class.
            has_class: Whether that is its true class.
            patients: A number from 0 for each image, equal for one patient's.
        """
        # A specificity is the negatives' sensitivity, with the scores turned round.
        sign = 1 if measure == "sensitivity" else -1
        counted = has_class if measure == "sensitivity" else ~has_class
        signed_scores = sign * scores
        patient_count = len(np.unique(patients[counted]))
        _require_enough_patients(positive, measure, target, patient_count)

        order = np.argsort(signed_scores[counted])
        sorted_scores = signed_scores[counted][order]
        sorted_patients = patients[counted][order]
        patients_missed = np.cumsum(1 / np.bincount(sorted_patients)[sorted_patients])
        allowed_misses = (1 - target) * (patient_count + 1) - 1
        images_missed = np.count_nonzero(patients_missed <= allowed_misses + ROUNDING)
        last_kept = sorted_scores[min(images_missed, len(sorted_scores) - 1)]

        # Halfway to the next score, so that no validation image depends on rounding.
        lower_scores = signed_scores[signed_scores < last_kept]
        next_score = lower_scores.max() if len(lower_scores) else min(0, sign)
        threshold = abs(last_kept + next_score) / 2
        if measure == "specificity":  # a score equal to the threshold would count as positive
            threshold = max(threshold, np.nextafter(-last_kept, 2))
        return cls(
            positive=positive,
            threshold=threshold,
            measure=measure,
            target=target,
            patients=patient_count,
        )

    def __str__(self) -> str:
        """Describe the rule in words that can follow "It predicts"."""
        return (
            f"{self.positive!r} from a probability of {self.threshold:.4g}, chosen on "
            f"{self.patients:,} validation patients for a {self.measure} of {self.target}"
        )


def count_patients_needed(target: float) -> int:
    """Count the patients that a sensitivity or specificity needs: n support n / (n + 1)."""
    return max(1, math.ceil(target / (1 - target) - ROUNDING))


def predict_classes(
    probabilities: np.ndarray, classes: tuple[str, ...], point: OperatingPoint | None
) -> np.ndarray:
    """Return the index of each image's predicted class.

    Args:
        probabilities: Images × classes.
        classes: The names of those columns.
        point: The threshold to apply. Without one, the likeliest class is predicted.
    """
    if point is None:
        return probabilities.argmax(1)
    positive = classes.index(point.positive)
    without_positive = probabilities.copy()
    without_positive[:, positive] = -1
    is_positive = probabilities[:, positive] >= point.threshold
    return np.where(is_positive, positive, without_positive.argmax(1))


def _require_enough_patients(
    positive: str, measure: Measure, target: float, patient_count: int
) -> None:
    """Refuse a `target` for the class `positive` that so few validation patients cannot support."""
    needed = count_patients_needed(target)
    if patient_count >= needed:
        return
    relation = "with" if measure == "sensitivity" else "without"
    remedy = "Train with more images or a larger val_share"
    if patient_count:
        supported = math.floor(100 * patient_count / (patient_count + 1)) / 100
        remedy += f", or ask for {supported} at most"
    raise FedNASError(
        f"A {measure} of {target} needs {needed:,} validation patients {relation} {positive!r}, "
        f"and there are {patient_count:,}. {remedy}."
    )
