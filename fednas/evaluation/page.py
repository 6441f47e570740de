"""One page about a model's evaluation, for a clinician. It loads nothing, and runs no script."""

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

ERRORS_SHOWN, CURVES_SHOWN, CONFUSIONS_SHOWN = 8, 12, 30
WIDEST_MATRIX = 16  # classes. With more, the commonest confusions are listed
PICTURE_SIDE = 256
MAP_COLOUR = (255, 176, 0)


class Cohort(NamedTuple):
    """One split's images: each one's class number, and a number for its patient."""

    labels: np.ndarray
    patients: np.ndarray

    def counts(self, label: int | None = None) -> tuple[int, int]:
        """Count the patients and the images of one class, or of all."""
        patients = self.patients if label is None else self.patients[self.labels == label]
        return len(np.unique(patients)), len(patients)


class Mistake(NamedTuple):
    case: int  # its place among the cases
    pixels: np.ndarray  # uint8, channels × height × width
    evidence: np.ndarray | None  # for the predicted class over the true one, on a coarser grid


def most_confident_errors(cases: Cases) -> np.ndarray:
    """Give the places of the errors that the page shows."""
    wrong = np.flatnonzero(cases.predicted != cases.labels)
    truth = cases.probabilities[wrong, cases.labels[wrong]]
    confidence = cases.probabilities[wrong, cases.predicted[wrong]]
    return wrong[np.lexsort((truth, -confidence))][:ERRORS_SHOWN]


def page_of(
    cases: Cases,
    evaluation: Mapping[str, Any],
    facts: Mapping[str, str],
    cohorts: Mapping[str, Cohort],
    cautions: Sequence[str],
    mistakes: Sequence[Mistake],
    map_note: str,
) -> str:
    """Write the page as HTML.

    Args:
        evaluation: The cases' measures, as evaluation.json has them.
        facts: What was evaluated, and on what, by heading.
        cohorts: By the split's name. The scored images come last.
        cautions: What a reader must know before quoting a figure.
        map_note: What the maps of the mistakes show, or why there are none.
    """
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"percent": _percent, "whole": "{:,}".format}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        version=fednas.__version__,
        cases=cases,
        evaluation=evaluation,
        facts=facts,
        cohorts=cohorts,
        cautions=cautions,
        map_note=map_note,
        **_confusions(cases),
        curves=_roc_curves(cases, evaluation["classes"]),
        reliability=_reliability(cases),
        errors=int(np.sum(cases.predicted != cases.labels)),
        mistakes=[_shown(mistake) for mistake in mistakes],
    )


def _percent(share: float) -> str:
    """Never rounds to a certainty that is not there."""
    text = f"{100 * share:.1f}"
    return ">99.9" if text == "100.0" and share < 1 else text


def _confusions(cases: Cases) -> dict[str, Any]:
    if len(cases.classes) > WIDEST_MATRIX:
        pairs = np.c_[cases.labels, cases.predicted][cases.labels != cases.predicted]
        cells, counts = np.unique(pairs, axis=0, return_counts=True)
        commonest = np.argsort(-counts, kind="stable")[:CONFUSIONS_SHOWN]
        return {"matrix": None, "confusions": [(*cells[at], counts[at]) for at in commonest]}
    matrix = np.zeros((len(cases.classes),) * 2, int)
    np.add.at(matrix, (cases.labels, cases.predicted), 1)
    return {"matrix": matrix.tolist(), "confusions": []}


def _roc_curves(cases: Cases, by_class: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Of the classes with the smallest areas, where there are too many for all."""
    from sklearn.metrics import roc_curve  # slow to import

    tested = [name for name in cases.classes if by_class[name]["auroc"]]
    weakest = sorted(tested, key=lambda name: by_class[name]["auroc"])[:CURVES_SHOWN]
    curves = []
    for name in (name for name in tested if name in weakest):
        label = cases.classes.index(name)
        alarms, found, _ = roc_curve(cases.labels == label, cases.probabilities[:, label])
        points = (f"{100 * x:.1f},{100 * (1 - y):.1f}" for x, y in zip(alarms, found, strict=True))
        curves.append({"name": name, "points": " ".join(dict.fromkeys(points)), **by_class[name]})
    return curves


def _reliability(cases: Cases) -> list[tuple[int, float, Estimate]]:
    """For each bin of confidence: its images, their mean confidence, and their accuracy."""
    confidence, hits = cases.probabilities.max(1), cases.probabilities.argmax(1) == cases.labels
    bins = intervals.confidence_bins(confidence)
    return [
        (at.sum(), confidence[at].mean(), intervals.proportion(hits[at], cases.patients[at]))
        for at in (bins == number for number in np.unique(bins))
    ]


def _shown(mistake: Mistake) -> dict[str, Any]:
    pixels = mistake.pixels if len(mistake.pixels) == 3 else mistake.pixels[:1].repeat(3, 0)
    picture = Image.fromarray(pixels.transpose(1, 2, 0))
    width, height = (max(1, side * PICTURE_SIDE // max(picture.size)) for side in picture.size)
    picture = picture.resize((width, height), Image.Resampling.BICUBIC)
    pictures = [picture]
    if mistake.evidence is not None:
        strength = mistake.evidence.clip(0) / max(mistake.evidence.max(), 1e-12)
        mask = Image.fromarray(np.uint8(180 * strength))
        mask = mask.resize(picture.size, Image.Resampling.BILINEAR)
        dimmed = picture.convert("L").point(lambda level: 0.7 * level).convert("RGB")
        pictures.append(Image.composite(Image.new("RGB", picture.size, MAP_COLOUR), dimmed, mask))
    return {"case": mistake.case, "pictures": list(map(_as_text, pictures))}


def _as_text(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=90)
    return base64.b64encode(file.getvalue()).decode()
