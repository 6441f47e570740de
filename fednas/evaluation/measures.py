"""Computes the measures of evaluation.json, each as its value and the ends of its 95% interval.

`Cases` holds a model's probabilities for labelled test images, with each image's patient.
"""

from typing import Any

import numpy as np

from fednas.evaluation import intervals
from fednas.evaluation.cases import Cases
from fednas.evaluation.intervals import Estimate

FORMAT = 1
CLASS_MEASURES = ("sensitivity", "specificity", "ppv", "npv", "auroc")


def compute_measures(cases: Cases) -> dict[str, Any]:
    """Compute every measure, by image and by patient. One that was not tested is None."""
    by_image = _estimate_all(cases)
    by_patient = _estimate_all(cases.by_patient()) if cases.shares_patients else by_image
    return {
        "format": FORMAT,
        **_add_counts(by_image, cases),
        "by_patient": _add_counts(by_patient, cases),
        "unfamiliar": None if cases.unfamiliar is None else int(cases.unfamiliar.sum()),
        "operating_point": cases.operating_point.model_dump() if cases.operating_point else None,
    }


def _estimate_all(cases: Cases) -> dict[str, Any]:
    """Estimate both accuracies, the calibration error, and each class's measures."""
    hits = cases.predicted == cases.labels
    # Calibration concerns the probabilities, whatever threshold is applied to them.
    confidence = cases.probabilities.max(1)
    likeliest_is_true = cases.probabilities.argmax(1) == cases.labels
    return {
        "accuracy": intervals.proportion(hits, cases.patients),
        "balanced_accuracy": intervals.balanced_accuracy(hits, cases.labels, cases.patients),
        "ece": intervals.calibration_error(confidence, likeliest_is_true, cases.patients),
        "classes": {
            name: _estimate_class(cases, label) for label, name in enumerate(cases.classes)
        },
    }


def _estimate_class(cases: Cases, label: int) -> dict[str, Estimate | None]:
    """Estimate the measures of the class with index `label`, against all the other classes."""
    positive = cases.labels == label
    predicted_positive = cases.predicted == label
    measures: dict[str, Estimate | None] = dict.fromkeys(CLASS_MEASURES)
    if not positive.any():
        return measures
    denominators = {"sensitivity": positive}
    if not positive.all():  # or else both predictive values would be certain beforehand
        denominators["specificity"] = ~positive
        denominators["ppv"] = predicted_positive
        denominators["npv"] = ~predicted_positive
        measures["auroc"] = intervals.auroc(cases.probabilities[:, label], positive, cases.patients)
    hits = positive == predicted_positive
    for name, mask in denominators.items():
        if mask.any():
            measures[name] = intervals.proportion(hits[mask], cases.patients[mask])
    return measures


def _add_counts(measures: dict[str, Any], cases: Cases) -> dict[str, Any]:
    """Return `measures` with the numbers of images and patients, overall and for each class."""
    classes = {
        name: _count(cases.patients[cases.labels == label]) | measures["classes"][name]
        for label, name in enumerate(cases.classes)
    }
    return _count(cases.patients) | measures | {"classes": classes}


def _count(patients: np.ndarray) -> dict[str, int]:
    """Count the images and the distinct patients, given a patient's number for each image."""
    return {"images": len(patients), "patients": len(np.unique(patients))}
