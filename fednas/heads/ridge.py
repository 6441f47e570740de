"""Ridge regression from features to one-hot labels (Fed3R, Fanì et al., 2024).

A head is one matrix with a column for each class: a row of biases, then a row for each feature.
Its outputs aim at 0 and 1, and become logits once they are multiplied by a fitted scale.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fednas.seeding import stream

PENALTIES = np.logspace(-4, 2, 25)  # for each image, in units of the features' mean variance
CONSTANT = 1e-12  # features whose variance is below this share of their square do not vary
SPARE_COLUMNS = 16  # beyond a covariance's rank, so that random columns surely span its range


class Features(NamedTuple):
    """The feature vectors of some images, with their class numbers."""

    rows: np.ndarray  # images × width
    labels: np.ndarray


class PrincipalAxes(NamedTuple):
    """The eigendecomposition of a covariance. Axes without any variance may be missing."""

    variances: np.ndarray
    axes: np.ndarray  # width × axes

    @classmethod
    def of_covariance(cls, covariance: np.ndarray, images: int) -> Self:
        """Decompose a width × width covariance. Its number of `images` bounds its rank."""
        width = len(covariance)
        rank = images + SPARE_COLUMNS
        if 2 * rank > width:
            variances, axes = np.linalg.eigh(covariance)
            return cls(variances.clip(0), axes)
        # Working inside its range is many times quicker (Halko et al., 2011).
        probes = stream(0, "range").standard_normal((width, rank))
        basis = np.linalg.qr(covariance @ probes)[0]
        variances, axes = np.linalg.eigh(basis.T @ covariance @ basis)
        return cls(variances.clip(0), basis @ axes)

    @classmethod
    def of_rows(cls, centred: np.ndarray, shares: np.ndarray) -> Self:
        """Decompose the weighted covariance of features.

        Args:
            centred: The features minus their mean, images × width.
            shares: Each image's weight. They add up to 1.
        """
        rows = centred * np.sqrt(shares)[:, None]
        if len(rows) >= rows.shape[1]:
            return cls.of_covariance(rows.T @ rows, len(rows))
        variances, by_image = np.linalg.eigh(rows @ rows.T)  # the smaller, images × images form
        varying = variances > CONSTANT * variances[-1]
        axes = rows.T @ (by_image[:, varying] / np.sqrt(variances[varying]))
        return cls(variances[varying], axes)


@dataclass(frozen=True)
class FeatureSums:
    """Weighted sums of features f and one-hot labels y over images. They add up across sites."""

    class_weights: np.ndarray  # Σ y
    by_class: np.ndarray  # Σ y fᵀ, classes × width
    products: np.ndarray  # Σ f fᵀ, width × width

    @classmethod
    def of(cls, features: Features, class_weights: np.ndarray) -> Self:
        """Sum the features, where `class_weights` says how much an image of each class counts."""
        weights = class_weights[features.labels]
        rows = features.rows.astype(np.float64)
        targets = one_hot(features.labels, len(class_weights)) * weights[:, None]
        scaled = rows * np.sqrt(weights)[:, None]
        return cls(targets.sum(0), targets.T @ rows, scaled.T @ scaled)

    @property
    def total_weight(self) -> float:
        """The summed weights of all images."""
        return float(self.class_weights.sum())

    @property
    def mean(self) -> np.ndarray:
        """The weighted mean of the features."""
        return self.by_class.sum(0) / self.total_weight

    @property
    def covariance(self) -> np.ndarray:
        """The weighted covariance of the features, width × width."""
        covariance = self.products / self.total_weight
        covariance -= np.outer(self.mean, self.mean)  # in place, as it can take 100 MB
        return covariance


def outputs(head: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Apply a head to features of images × width, and return images × classes."""
    return rows.reshape(-1, len(head) - 1).astype(np.float64) @ head[1:] + head[0]


def one_hot(labels: np.ndarray, classes: int) -> np.ndarray:
    """Encode class numbers as a float matrix of images × classes."""
    return (labels[:, None] == np.arange(classes)).astype(np.float64)


def solve_from_sums(sums: FeatureSums, image_weights: np.ndarray) -> np.ndarray:
    """Solve the head of the images behind those sums.

    Args:
        sums: Usually the total over sites.
        image_weights: The weight that each image has in them, in any order.
    """
    class_shares = sums.class_weights / sums.total_weight
    label_covariance = sums.by_class.T / sums.total_weight - np.outer(sums.mean, class_shares)
    principal = PrincipalAxes.of_covariance(sums.covariance, len(image_weights))
    return _solve(sums.mean, principal, label_covariance, class_shares, image_weights)


def solve_from_features(features: Features, class_weights: np.ndarray) -> np.ndarray:
    """Solve a head directly from one site's features, without forming their sums.

    Args:
        features: The training features and labels.
        class_weights: How much an image of each class counts.
    """
    image_weights = class_weights[features.labels]
    shares = image_weights / image_weights.sum()
    mean = shares @ features.rows
    centred = features.rows - mean
    targets = one_hot(features.labels, len(class_weights)) * shares[:, None]
    principal = PrincipalAxes.of_rows(centred, shares)
    return _solve(mean, principal, centred.T @ targets, targets.sum(0), image_weights)


def effective_images(image_weights: np.ndarray) -> float:
    """Count the equally weighted images that would give as much evidence (Kish, 1965)."""
    return float(image_weights.sum() ** 2 / np.square(image_weights).sum())


def varies(mean: np.ndarray, principal: PrincipalAxes) -> bool:
    """Tell whether features with this mean and covariance vary by more than their rounding."""
    variance = principal.variances.sum()
    return bool(variance > CONSTANT * max(variance + mean @ mean, CONSTANT))


def _solve(
    mean: np.ndarray,
    principal: PrincipalAxes,
    label_covariance: np.ndarray,
    class_shares: np.ndarray,
    image_weights: np.ndarray,
) -> np.ndarray:
    """Solve ridge regression, with the penalty that generalised cross-validation prefers.

    That criterion is from Golub et al. (1979).

    Args:
        mean: The features' mean.
        principal: The eigendecomposition of their covariance.
        label_covariance: Their covariance with the one-hot labels, width × classes.
        class_shares: The mean of the one-hot labels.
        image_weights: Each image's weight, from which the effective sample size follows.
    """
    if not varies(mean, principal):
        return np.vstack([class_shares, np.zeros_like(label_covariance)])
    variances = principal.variances
    targets = principal.axes.T @ label_covariance
    images = effective_images(image_weights)
    label_variance = 1 - class_shares @ class_shares

    def expected_error(penalty: float) -> float:
        """Estimate the squared error on new images under this penalty."""
        explained = (variances + 2 * penalty) / (variances + penalty) ** 2 @ (targets**2).sum(1)
        degrees_of_freedom = 1 + np.sum(variances / (variances + penalty))
        spare = 1 - degrees_of_freedom / images
        if spare <= 0.1:  # with hardly an image to spare, the estimate says nothing
            return np.inf
        return (label_variance - explained) / spare**2

    # One scale for all features. By its own, a nearly dead one would get a huge weight.
    mean_variance = variances.sum() / len(mean)
    penalty = min(mean_variance * PENALTIES[::-1], key=expected_error)
    weight = principal.axes @ (targets / (variances + penalty)[:, None])
    return np.vstack([class_shares - mean @ weight, weight])
