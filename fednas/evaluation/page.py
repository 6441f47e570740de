"""Renders report.html, the page on which a clinician reads a model's evaluation.

`Cases` holds the model's probabilities for the labelled test images. The page is one file, made
from the template page.html. It loads nothing, and runs no script.
"""

import base64
import io
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image

import fednas
from fednas.evaluation import intervals
from fednas.evaluation.cases import Cases
from fednas.evaluation.intervals import Estimate

ERRORS_SHOWN = 8
CURVES_SHOWN = 12
CONFUSIONS_SHOWN = 30
WIDEST_MATRIX = 16  # classes. With more, the commonest confusions are listed
PICTURE_SIDE = 256
MAP_COLOUR = (255, 176, 0)


class Cohort(NamedTuple):
    """The images of one split, such as the training set: each one's class and patient."""

    labels: np.ndarray
    patients: np.ndarray  # numbers, equal for one patient's images

    def count_cases(self, label: int | None = None) -> tuple[int, int]:
        """Count the patients and the images of the class with index `label`, or of all classes."""
        patients = self.patients if label is None else self.patients[self.labels == label]
        return len(np.unique(patients)), len(patients)


class Mistake(NamedTuple):
    """A misclassified image that the page shows."""

    case: int  # its index among the cases
    pixels: np.ndarray  # uint8, channels × height × width
    evidence: np.ndarray | None  # for the predicted class over the true one, on a coarser grid


class ReliabilityBin(NamedTuple):
    """The images whose highest probability falls into one bin: a point of the reliability curve."""

    images: int
    confidence: float  # the mean of those probabilities
    accuracy: Estimate


def find_most_confident_errors(cases: Cases) -> np.ndarray:
    """Return the indices of the misclassified images to show, the most confident first."""
    wrong = np.flatnonzero(cases.predicted != cases.labels)
    true_probability = cases.probabilities[wrong, cases.labels[wrong]]
    confidence = cases.probabilities[wrong, cases.predicted[wrong]]
    return wrong[np.lexsort((true_probability, -confidence))][:ERRORS_SHOWN]


def render_page(
    cases: Cases,
    measures: Mapping[str, Any],
    facts: Mapping[str, str],
    cohorts: Mapping[str, Cohort],
    cautions: Sequence[str],
    mistakes: Sequence[Mistake],
    map_note: str,
) -> str:
    """Return the page's HTML.

    Args:
        measures: The cases' measures, as evaluation.json has them.
        facts: What was evaluated, and on what, by heading.
        cohorts: By the split's name. The test images come last.
        cautions: What a reader must know before quoting a figure.
        mistakes: The misclassified images to show.
        map_note: What the maps of those images show, or why there are none.
    """
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"percent": _format_percent, "whole": "{:,}".format}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    has_matrix = len(cases.classes) <= WIDEST_MATRIX
    return template.render(
        version=fednas.__version__,
        cases=cases,
        evaluation=measures,
        facts=facts,
        cohorts=cohorts,
        cautions=cautions,
        map_note=map_note,
        matrix=_confusion_matrix(cases) if has_matrix else None,
        confusions=[] if has_matrix else _commonest_confusions(cases),
        curves=_roc_curves(cases, measures["classes"]),
        reliability=_reliability_bins(cases),
        errors=int(np.sum(cases.predicted != cases.labels)),
        mistakes=[{"case": mistake.case, "pictures": _draw(mistake)} for mistake in mistakes],
    )


def _format_percent(share: float) -> str:
    """Format a share as a percentage with one decimal, without rounding it up to a certainty."""
    text = f"{100 * share:.1f}"
    return ">99.9" if text == "100.0" and share < 1 else text


def _confusion_matrix(cases: Cases) -> list[list[int]]:
    """Count the images by true class (rows) and predicted class (columns)."""
    matrix = np.zeros((len(cases.classes), len(cases.classes)), int)
    np.add.at(matrix, (cases.labels, cases.predicted), 1)
    return matrix.tolist()


def _commonest_confusions(cases: Cases) -> list[tuple[list[int], int]]:
    """List the commonest wrong pairs of a true and a predicted class, with their image counts."""
    wrong_pairs = np.c_[cases.labels, cases.predicted][cases.labels != cases.predicted]
    pairs, counts = np.unique(wrong_pairs, axis=0, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:CONFUSIONS_SHOWN]
    return list(zip(pairs[commonest].tolist(), counts[commonest].tolist(), strict=True))


def _roc_curves(cases: Cases, class_measures: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return each class's ROC curve as SVG points, with its name and measures.

    Where there are too many classes for all, those with the lowest AUROC are taken.

    Args:
        class_measures: Each class's measures, by its name.
    """
    from sklearn.metrics import roc_curve  # slow to import

    tested = [name for name in cases.classes if class_measures[name]["auroc"]]
    weakest = sorted(tested, key=lambda name: class_measures[name]["auroc"])[:CURVES_SHOWN]
    curves = []
    for name in sorted(weakest, key=cases.classes.index):
        label = cases.classes.index(name)
        alarms, recalls, _ = roc_curve(cases.labels == label, cases.probabilities[:, label])
        points = (
            f"{100 * alarm:.1f},{100 * (1 - recall):.1f}"
            for alarm, recall in zip(alarms, recalls, strict=True)
        )
        distinct_points = " ".join(dict.fromkeys(points))
        curves.append({"name": name, "points": distinct_points, **class_measures[name]})
    return curves


def _reliability_bins(cases: Cases) -> list[ReliabilityBin]:
    """Group the images by their highest probability, and estimate each group's accuracy."""
    confidence = cases.probabilities.max(1)
    hits = cases.probabilities.argmax(1) == cases.labels
    bin_numbers = intervals.confidence_bins(confidence)
    bins = []
    for number in np.unique(bin_numbers):
        in_bin = bin_numbers == number
        accuracy = intervals.proportion(hits[in_bin], cases.patients[in_bin])
        bins.append(ReliabilityBin(in_bin.sum(), confidence[in_bin].mean(), accuracy))
    return bins


def _draw(mistake: Mistake) -> list[str]:
    """Draw a misclassified image, and a copy under any map of its evidence, as base64 JPEGs."""
    pixels = mistake.pixels if len(mistake.pixels) == 3 else mistake.pixels[:1].repeat(3, 0)
    picture = Image.fromarray(pixels.transpose(1, 2, 0))
    width, height = (max(1, side * PICTURE_SIDE // max(picture.size)) for side in picture.size)
    picture = picture.resize((width, height), Image.Resampling.BICUBIC)
    if mistake.evidence is None:
        return [_encode_jpeg(picture)]
    strength = mistake.evidence.clip(0) / max(mistake.evidence.max(), 1e-12)
    mask = Image.fromarray(np.uint8(180 * strength)).resize(picture.size, Image.Resampling.BILINEAR)
    dimmed = picture.convert("L").point(lambda level: 0.7 * level).convert("RGB")
    marked = Image.composite(Image.new("RGB", picture.size, MAP_COLOUR), dimmed, mask)
    return [_encode_jpeg(picture), _encode_jpeg(marked)]


def _encode_jpeg(picture: Image.Image) -> str:
    """Return a picture as a JPEG file in base64, for a data URL."""
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=90)
    return base64.b64encode(file.getvalue()).decode()
