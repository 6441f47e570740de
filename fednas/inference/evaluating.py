"""Writes a model's evaluation: predictions.csv, evaluation.json and report.html."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fednas.data.faults import some
from fednas.data.images import ImageSet, Shard
from fednas.errors import FedNASError
from fednas.evaluation.cases import Cases
from fednas.evaluation.measures import evaluation_of
from fednas.evaluation.page import Cohort, Mistake, most_confident_errors, page_of
from fednas.inference.card import Card
from fednas.inference.classifier import Classifier, Outputs, without_detector
from fednas.inference.evidence import evidence_of
from fednas.site.storage import CARD, EVALUATION, PAGE, PREDICTIONS, groups_of, holds_evaluation
from fednas.store.files import write_csv, write_json, write_text
from fednas.store.stored import CONFIG

FEW_PATIENTS = 10
OWN_TEST = "Its own test images, which had no part in training or choosing it"
# By their names in evaluation.json. An image counts under the first that applies.
LEFT_OUT = {
    "training": "that the model was trained on",
    "validation": "that the model was validated on",
    "related": "that look like copies of such images, or share a patient with one",
    "outside_test_split": "that lie outside the data's own test split",
}
MAP = "On the right, orange marks what spoke for the predicted class over the true one."
PARTIAL_MAP = "That is only the patches' part: this transformer's class token has no place."
NO_MAP = "This kind of model gives no exact map of where it looked."


@dataclass
class Evaluation:
    """A model's outputs on some images of a dataset."""

    card: Card
    images: ImageSet
    shard: Shard
    outputs: Outputs
    data: str  # in words
    cohorts: Mapping[str, Cohort] = field(default_factory=dict)  # that the model has seen
    left_out: Mapping[str, int] = field(default_factory=dict)
    cautions: Sequence[str] = ()

    def __post_init__(self) -> None:
        rows, (probabilities, _) = self.shard.rows, self.outputs
        if not np.isfinite(probabilities).all():
            raise FedNASError("The model's outputs are not finite. Train it with a lower lr.")
        self.cases = Cases(
            self.card.classes,
            np.array([self.images.provenance(row).name for row in rows], object),
            groups_of(self.images, rows),
            self.shard.labels,
            probabilities,
            self.outputs.unfamiliar,
            self.card.operating_point,
        )
        self.measures = evaluation_of(self.cases)
        self.measures["left_out"] = dict(self.left_out)

    def write_data(self, folder: Path) -> None:
        write_json(folder / EVALUATION, self.measures)  # first: it marks the files as ours
        write_csv(folder / PREDICTIONS, self.cases.rows())

    def write_page(self, folder: Path, model: Classifier) -> None:
        cohorts = {name: cohort for name, cohort in self.cohorts.items() if len(cohort.labels)}
        cohorts["Test"] = Cohort(self.cases.labels, self.cases.patients)
        about = self.cases, self.measures, self._facts(), cohorts, list(self.all_cautions())
        write_text(folder / PAGE, page_of(*about, *self._mistakes(model)))

    def all_cautions(self) -> Iterator[str]:
        """List what a reader must know before quoting a figure."""
        for reason, count in self.left_out.items():
            if count:
                yield f"Left out {count:,} images {LEFT_OUT[reason]}."
        yield from self.cautions
        patients = {name: own["patients"] for name, own in self.measures["classes"].items()}
        if untested := [name for name, count in patients.items() if not count]:
            yield f"These classes were not tested, as no image has them: {some(untested)}."
        if few := [name for name, count in patients.items() if 0 < count < FEW_PATIENTS]:
            yield f"These classes rest on fewer than {FEW_PATIENTS} patients: {some(few)}."
        if not any(self.cases.groups):
            yield (
                "The data names no patients, so each image counts as one. If some share a patient, "
                "the intervals are too narrow: name the patients with dataset.group."
            )
        if self.cases.unfamiliar is None:
            yield without_detector(self.card)
        elif flagged := self.measures["unfamiliar"]:
            yield (
                f"{flagged:,} of the {len(self.shard):,} images are unfamiliar to the model, and "
                "would get no class in use. Here, each counts with its predicted class."
            )

    def _facts(self) -> dict[str, str]:
        card, point = self.card, self.card.operating_point
        model = f"{card.owner.capitalize()[:1]}{card.owner[1:]}: {card.network_text}"
        decision = f"It predicts {point}." if point else "It predicts the likeliest class."
        return {
            "Model": f"{model}, in int8" if card.int8 else model,
            "Images": self.data,
            "Decision": decision,
        }

    def _mistakes(self, model: Classifier) -> tuple[list[Mistake], str]:
        """Give the most confident errors, and a note on their maps."""
        shown = most_confident_errors(self.cases)
        if not len(shown):
            return [], ""
        pixels, rows = self.images.pixels.open(), self.shard.rows[shown]
        evidence, note = None, NO_MAP
        if not self.card.int8:
            images = torch.cat(list(model.inputs.batches_of_rows(pixels, rows)))
            labels = (torch.tensor(x[shown]) for x in (self.cases.predicted, self.cases.labels))
            evidence = evidence_of(model.network, images, *labels)
        maps: Any = [None] * len(shown)
        if evidence:
            maps, note = evidence.maps.numpy(), MAP if evidence.is_whole else f"{MAP} {PARTIAL_MAP}"
        return list(map(Mistake, shown, pixels[rows], maps)), note


def require_free(folder: Path) -> None:
    """Refuse a folder where anything but an earlier `fednas evaluate`'s files would be replaced."""
    if folder.exists() and not folder.is_dir():
        raise FedNASError(
            f"{folder} is a file, and an evaluation is a folder. Choose another out=."
        )
    if any((folder / name).exists() for name in (CARD, CONFIG)):
        raise FedNASError(f"{folder} holds a model or a run. Choose another out=.")
    require_no_foreign_files(folder, "Choose another out=")


def require_no_foreign_files(folder: Path, remedy: str) -> None:
    """Refuse to replace a file that FedNAS did not write. The error ends with `remedy`."""
    taken = [name for name in (PREDICTIONS, EVALUATION, PAGE) if (folder / name).exists()]
    if taken and not holds_evaluation(folder):
        raise FedNASError(
            f"{folder / taken[0]} is not from an evaluation by FedNAS, and would be replaced. "
            f"{remedy}."
        )
