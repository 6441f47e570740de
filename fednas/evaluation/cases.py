"""A model's probabilities for labelled images, with each image's file and patient.

A "group" is the name by which the data ties images together, which is usually a patient's id.
Since cases name files and patients, they never leave the site (the hospital) that holds them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fednas.evaluation.operating_point import OperatingPoint, predict_classes


@dataclass(frozen=True)
class Cases:
    """The test images of one evaluation. Each array has a value, or a row, for each image."""

    classes: tuple[str, ...]
    paths: np.ndarray
    groups: np.ndarray  # each image's patient, or ""
    labels: np.ndarray  # the true classes, as indices into `classes`
    probabilities: np.ndarray  # images × classes
    unfamiliar: np.ndarray | None = None  # flags, or None where the model cannot tell
    operating_point: OperatingPoint | None = None  # without one, the likeliest class is predicted

    @cached_property
    def patients(self) -> np.ndarray:
        """A number from 0 for each image, equal for the images of one patient."""
        return patient_numbers(self.groups)

    @cached_property
    def predicted(self) -> np.ndarray:
        """The index of each image's predicted class, under any operating point."""
        return predict_classes(self.probabilities, self.classes, self.operating_point)

    @property
    def shares_patients(self) -> bool:
        """Whether any patient has several images."""
        return self.patients.max() + 1 < len(self.labels)

    def by_patient(self) -> Self:
        """Average each patient's probabilities. A patient with two labels gives a case for each."""
        keys = self.patients * len(self.classes) + self.labels
        _, first_images, case_of_image, counts = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True
        )
        sums = np.zeros((len(first_images), len(self.classes)))
        np.add.at(sums, case_of_image, self.probabilities)
        return replace(
            self,
            paths=self.paths[first_images],
            groups=self.groups[first_images],
            labels=self.labels[first_images],
            probabilities=sums / counts[:, None],
            unfamiliar=None,
        )

    def csv_rows(self) -> Iterator[list[Any]]:
        """Yield the header of predictions.csv, and then a row for each image, sorted by path."""
        probability_columns = [f"p_{name}" for name in self.classes]
        yield ["path", "group", "label", "predicted", "unfamiliar", *probability_columns]
        for image in np.argsort(self.paths, kind="stable"):
            yield [
                self.paths[image],
                self.groups[image],
                self.classes[self.labels[image]],
                self.classes[self.predicted[image]],
                0 if self.unfamiliar is None else int(self.unfamiliar[image]),
                *self.probabilities[image].tolist(),
            ]


def patient_numbers(groups: Sequence[str] | np.ndarray) -> np.ndarray:
    """Give each image its patient's number, counting from 0.

    Args:
        groups: Each image's patient id. An image with "" counts as a patient of its own.
    """
    numbers: dict[str | int, int] = {}
    keys = (image if group == "" else group for image, group in enumerate(groups))
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.int64)
