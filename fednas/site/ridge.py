"""The closed-form head: ridge regression from sums that clients can add up (Fanì et al., 2024)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch

from fednas.tensors import Tensors

PENALTIES = np.logspace(-4, 2, 25)  # for each image, in units of the features' mean variance
LARGEST = 1e40  # of a feature, beyond any float32
STILL = 1e-12  # features whose variance is below this share of their square are constant
# Regression aims at outputs of 0 and 1. As logits, they would be far too unsure.
LOGIT_SCALE = 8.0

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

    def __mul__(self, times: float) -> Self:
        return type(self)(times * self.ff, times * self.fy)

    def halved(self) -> dict[str, np.ndarray]:
        """A quarter of the bytes of `arrays`. Once it is centred, float16 is enough for `ff`."""
        mean = self.ff[0, 1:] / self.count
        half = (self.ff[1:, 1:] / self.count - np.outer(mean, mean))[np.tri(len(mean), dtype=bool)]
        scale = np.abs(half).max(keepdims=True).clip(STILL)
        return {"fy": self.fy.astype("f4"), "half": (half / scale).astype("f2"), "scale": scale}

    @classmethod
    def of_halved(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        fy = arrays["fy"].astype(np.float64)
        first, inner = fy.sum(1), np.empty((len(fy) - 1, len(fy) - 1))
        lower = np.tri(len(inner), dtype=bool)
        inner[lower] = inner.T[lower] = arrays["half"] * arrays["scale"] * first[0]
        return cls(np.pad(inner, (1, 0)) + np.outer(first, first / first[0]), fy)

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

    @property
    def logits(self) -> np.ndarray:
        """A row of biases, then one for each feature."""
        return (LOGIT_SCALE * np.vstack([self.bias, self.weight])).astype(np.float32)

    def error(self, sums: Sums) -> float:
        """The mean squared distance of its outputs from the labels, on the images of those sums."""
        head = np.vstack([self.bias, self.weight])
        return float(np.sum(head * (sums.ff @ head - 2 * sums.fy)) / sums.count + 1)


def solve(sums: Sums, penalty: float | None = None) -> Head:
    """Generalised cross-validation (Golub et al., 1979) picks the penalty from the sums alone."""
    ff, fy = sums.ff / sums.count, sums.fy / sums.count
    mean, shares = ff[0, 1:], fy[0]
    covariance = ff[1:, 1:] - np.outer(mean, mean)
    # One scale for all. By its own, a nearly dead feature would get a huge weight, and may wake.
    varies = covariance.trace() > STILL * max(ff[1:, 1:].trace(), STILL)
    scale = covariance.diagonal().mean() ** -0.5 if varies else 0.0
    centred = scale * (fy[1:] - np.outer(mean, shares))
    if penalty:  # ten times as quick
        weight = scale * np.linalg.solve(
            covariance * scale**2 + penalty * np.eye(len(mean)), centred
        )
        return Head(weight, shares - mean @ weight, penalty)
    spectrum, axes = np.linalg.eigh(covariance * scale**2)
    spectrum = spectrum.clip(0)
    targets = axes.T @ centred

    def expected_error(penalty: float) -> float:
        explained = (spectrum + 2 * penalty) / (spectrum + penalty) ** 2 @ (targets**2).sum(1)
        spare = 1 - (1 + np.sum(spectrum / (spectrum + penalty))) / sums.count
        # With hardly an image to spare, the estimate says nothing.
        return (1 - shares @ shares - explained) / spare**2 if spare > 0.1 else np.inf

    best = min(PENALTIES[::-1], key=expected_error)
    weight = scale * (axes @ (targets / (spectrum + best)[:, None]))
    return Head(weight, shares - mean @ weight, float(best))


def require_halved(arrays: Mapping[str, np.ndarray], shape: Shape, images: int, most: int) -> None:
    """Raises ValueError unless they could be of that many images, with |features|² up to `most`."""
    fy, half, scale = (arrays[name] for name in ("fy", "half", "scale"))
    wanted = [(shape, "f4"), ((shape[0] * (shape[0] - 1) // 2,), "f2"), ((1,), "f8")]
    if [(each.shape, each.dtype) for each in (fy, half, scale)] != wanted:
        raise ValueError("its sums have the wrong size or type")
    bounded = (abs(half) <= 1).all() and (abs(fy) <= 1.01 * fy[0] * most**0.5).all()
    if not (bounded and 0 < scale[0] <= most and np.isclose(fy[0].sum(), images)):
        raise ValueError("its sums are not finite, or not those of its images")


def shift(sums: Sums, counts: np.ndarray, balanced: bool) -> np.ndarray:
    """Moves the logits of those sums' head to a site's mix of classes, by Bayes's rule."""
    wanted = counts.mean() * (counts > 0) if balanced else counts
    found = np.log((wanted + 0.5) / (sums.fy[0] + 0.5))
    return (found - found.mean()).astype(np.float32)


def variants(heads: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """The heads as they are, and then each with its shift."""
    shifted = heads.copy()
    shifted[:, 0] += shifts
    return np.concatenate([heads, shifted])


def as_head(tensors: Mapping[str, torch.Tensor]) -> np.ndarray:
    return torch.vstack([tensors["head.bias"], tensors["head.weight"].T]).numpy()


def as_tensors(head: np.ndarray) -> Tensors:
    return Tensors.of({"head.bias": torch.tensor(head[0]), "head.weight": torch.tensor(head[1:].T)})
