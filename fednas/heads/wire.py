"""The two forms in which one site's feature sums travel: to be masked, and in the clear."""

from functools import lru_cache

import numpy as np
import torch

from fednas.heads.ridge import FeatureSums
from fednas.site.messages import Arrays, checked_array
from fednas.tensors import Layout

BY_CLASS, PRODUCTS = "by_class", "products"
SMALLEST_SCALE, LARGEST_SCALE = 1e-60, 1e80  # the latter is beyond the square of any float32


def sums_layout(width: int, classes: int) -> Layout:
    """Give the layout of their total. The products are symmetric, so half of them travel."""
    shapes = {BY_CLASS: (classes, width), PRODUCTS: (width * (width + 1) // 2,)}
    return Layout.of_shapes(shapes, torch.float64)


def additive(sums: FeatureSums) -> dict[str, np.ndarray]:
    """Give the arrays of `sums_layout`."""
    return {BY_CLASS: sums.by_class, PRODUCTS: sums.products[_lower(len(sums.products))]}


def from_additive(class_weights: np.ndarray, by_class: np.ndarray, half: np.ndarray) -> FeatureSums:
    lower = _lower(by_class.shape[1])
    products = np.empty(lower.shape)
    products[lower] = products.T[lower] = half
    return FeatureSums(class_weights, by_class, products)


def compact(sums: FeatureSums) -> dict[str, np.ndarray]:
    """Give the form for the clear: only the site's own classes, and the covariance in float16."""
    half = sums.covariance[_lower(len(sums.products))]
    scale = np.abs(half).max(keepdims=True).clip(SMALLEST_SCALE)
    return {
        BY_CLASS: sums.by_class[sums.class_weights > 0].astype(np.float32),
        "covariance": (half / scale).astype(np.float16),
        "scale": scale,
    }


def read_compact(arrays: Arrays, class_weights: np.ndarray, width: int) -> dict[str, np.ndarray]:
    """Turn that form into the additive one. Raises ValueError if it is malformed.

    Args:
        class_weights: The summed weights of the site's images, by class.
    """
    present, total_weight = class_weights > 0, class_weights.sum()
    by_class = np.zeros((len(class_weights), width))
    by_class[present] = checked_array(arrays, BY_CLASS, (int(present.sum()), width), np.float32)
    half = checked_array(arrays, "covariance", (width * (width + 1) // 2,), np.float16)
    (scale,) = checked_array(arrays, "scale", (1,), np.float64)
    if not 0 < scale < LARGEST_SCALE:
        raise ValueError("its sums are out of range")
    mean = by_class.sum(0) / total_weight
    products = total_weight * (half * scale + np.outer(mean, mean)[_lower(width)])
    return {BY_CLASS: by_class, PRODUCTS: products}


@lru_cache(maxsize=2)
def _lower(width: int) -> np.ndarray:
    return np.tri(width, dtype=bool)
