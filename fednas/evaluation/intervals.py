"""Figures with 95% intervals that allow for one patient's images being alike.

Every argument named `patients` has a number from 0 for each image, equal for one patient's.
Plain normal intervals shrink to nothing when a few images are all right, so each of these is a
small-sample interval, at the number of independent images that would give as much evidence.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

TAIL = 0.025  # the chance of missing the truth, on each side
Z = NormalDist().inv_cdf(1 - TAIL)
CONFIDENCE_BINS = 10


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def even_weights(images: int) -> np.ndarray:
    return np.full(images, 1 / images)


def balancing_weights(labels: np.ndarray) -> np.ndarray:
    """Weigh images so that the weights add up to 1, and each class that occurs counts alike."""
    counts = np.bincount(labels)
    return 1 / (counts[labels] * np.count_nonzero(counts))


def proportion(
    hits: np.ndarray, patients: np.ndarray, weights: np.ndarray | None = None
) -> Estimate:
    """Estimate a share, by Clopper and Pearson's interval as in Korn and Graubard (1998).

    Args:
        hits: Whether each image counts towards the share.
        weights: Each image's, adding up to 1. By default all count alike.
    """
    share = float(np.average(hits, weights=weights))
    weights = even_weights(len(hits)) if weights is None else weights
    images = _effective_images(hits - share, patients, weights)
    won, lost = share * images, (1 - share) * images
    low = betaincinv(won, lost + 1, TAIL) if hits.any() else 0
    high = betaincinv(won + 1, lost, 1 - TAIL) if not hits.all() else 1
    return Estimate(share, float(low), float(high))


def balanced_accuracy(hits: np.ndarray, labels: np.ndarray, patients: np.ndarray) -> Estimate:
    """Estimate the mean recall of the classes that occur."""
    value, low, high = proportion(hits, patients, balancing_weights(labels))
    # It is no surer than any one of its terms, such as a rare class whose images were all right.
    recalls = [proportion(hits[labels == x], patients[labels == x]) for x in np.unique(labels)]
    below = max(recall.value - recall.low for recall in recalls) / len(recalls)
    above = max(recall.high - recall.value for recall in recalls) / len(recalls)
    return Estimate(value, max(0.0, min(low, value - below)), min(1.0, max(high, value + above)))


def placements(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Give the share of `others` below each score. A tie counts as half."""
    ordered = np.sort(others)
    return (ordered.searchsorted(scores) + ordered.searchsorted(scores, "right")) / 2 / len(others)


def auroc(scores: np.ndarray, positive: np.ndarray, patients: np.ndarray) -> Estimate:
    """Estimate the area under the ROC curve, by Newcombe's score interval (2006).

    That interval assumes a shape for the curve. It is widened wherever the scores themselves show
    a larger variance (Obuchowski, 1997).

    Args:
        positive: Whether each image has the class. Some must, and some must not.
    """
    from scipy.optimize import brentq  # slow to import

    beaten = placements(scores[positive], scores[~positive])
    area = float(beaten.mean())
    residuals = np.empty(len(scores))
    residuals[positive] = beaten - area
    residuals[~positive] = 1 - placements(scores[~positive], scores[positive]) - area
    weights = 2 * balancing_weights(positive.astype(int))
    positives, negatives = (
        _effective_images(residuals[side], patients[side], weights[side])
        for side in (positive, ~positive)
    )

    def variance(area: float) -> float:
        shape = (1 - area) / (2 - area) + area / (1 + area)
        pairs = 1 + ((positives + negatives) / 2 - 1) * shape
        return area * (1 - area) * pairs / (positives * negatives)

    inflation = 1.0
    if 0 < area < 1:
        inflation = max(1, _summed_squares(weights * residuals, patients) / variance(area))

    def excess(candidate: float) -> float:
        return abs(candidate - area) - Z * math.sqrt(inflation * variance(candidate))

    # At an area of 0 or 1, the area itself is a root too.
    inside = min(max(area, 1e-12), 1 - 1e-12)
    low = brentq(excess, 0, inside) if area > 0 else 0.0
    high = brentq(excess, inside, 1) if area < 1 else 1.0
    return Estimate(area, low, high)


def confidence_bins(confidence: np.ndarray) -> np.ndarray:
    return np.minimum((confidence * CONFIDENCE_BINS).astype(int), CONFIDENCE_BINS - 1)


def calibration_error(confidence: np.ndarray, hits: np.ndarray, patients: np.ndarray) -> Estimate:
    """Estimate the mean gap between confidence and accuracy, over ten bins (Guo et al., 2017).

    Chance opens a gap in every bin, so the value is too high on few images. The interval's lower
    end allows for that, and is 0 where the model may be perfectly calibrated.

    Args:
        confidence: Each image's highest probability.
        hits: Whether that probability's class is the true one.
    """
    bins, gaps = confidence_bins(confidence), (hits - confidence) / len(hits)
    error = min(1.0, float(np.abs(np.bincount(bins, gaps)).sum()))
    deviations = np.sqrt([_summed_squares(gaps[bins == x], patients[bins == x]) for x in {*bins}])
    by_chance = math.sqrt(2 / math.pi) * deviations.sum()
    signs = np.sign(np.bincount(bins, gaps))[bins]
    margin = Z * math.sqrt(_summed_squares(signs * gaps - error / len(hits), patients))
    # A few confident images that were all right show no variance, and prove little.
    accuracy = proportion(hits, patients)
    above = max(margin, accuracy.value - accuracy.low)
    return Estimate(error, max(0.0, float(error - by_chance - margin)), min(1.0, error + above))


def paired_difference(
    hits: np.ndarray, other_hits: np.ndarray, patients: np.ndarray, weights: np.ndarray
) -> Estimate:
    """Estimate by how much one model's share of hits exceeds another's, on the same images.

    As in Bonett and Price (2012), one patient won and one lost are added for the interval.

    Args:
        weights: Each image's, adding up to 1.
    """
    gains = hits.astype(float) - other_hits
    difference, added = float(weights @ gains), _summed_squares(weights, patients)
    centre = difference / (1 + 2 * added)
    squares = _summed_squares(weights * (gains - centre), patients)
    squares += added**2 * ((1 - centre) ** 2 + (1 + centre) ** 2)
    margin = Z * math.sqrt(squares) / (1 + 2 * added)
    return Estimate(difference, max(-1.0, centre - margin), min(1.0, centre + margin))


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """Average independent estimates, by adding their margins' squares (Zou and Donner, 2008)."""
    mean = fmean(estimate.value for estimate in estimates)
    below = math.hypot(*(estimate.value - estimate.low for estimate in estimates))
    above = math.hypot(*(estimate.high - estimate.value for estimate in estimates))
    return Estimate(mean, mean - below / len(estimates), mean + above / len(estimates))


def _effective_images(residuals: np.ndarray, patients: np.ndarray, weights: np.ndarray) -> float:
    """Count the independent images whose mean would vary as much as these images' does.

    One made-up patient, whose images are all alike, joins the real ones. So where the images show
    no variance, each patient counts as one image. Without shared patients, it changes nothing.
    """
    patient_weight = _summed_squares(weights, patients)
    of_one_image = weights @ np.square(residuals) + patient_weight
    of_the_mean = _summed_squares(weights * residuals, patients) + patient_weight**2
    return float(min(of_one_image / of_the_mean, 1 / np.square(weights).sum()))


def _summed_squares(values: np.ndarray, patients: np.ndarray) -> float:
    """Add up each patient's values, and then the squares of those sums."""
    return float(np.square(np.bincount(patients, values)).sum())
