"""The closed-form head: ridge regression from sums that clients can add up (Fanì et al., 2024)."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

PENALTIES = np.logspace(-4, 2, 25)  # for each image, in units of the features' mean variance
STILL = 1e-12  # features whose variance is below this share of their square are constant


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
    # One scale for all. By its own, a nearly dead feature would get a huge weight, and may wake.
    varies = covariance.trace() > STILL * sums.ff.trace() / sums.count
    scale = covariance.diagonal().mean() ** -0.5 if varies else 0.0
    spectrum, axes = np.linalg.eigh(covariance * scale**2)
    spectrum = spectrum.clip(0)
    targets = axes.T @ (scale * (sums.fy / sums.count - np.outer(mean, shares)))

    def expected_error(penalty: float) -> float:
        explained = (spectrum + 2 * penalty) / (spectrum + penalty) ** 2 @ (targets**2).sum(1)
        spare = 1 - (1 + np.sum(spectrum / (spectrum + penalty))) / sums.count
        # With hardly an image to spare, the estimate says nothing.
        return (1 - shares @ shares - explained) / spare**2 if spare > 0.1 else np.inf

    penalty = min(PENALTIES[::-1], key=expected_error)
    weight = scale * (axes @ (targets / (spectrum + penalty)[:, None]))
    return Head(weight, shares - mean @ weight, float(penalty))
