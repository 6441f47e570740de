"""A model's outputs on labelled images. They name files and patients, so they stay at a site."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fednas.evaluation.operating_point import OperatingPoint, decided


@dataclass(frozen=True)
class Cases:
    """Each array has a value, or a row, for each image."""

    classes: tuple[str, ...]
    paths: np.ndarray
    groups: np.ndarray  # each image's patient, or ""
    labels: np.ndarray  # numbers of classes
    probabilities: np.ndarray  # images × classes
    unfamiliar: np.ndarray | None = None  # None where the model cannot tell
    operating_point: OperatingPoint | None = None

    @cached_property
    def patients(self) -> np.ndarray:
        return patient_numbers(self.groups)

    @cached_property
    def predicted(self) -> np.ndarray:
        return decided(self.probabilities, self.classes, self.operating_point)

    @property
    def shares_patients(self) -> bool:
        """Whether any patient has several images."""
        return self.patients.max() + 1 < len(self.labels)

    def by_patient(self) -> Self:
        """Average each patient's probabilities. A patient with two labels gives a case for each."""
        keys = self.patients * len(self.classes) + self.labels
        _, firsts, places, counts = np.unique(keys, True, True, True)
        sums = np.zeros((len(firsts), len(self.classes)))
        np.add.at(sums, places, self.probabilities)
        return replace(
            self,
            paths=self.paths[firsts],
            groups=self.groups[firsts],
            labels=self.labels[firsts],
            probabilities=sums / counts[:, None],
            unfamiliar=None,
        )

    def rows(self) -> Iterator[list[Any]]:
        """List the rows of predictions.csv, with its header."""
        chances = [f"p_{name}" for name in self.classes]
        yield ["path", "group", "label", "predicted", "unfamiliar", *chances]
        for row in np.argsort(self.paths, kind="stable"):
            names = [self.classes[labels[row]] for labels in (self.labels, self.predicted)]
            flag = 0 if self.unfamiliar is None else int(self.unfamiliar[row])
            yield [
                self.paths[row],
                self.groups[row],
                *names,
                flag,
                *self.probabilities[row].tolist(),
            ]


def patient_numbers(groups: Sequence[str] | np.ndarray) -> np.ndarray:
    """Number the patients from 0. An image without a group counts as a patient of its own."""
    numbers: dict[str | int, int] = {}
    keys = (image if group == "" else group for image, group in enumerate(groups))
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.int64)
