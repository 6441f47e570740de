"""Estimates a classifier's measures, with 95% intervals that allow for repeated patients.

All arrays have one value for each image. `patients` is a number from 0, equal for the images of
one patient. `hits` is True where the image was classified rightly. `weights` add up to 1.

Plain normal intervals shrink to nothing when a few images are all right. So each of these is a
small-sample interval, taken at the number of independent images that would give as much evidence.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

TAIL = 0.025  # the probability of missing the truth, on each side
Z = NormalDist().inv_cdf(1 - TAIL)
CONFIDENCE_BINS = 10


class Estimate(NamedTuple):
    """A measure's value, with the ends of its 95% interval."""

    value: float
    low: float
    high: float


def even_weights(images: int) -> np.ndarray:
    """Return equal weights, adding up to 1, for that number of images."""
    return np.full(images, 1 / images)


def balancing_weights(labels: np.ndarray) -> np.ndarray:
    """Weigh images by their class numbers, so that each class that occurs counts alike."""
    counts = np.bincount(labels)
    return 1 / (counts[labels] * np.count_nonzero(counts))


def proportion(
    hits: np.ndarray, patients: np.ndarray, weights: np.ndarray | None = None
) -> Estimate:
    """Estimate the share of hits, by Clopper and Pearson's interval (Korn and Graubard, 1998).

    Without `weights`, all images count alike.
    """
    share = float(np.average(hits, weights=weights))
    if weights is None:
        weights = even_weights(len(hits))
    images = _count_effective_images(hits - share, patients, weights)
    successes = share * images
    failures = (1 - share) * images
    low = betaincinv(successes, failures + 1, TAIL) if hits.any() else 0
    high = 1 if hits.all() else betaincinv(successes + 1, failures, 1 - TAIL)
    return Estimate(share, float(low), float(high))


def balanced_accuracy(hits: np.ndarray, labels: np.ndarray, patients: np.ndarray) -> Estimate:
    """Estimate the mean recall of the classes that occur among `labels`, the true classes."""
    value, low, high = proportion(hits, patients, balancing_weights(labels))
    # It is no surer than any one of its terms, such as a rare class whose images were all right.
    class_masks = (labels == label for label in np.unique(labels))
    recalls = [proportion(hits[mask], patients[mask]) for mask in class_masks]
    below = max(recall.value - recall.low for recall in recalls) / len(recalls)
    above = max(recall.high - recall.value for recall in recalls) / len(recalls)
    return Estimate(value, max(0.0, min(low, value - below)), min(1.0, max(high, value + above)))


def placements(scores: np.ndarray, other_scores: np.ndarray) -> np.ndarray:
    """Return, for each of `scores`, the share of `other_scores` below it. A tie counts as half."""
    ordered = np.sort(other_scores)
    below = ordered.searchsorted(scores)
    below_or_equal = ordered.searchsorted(scores, "right")
    return (below + below_or_equal) / 2 / len(other_scores)


def auroc(scores: np.ndarray, positive: np.ndarray, patients: np.ndarray) -> Estimate:
    """Estimate the area under the ROC curve, by Newcombe's score interval (2006).

    That interval assumes a shape for the curve. It is widened wherever the scores themselves show
    a larger variance (Obuchowski, 1997).

    Args:
        scores: Each image's probability of the class.
        positive: Whether each image has the class. Some must, and some must not.
    """
    from scipy.optimize import brentq  # slow to import

    negatives_below = placements(scores[positive], scores[~positive])
    area = float(negatives_below.mean())
    residuals = np.empty(len(scores))
    residuals[positive] = negatives_below - area
    residuals[~positive] = 1 - placements(scores[~positive], scores[positive]) - area
    weights = 2 * balancing_weights(positive.astype(int))
    positives, negatives = (
        _count_effective_images(residuals[side], patients[side], weights[side])
        for side in (positive, ~positive)
    )

    def variance(true_area: float) -> float:
        """Return the variance of the estimate, if the area is really `true_area`."""
        shape = (1 - true_area) / (2 - true_area) + true_area / (1 + true_area)
        pairs = 1 + ((positives + negatives) / 2 - 1) * shape
        return true_area * (1 - true_area) * pairs / (positives * negatives)

    inflation = 1.0
    if 0 < area < 1:
        inflation = max(1, _sum_patient_squares(weights * residuals, patients) / variance(area))

    def excess(true_area: float) -> float:
        """Return by how much `true_area` lies outside the interval. It is 0 at both ends."""
        return abs(true_area - area) - Z * math.sqrt(inflation * variance(true_area))

    # At an area of 0 or 1, the area itself is a root too.
    inside = min(max(area, 1e-12), 1 - 1e-12)
    low = brentq(excess, 0, inside) if area > 0 else 0.0
    high = brentq(excess, inside, 1) if area < 1 else 1.0
    return Estimate(area, low, high)


