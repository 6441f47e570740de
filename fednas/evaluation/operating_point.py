"""A threshold on one class's probability, chosen on validation images to reach a target."""

import math
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field

from fednas.errors import FedNASError
from fednas.options import Count, NonNegative, Options

Measure = Literal["sensitivity", "specificity"]
ROUNDING = 1e-9


class OperatingPoint(Options):
    """An image gets the positive class from `threshold` up, and otherwise the likeliest other."""

    positive: str
    threshold: NonNegative
    measure: Measure
    target: Annotated[float, Field(gt=0, lt=1)]
    patients: Count  # behind it: those with the class for a sensitivity, else those without

    @classmethod
    def chosen(
        cls,
        positive: str,
        measure: Measure,
        target: float,
        scores: np.ndarray,
        has_class: np.ndarray,
        patients: np.ndarray,
    ) -> Self:
        """Choose the strictest threshold at which a new patient's image is expected to reach it.

        This is conformal prediction with each patient counting once (Lee et al., 2023): the new
        patient is counted too, as if all their images were missed.

        Args:
            scores: Each validation image's probability of the positive class.
            has_class: Whether that is its true class.
            patients: A number from 0 for each image, equal for one patient's.
        """
        # A specificity is the negatives' sensitivity, with the scores turned round.
        sign, counted = (1, has_class) if measure == "sensitivity" else (-1, ~has_class)
        count, needed = len(np.unique(patients[counted])), patients_needed(target)
        if count < needed:
            whose = f"{'with' if measure == 'sensitivity' else 'without'} {positive!r}"
            instead = f", or ask for {math.floor(100 * count / (count + 1)) / 100} at most"
            raise FedNASError(
                f"A {measure} of {target} needs {needed:,} validation patients {whose}, and there "
                f"are {count:,}. Train with more images or a larger val_share"
                f"{instead if count else ''}."
            )
        order = np.argsort(sign * scores[counted])
        ordered, owners = sign * scores[counted][order], patients[counted][order]
        missed = np.cumsum(1 / np.bincount(owners)[owners])
        allowed = (1 - target) * (count + 1) - 1
        last_kept = ordered[min(np.count_nonzero(missed <= allowed + ROUNDING), len(ordered) - 1)]

        # Halfway to the next score, so that no validation image depends on rounding.
        beyond = sign * scores[sign * scores < last_kept]
        next_score = beyond.max() if len(beyond) else min(0, sign)
        threshold = abs(last_kept + next_score) / 2
        if measure == "specificity":
            threshold = max(threshold, np.nextafter(-last_kept, 2))
        return cls(
            positive=positive, threshold=threshold, measure=measure, target=target, patients=count
        )

    def __str__(self) -> str:
        return (
            f"{self.positive!r} from a probability of {self.threshold:.4g}, chosen on "
            f"{self.patients:,} validation patients for a {self.measure} of {self.target}"
        )


def patients_needed(target: float) -> int:
    """Count the fewest patients who support that claim: n of them support n / (n + 1)."""
    return max(1, math.ceil(target / (1 - target) - ROUNDING))


def decided(
    probabilities: np.ndarray, classes: tuple[str, ...], point: OperatingPoint | None
) -> np.ndarray:
    """Give the number of each image's predicted class, from images × classes."""
    if point is None:
        return probabilities.argmax(1)
    positive, others = classes.index(point.positive), probabilities.copy()
    others[:, positive] = -1
    return np.where(probabilities[:, positive] >= point.threshold, positive, others.argmax(1))
