"""Made-up cohorts whose true measures are known, for the intervals' coverage."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr, ndtri

from fednas.evaluation import intervals


class Design(NamedTuple):
    positives: int  # patients, as are the negatives
    negatives: int
    images: float = 1  # of a patient, on average
    likeness: float = 0  # the correlation of one patient's scores
    sensitivity: float = 0.8
    specificity: float = 0.9
    spread: float = 1  # of the positives' scores, where the negatives' is 1


def _noise(rng, patients, likeness):
    shared = rng.standard_normal(patients.max() + 1)[patients]
    return np.sqrt(likeness) * shared + np.sqrt(1 - likeness) * rng.standard_normal(len(patients))


def _estimates(design, rng):
    """Draw one cohort, and give each measure's estimate with its true value."""
    count = design.positives + design.negatives
    patients = np.repeat(np.arange(count), rng.geometric(1 / design.images, count))
    positive, noise = patients < design.positives, _noise(rng, patients, design.likeness)
    lower, upper = -ndtri(design.specificity), design.spread * ndtri(design.sensitivity)
    scores = np.where(positive, upper + design.spread * noise, lower + noise)
    hits, called = (scores > 0) == positive, scores > 0
    prevalence, balancing = design.positives / count, intervals.balancing_weights(positive * 1)
    found, cleared = prevalence * design.sensitivity, (1 - prevalence) * design.specificity

    shares = {
        "sensitivity": (positive, design.sensitivity),
        "specificity": (~positive, design.specificity),
        "ppv": (called, found / (found + 1 - prevalence - cleared)),
        "npv": (~called, cleared / (cleared + prevalence - found)),
        "accuracy": (positive | True, found + cleared),
    }
    for name, (among, truth) in shares.items():
        if among.any():
            yield name, intervals.proportion(hits[among], patients[among]), truth
    balanced = (design.sensitivity + design.specificity) / 2
    yield "balanced_accuracy", intervals.balanced_accuracy(hits, positive * 1, patients), balanced
    area = ndtr((upper - lower) / np.hypot(1, design.spread))
    yield "auroc", intervals.auroc(scores, positive, patients), area

    # A second model, which errs on partly the same images and finds fewer positives.
    other_noise = 0.7 * noise + np.sqrt(1 - 0.7**2) * _noise(rng, patients, design.likeness)
    other = np.where(positive, other_noise > -ndtri(design.sensitivity - 0.1), other_noise < -lower)
    even = intervals.even_weights(len(hits))
    yield "gain", intervals.paired_difference(hits, other, patients, even), 0.1 * prevalence
    yield "balanced_gain", intervals.paired_difference(hits, other, patients, balancing), 0.05

    # A model that is calibrated, and one whose accuracy is 0.9 of its confidence.
    confidence = expit(np.abs(2.5 * _noise(rng, patients, design.likeness)))
    for name, factor in ("ece_calibrated", 1), ("ece_too_sure", 0.9):
        right = ndtr(noise) < factor * confidence
        truth = (1 - factor) * MEAN_CONFIDENCE
        yield name, intervals.calibration_error(confidence, right, patients), truth


MEAN_CONFIDENCE = expit(np.abs(2.5 * ndtri(np.linspace(0, 1, 20001)[1:-1]))).mean()


def coverage(design, draws):
    """Give, by measure, the share of intervals that hold the truth, and their mean width."""
    rng, outcomes = np.random.default_rng(0), {}
    for _ in range(draws):
        for name, (_, low, high), truth in _estimates(design, rng):
            outcomes.setdefault(name, []).append((low <= truth <= high, high - low))
    return {name: tuple(np.mean(pairs, 0)) for name, pairs in outcomes.items()}
