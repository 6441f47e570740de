"""Writes a model's evaluation: predictions.csv, evaluation.json and report.html.

A model's `Card` describes it. An `ImageSet` is a dataset, and a `Shard` is some of its images:
their rows in its pixel file, and their labels.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fednas.data.faults import format_names
from fednas.data.images import ImageSet, Shard
from fednas.errors import FedNASError
from fednas.evaluation.cases import Cases
from fednas.evaluation.measures import compute_measures
from fednas.evaluation.page import Cohort, Mistake, find_most_confident_errors, render_page
from fednas.inference.card import Card
from fednas.inference.classifier import Classifier, Outputs, explain_missing_detector
from fednas.inference.evidence import map_evidence
from fednas.site.storage import CARD, EVALUATION, PAGE, PREDICTIONS, groups_of, holds_evaluation
from fednas.store.files import write_csv, write_json, write_text
from fednas.store.stored import CONFIG

FEW_PATIENTS = 10
OWN_TEST = "Its own test images, which had no part in training or choosing it"
# Why images are left out, by the names in evaluation.json. An image counts under the first.
LEFT_OUT = {
    "training": "that the model was trained on",
    "validation": "that the model was validated on",
    "related": "that look like copies of seen images, or share a patient with one,",
    "outside_test_split": "that lie outside the data's own test split",
}
MAP = "On the right, orange marks what spoke for the predicted class over the true one."
PARTIAL_MAP = "That is only the patches' part: this transformer's class token has no place."
NO_MAP = "This kind of model gives no exact map of where it looked."


@dataclass
class Evaluation:
    """A model's outputs on some labelled images, from which the three files are written."""

    card: Card
    images: ImageSet
    test: Shard  # the images that were scored
    outputs: Outputs  # on those images, in their order
    data_description: str
    cohorts: Mapping[str, Cohort] = field(default_factory=dict)  # that the model has seen
    left_out: Mapping[str, int] = field(default_factory=dict)  # images, by the keys of `LEFT_OUT`
    data_cautions: Sequence[str] = ()

    def __post_init__(self) -> None:
        """Refuse outputs that are not numbers, as those of a diverged model."""
        if not np.isfinite(self.outputs.probabilities).all():
            raise FedNASError("The model's outputs are not finite. Train it with a lower lr.")

    @cached_property
    def cases(self) -> Cases:
        """The test images' probabilities, with their files, patients and labels."""
        return Cases(
            classes=self.card.classes,
            paths=np.array([self.images.provenance(row).name for row in self.test.rows], object),
            groups=groups_of(self.images, self.test.rows),
            labels=self.test.labels,
            probabilities=self.outputs.probabilities,
            unfamiliar=self.outputs.unfamiliar,
            operating_point=self.card.operating_point,
        )

    @cached_property
    def measures(self) -> dict[str, Any]:
        """The content of evaluation.json."""
        return compute_measures(self.cases) | {"left_out": dict(self.left_out)}

    def write_data(self, folder: Path) -> None:
        """Write evaluation.json and predictions.csv into `folder`."""
        write_json(folder / EVALUATION, self.measures)  # first: it marks the files as ours
        write_csv(folder / PREDICTIONS, self.cases.csv_rows())

    def write_page(self, folder: Path, model: Classifier) -> None:
        """Write report.html into `folder`. The evaluated `model` is run to map its errors."""
        cohorts = {name: cohort for name, cohort in self.cohorts.items() if len(cohort.labels)}
        cohorts["Test"] = Cohort(self.cases.labels, self.cases.patients)
        mistakes, map_note = self._find_mistakes(model)
        cautions = list(self.cautions())
        page = render_page(
            self.cases, self.measures, self._facts(), cohorts, cautions, mistakes, map_note
        )
        write_text(folder / PAGE, page)

    def cautions(self) -> Iterator[str]:
        """Yield a sentence for each thing that a reader must know before quoting a figure."""
        for reason, count in self.left_out.items():
            if count:
                yield f"Images {LEFT_OUT[reason]} were left out: {count:,}."
        yield from self.data_cautions
        patients = {name: counts["patients"] for name, counts in self.measures["classes"].items()}
        if untested := [name for name, count in patients.items() if not count]:
            yield f"These classes were not tested, as no image has them: {format_names(untested)}."
        if rare := [name for name, count in patients.items() if 0 < count < FEW_PATIENTS]:
            yield f"These classes rest on fewer than {FEW_PATIENTS} patients: {format_names(rare)}."
        if not any(self.cases.groups):
            yield (
                "The data names no patients, so each image counts as one. If some share a patient, "
                "the intervals are too narrow: name the patients with dataset.group."
            )
        if self.cases.unfamiliar is None:
            yield explain_missing_detector(self.card)
        elif self.measures["unfamiliar"]:
            yield (
                f"The model finds {self.measures['unfamiliar']:,} of the {len(self.test):,} images "
                "unfamiliar, and would give those no class in use. Here, each counts with its "
                "predicted class."
            )

    def _facts(self) -> dict[str, str]:
        """Describe the model, the images and the decision rule, by their headings on the page."""
        card = self.card
        model = f"{card.owner[0].upper()}{card.owner[1:]}: {card.network_text}"
        return {
            "Model": f"{model}, in int8" if card.int8 else model,
            "Images": self.data_description,
            "Decision": f"It predicts {card.operating_point or 'the likeliest class'}.",
        }

    def _find_mistakes(self, model: Classifier) -> tuple[list[Mistake], str]:
        """Return the most confident errors with maps of their evidence, and a note on the maps."""
        errors = find_most_confident_errors(self.cases)
        if not len(errors):
            return [], ""
        pixels = self.images.pixels.open()
        rows = self.test.rows[errors]
        evidence = None
        if not self.card.int8:  # which has only an ONNX graph
            images = torch.cat(list(model.inputs.batches_of_rows(pixels, rows)))
            predicted = torch.tensor(self.cases.predicted[errors])
            labels = torch.tensor(self.cases.labels[errors])
            evidence = map_evidence(model.network, images, predicted, labels)
        if evidence is None:
            return list(map(Mistake, errors, pixels[rows], [None] * len(errors))), NO_MAP
        mistakes = list(map(Mistake, errors, pixels[rows], evidence.maps.numpy()))
        return mistakes, MAP if evidence.is_whole else f"{MAP} {PARTIAL_MAP}"


def require_free_folder(folder: Path) -> None:
    """Refuse an `out` where anything but an earlier `fednas evaluate`'s files would be replaced."""
    if folder.exists() and not folder.is_dir():
        raise FedNASError(
            f"{folder} is a file, and an evaluation is a folder. Choose another out=."
        )
    if any((folder / name).exists() for name in (CARD, CONFIG)):
        raise FedNASError(f"{folder} holds a model or a run. Choose another out=.")
    require_no_foreign_files(folder, "Choose another out=")


def require_no_foreign_files(folder: Path, remedy: str) -> None:
    """Refuse to replace a file in `folder` that FedNAS did not write. The error adds `remedy`."""
    taken = [name for name in (PREDICTIONS, EVALUATION, PAGE) if (folder / name).exists()]
    if taken and not holds_evaluation(folder):
        raise FedNASError(
            f"{folder / taken[0]} is not from an evaluation by FedNAS, and would be replaced. "
            f"{remedy}."
        )
