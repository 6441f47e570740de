"""The closed-form head: ridge regression from sums that clients can add up (Fanì et al., 2024)."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

PENALTIES = np.logspace(-4, 2, 25)  # for each image, on standardised features
STILL = 1e-6  # a feature whose deviation is below this share of the largest is constant


@dataclass(frozen=True)
class Sums:
    """Over images, with f their features and y their one-hot labels."""

    count: float
    f: np.ndarray
    ff: np.ndarray
    y: np.ndarray
    fy: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Self:
        """`weights` says how much an image of each class counts."""
        f, y = features.astype(np.float64), np.diag(weights.astype(np.float64))[labels]
        weighted = f * weights[labels, None]
        return cls(float(y.sum()), weighted.sum(0), weighted.T @ f, y.sum(0), f.T @ y)

    def __add__(self, other: Self) -> Self:
        return type(self)(*(value + vars(other)[name] for name, value in vars(self).items()))

    @property
    def nbytes(self) -> int:
        return sum(np.asarray(value).nbytes for value in vars(self).values())

    def is_finite(self) -> bool:
        return all(np.isfinite(value).all() for value in vars(self).values())


class Head(NamedTuple):
    weight: np.ndarray  # features × classes
    bias: np.ndarray
    penalty: float

    def error(self, sums: Sums) -> float:
        """The mean squared distance of its outputs from the labels, on the images of those sums."""
        weight, bias = self.weight, self.bias
        outputs = np.sum(weight * (sums.ff @ weight)) + 2 * sums.f @ weight @ bias
        hits = np.sum(weight * sums.fy) + bias @ sums.y
        return float((outputs - 2 * hits) / sums.count + bias @ bias + 1)


def solve(sums: Sums) -> Head:
    """Generalised cross-validation (Golub et al., 1979) picks the penalty from the sums alone."""
    mean, shares = sums.f / sums.count, sums.y / sums.count
    covariance = sums.ff / sums.count - np.outer(mean, mean)
    deviation = np.sqrt(covariance.diagonal().clip(0))
    varies = deviation > STILL * np.sqrt(sums.ff.diagonal().max() / sums.count)
    scale = np.divide(1, deviation, out=np.zeros_like(deviation), where=varies)
    spectrum, axes = np.linalg.eigh(covariance * np.outer(scale, scale))
    spectrum = spectrum.clip(0)
    targets = axes.T @ (scale[:, None] * (sums.fy / sums.count - np.outer(mean, shares)))

    def expected_error(penalty: float) -> float:
        explained = (spectrum + 2 * penalty) / (spectrum + penalty) ** 2 @ (targets**2).sum(1)
        spare = 1 - (1 + np.sum(spectrum / (spectrum + penalty))) / sums.count
        # With hardly an image to spare, the estimate says nothing.
        return (1 - shares @ shares - explained) / spare**2 if spare > 0.1 else np.inf

    penalty = min(PENALTIES[::-1], key=expected_error)
    weight = scale[:, None] * (axes @ (targets / (spectrum + penalty)[:, None]))
    return Head(weight, shares - mean @ weight, float(penalty))