def confidence_bins(confidence: np.ndarray) -> np.ndarray:
    """Return the number, from 0 to 9, of the bin of width 0.1 that holds each probability."""
    return np.minimum((confidence * CONFIDENCE_BINS).astype(int), CONFIDENCE_BINS - 1)


def calibration_error(confidence: np.ndarray, hits: np.ndarray, patients: np.ndarray) -> Estimate:
    """Estimate the mean gap between confidence and accuracy, over ten bins (Guo et al., 2017).

    Chance opens a gap in every bin, so the value is too high on few images. The interval's lower
    end allows for that, and is 0 where the model may be perfectly calibrated.

    Args:
        confidence: Each image's highest probability.
        hits: Whether that probability's class is the true one.
    """
    bins = confidence_bins(confidence)
    gaps = (hits - confidence) / len(hits)
    bin_gaps = np.bincount(bins, gaps)
    error = min(1.0, float(np.abs(bin_gaps).sum()))

    bin_masks = (bins == number for number in np.unique(bins))
    variances = [_sum_patient_squares(gaps[mask], patients[mask]) for mask in bin_masks]
    error_by_chance = math.sqrt(2 / math.pi) * float(np.sqrt(variances).sum())
    residuals = np.sign(bin_gaps)[bins] * gaps - error / len(hits)
    margin = Z * math.sqrt(_sum_patient_squares(residuals, patients))
    # A few confident images that were all right show no variance, and prove little.
    accuracy = proportion(hits, patients)
    above = max(margin, accuracy.value - accuracy.low)
    return Estimate(error, max(0.0, error - error_by_chance - margin), min(1.0, error + above))


def paired_difference(
    hits: np.ndarray, other_hits: np.ndarray, patients: np.ndarray, weights: np.ndarray
) -> Estimate:
    """Estimate by how much one model's share of hits exceeds another's, on the same images.

    As in Bonett and Price (2012), the interval adds two made-up patients: one for whom only the
    first model is right, and one for whom only the other is.
    """
    gains = hits.astype(float) - other_hits
    difference = float(weights @ gains)
    added_weight = _sum_patient_squares(weights, patients)  # that of a typical patient
    total_weight = 1 + 2 * added_weight
    centre = difference / total_weight
    squares = _sum_patient_squares(weights * (gains - centre), patients)
    squares += added_weight**2 * ((1 - centre) ** 2 + (1 + centre) ** 2)
    margin = Z * math.sqrt(squares) / total_weight
    return Estimate(difference, max(-1.0, centre - margin), min(1.0, centre + margin))


def _count_effective_images(
    residuals: np.ndarray, patients: np.ndarray, weights: np.ndarray
) -> float:
    """Count the independent images whose mean would vary as much as these images' mean does.

    One made-up patient, whose images are all alike, joins the real ones. So where the images show
    no variance, each patient counts as one image. Without shared patients, it changes nothing.

    Args:
        residuals: Each image's value, less the weighted mean of all.
    """
    patient_weight = _sum_patient_squares(weights, patients)
    image_variance = weights @ np.square(residuals) + patient_weight
    mean_variance = _sum_patient_squares(weights * residuals, patients) + patient_weight**2
    return float(min(image_variance / mean_variance, 1 / np.square(weights).sum()))


def _sum_patient_squares(values: np.ndarray, patients: np.ndarray) -> float:
    """Add up each patient's values, and then the squares of those sums."""
    return float(np.square(np.bincount(patients, values)).sum())
