"""The two forms in which a site sends the feature sums that ridge regression needs.

The sums are Σ y fᵀ (`by_class`) and Σ f fᵀ (`products`), for features f and one-hot labels y. The
additive form can be masked and added up. The compact form is smaller, and is sent unmasked.
"""

from functools import lru_cache

import numpy as np
import torch

from fednas.heads.ridge import FeatureSums
from fednas.site.messages import Arrays, checked_array
from fednas.tensors import Layout

BY_CLASS, PRODUCTS = "by_class", "products"
SMALLEST_SCALE, LARGEST_SCALE = 1e-60, 1e80  # the latter is beyond the square of any float32


def sums_layout(width: int, classes: int) -> Layout:
    """Return the names and shapes of the additive form, for features of this width.

    The products are symmetric, so only their lower triangle is sent.
    """
    shapes = {BY_CLASS: (classes, width), PRODUCTS: (width * (width + 1) // 2,)}
    return Layout.of_shapes(shapes, torch.float64)


def additive(sums: FeatureSums) -> dict[str, np.ndarray]:
    """Return the sums in the additive form, as the arrays of `sums_layout`."""
    return {BY_CLASS: sums.by_class, PRODUCTS: sums.products[_lower_triangle(len(sums.products))]}


def from_additive(
    class_weights: np.ndarray, by_class: np.ndarray, triangle: np.ndarray
) -> FeatureSums:
    """Rebuild the sums from their additive form.

    Args:
        class_weights: The summed weights of the images in each class.
        by_class: The weighted sum of each class's features, classes × width.
        triangle: The lower triangle of the products, row after row.
    """
    lower = _lower_triangle(by_class.shape[1])
    products = np.empty(lower.shape)
    products[lower] = products.T[lower] = triangle
    return FeatureSums(class_weights, by_class, products)


def compact(sums: FeatureSums) -> dict[str, np.ndarray]:
    """Return the sums in the compact form: the site's own classes, and a float16 covariance."""
    triangle = sums.covariance[_lower_triangle(len(sums.products))]
    scale = np.abs(triangle).max(keepdims=True).clip(SMALLEST_SCALE)
    return {
        BY_CLASS: sums.by_class[sums.class_weights > 0].astype(np.float32),
        "covariance": (triangle / scale).astype(np.float16),
        "scale": scale,
    }


def read_compact(arrays: Arrays, class_weights: np.ndarray, width: int) -> dict[str, np.ndarray]:
    """Turn a site's compact form into the additive one. Raises ValueError if it is malformed.

    Args:
        arrays: The arrays that the site sent.
        class_weights: The summed weights of the site's images in each class.
        width: The number of features.
    """
    present, total_weight = class_weights > 0, class_weights.sum()
    by_class = np.zeros((len(class_weights), width))
    by_class[present] = checked_array(arrays, BY_CLASS, (int(present.sum()), width), np.float32)
    triangle = checked_array(arrays, "covariance", (width * (width + 1) // 2,), np.float16)
    (scale,) = checked_array(arrays, "scale", (1,), np.float64)
    if not 0 < scale < LARGEST_SCALE:
        raise ValueError("its sums are out of range")
    mean = by_class.sum(0) / total_weight
    products = total_weight * (triangle * scale + np.outer(mean, mean)[_lower_triangle(width)])
    return {BY_CLASS: by_class, PRODUCTS: products}


@lru_cache(maxsize=2)
def _lower_triangle(width: int) -> np.ndarray:
    """Return the mask of a width × width matrix's lower triangle, with its diagonal."""
    return np.tri(width, dtype=bool)
