"""The measures of evaluation.json, each with its 95% interval."""

from typing import Any

import numpy as np

from fednas.evaluation import intervals
from fednas.evaluation.cases import Cases
from fednas.evaluation.intervals import Estimate

FORMAT = 1
CLASS_MEASURES = ("sensitivity", "specificity", "ppv", "npv", "auroc")


def evaluation_of(cases: Cases) -> dict[str, Any]:
    """Work out every measure, by image and by patient. One that was not tested is None."""
    by_image = _measures(cases)
    by_patient = _measures(cases.by_patient()) if cases.shares_patients else by_image
    point, flags = cases.operating_point, cases.unfamiliar
    return {
        "format": FORMAT,
        **_with_counts(by_image, cases),
        "by_patient": _with_counts(by_patient, cases),
        "unfamiliar": None if flags is None else int(flags.sum()),
        "operating_point": point.model_dump() if point else None,
    }


def _measures(cases: Cases) -> dict[str, Any]:
    hits, patients = cases.predicted == cases.labels, cases.patients
    # Calibration concerns the probabilities, whatever threshold is applied to them.
    likeliest_is_true = cases.probabilities.argmax(1) == cases.labels
    return {
        "accuracy": intervals.proportion(hits, patients),
        "balanced_accuracy": intervals.balanced_accuracy(hits, cases.labels, patients),
        "ece": intervals.calibration_error(cases.probabilities.max(1), likeliest_is_true, patients),
        "classes": {name: _of_class(cases, label) for label, name in enumerate(cases.classes)},
    }


def _of_class(cases: Cases, label: int) -> dict[str, Estimate | None]:
    """Measure one class against all the others."""
    positive, called = cases.labels == label, cases.predicted == label
    measures: dict[str, Estimate | None] = dict.fromkeys(CLASS_MEASURES)
    if not positive.any():
        return measures
    right, denominators = positive == called, {"sensitivity": positive}
    if not positive.all():  # or else both predictive values would be certain beforehand
        denominators |= {"specificity": ~positive, "ppv": called, "npv": ~called}
        measures["auroc"] = intervals.auroc(cases.probabilities[:, label], positive, cases.patients)
    for name, among in denominators.items():
        if among.any():
            measures[name] = intervals.proportion(right[among], cases.patients[among])
    return measures


def _with_counts(measures: dict[str, Any], cases: Cases) -> dict[str, Any]:
    def counts(patients: np.ndarray) -> dict[str, int]:
        return {"images": len(patients), "patients": len(set(patients.tolist()))}

    classes = {
        name: counts(cases.patients[cases.labels == label]) | measures["classes"][name]
        for label, name in enumerate(cases.classes)
    }
    return counts(cases.patients) | measures | {"classes": classes}
