"""The closed-form head: ridge regression from sums that clients can add up (Fanì et al., 2024)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

PENALTIES = np.logspace(-4, 2, 25)  # for each image, in units of the features' mean variance
LARGEST = 1e100  # so that no product of sums overflows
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

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        """As they travel. `ff` is symmetric, so half of it does."""
        parts = vars(self) | {
            "count": np.array([self.count]),
            "ff": self.ff[np.tri(len(self.f), dtype=bool)],
        }
        return {f"{name}:{part}": np.ascontiguousarray(each) for part, each in parts.items()}

    @classmethod
    def read(cls, arrays: Mapping[str, np.ndarray], name: str, features: int, classes: int) -> Self:
        """Raises ValueError unless they are sums of that size."""
        shapes = _shapes(features, classes)
        count, f, half, y, fy = parts = [arrays[f"{name}:{x}"].astype(np.float64) for x in shapes]
        if [each.shape for each in parts] != list(shapes.values()):
            raise ValueError("its sums have the wrong size")
        if not (count[0] >= 0.5 and all(np.all(np.abs(each) < LARGEST) for each in parts)):
            raise ValueError("its sums are not finite")
        ff, lower = np.empty((features, features)), np.tri(features, dtype=bool)
        ff[lower] = ff.T[lower] = half
        return cls(float(count[0]), f, ff, y, fy)

    @staticmethod
    def most(features: int, classes: int) -> int:
        """Their bytes."""
        return 8 * sum(map(math.prod, _shapes(features, classes).values()))


def _shapes(features: int, classes: int) -> dict[str, tuple[int, ...]]:
    half = features * (features + 1) // 2
    return {
        "count": (1,),
        "f": (features,),
        "ff": (half,),
        "y": (classes,),
        "fy": (features, classes),
    }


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
