"""The closed-form head: ridge regression from sums that clients can add up (Fanì et al., 2024)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

PENALTIES = np.logspace(-4, 2, 25)  # for each image, in units of the features' mean variance
LARGEST = 1e40  # of a feature, beyond any float32
STILL = 1e-12  # features whose variance is below this share of their square are constant

Shape = tuple[int, int]  # of `Sums.fy`: one more than the features, and the classes


@dataclass(frozen=True)
class Sums:
    """Over images, with f a constant 1 and then their features, and y their one-hot labels."""

    ff: np.ndarray
    fy: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Self:
        """`weights` says how much an image of each class counts."""
        f = np.column_stack([np.ones(len(features)), features])
        weighted = f.T * weights[labels]
        return cls(weighted @ f, weighted @ np.eye(len(weights))[labels])

    @property
    def count(self) -> float:
        return float(self.ff[0, 0])

    def __add__(self, other: Self) -> Self:
        return type(self)(self.ff + other.ff, self.fy + other.fy)

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        """As they travel. `ff` is symmetric, so half of it does."""
        return {f"{name}:ff": self.ff[np.tri(len(self.ff), dtype=bool)], f"{name}:fy": self.fy}

    @classmethod
    def read(cls, arrays: Mapping[str, np.ndarray], name: str, shape: Shape, images: int) -> Self:
        """Raises ValueError unless that many images could have given them."""
        half, fy = arrays[f"{name}:ff"], arrays[f"{name}:fy"]
        ff, lower = np.empty((shape[0], shape[0])), np.tri(shape[0], dtype=bool)
        if (half.shape, fy.shape) != ((lower.sum(),), shape) or fy.dtype != np.float64:
            raise ValueError("its sums have the wrong size or type")
        ff[lower] = ff.T[lower] = half
        # By Cauchy and Schwarz, no sum of products is above the product of the norms.
        norms = np.sqrt(ff.diagonal().clip(0, LARGEST**2))[:, None] * (1 + 1e-6)
        bounded = (abs(ff) <= norms * norms.T).all() and (abs(fy) <= norms * norms[0]).all()
        if not (bounded and np.isclose(ff[0, 0], images)):
            raise ValueError("its sums are not finite, or not those of its images")
        return cls(ff, fy)


class Head(NamedTuple):
    weight: np.ndarray  # features × classes
    bias: np.ndarray
    penalty: float

    def error(self, sums: Sums) -> float:
        """The mean squared distance of its outputs from the labels, on the images of those sums."""
        head = np.vstack([self.bias, self.weight])
        return float(np.sum(head * (sums.ff @ head - 2 * sums.fy)) / sums.count + 1)


def solve(sums: Sums) -> Head:
    """Generalised cross-validation (Golub et al., 1979) picks the penalty from the sums alone."""
    ff, fy = sums.ff / sums.count, sums.fy / sums.count
    mean, shares = ff[0, 1:], fy[0]
    covariance = ff[1:, 1:] - np.outer(mean, mean)
    # One scale for all. By its own, a nearly dead feature would get a huge weight, and may wake.
    varies = covariance.trace() > STILL * max(ff[1:, 1:].trace(), STILL)
    scale = covariance.diagonal().mean() ** -0.5 if varies else 0.0
    spectrum, axes = np.linalg.eigh(covariance * scale**2)
    spectrum = spectrum.clip(0)
    targets = axes.T @ (scale * (fy[1:] - np.outer(mean, shares)))

    def expected_error(penalty: float) -> float:
        explained = (spectrum + 2 * penalty) / (spectrum + penalty) ** 2 @ (targets**2).sum(1)
        spare = 1 - (1 + np.sum(spectrum / (spectrum + penalty))) / sums.count
        # With hardly an image to spare, the estimate says nothing.
        return (1 - shares @ shares - explained) / spare**2 if spare > 0.1 else np.inf

    penalty = min(PENALTIES[::-1], key=expected_error)
    weight = scale * (axes @ (targets / (spectrum + penalty)[:, None]))
    return Head(weight, shares - mean @ weight, float(penalty))
