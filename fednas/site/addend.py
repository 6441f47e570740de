"""One site's part of a sum over sites."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from fednas.tensors import Tensors

# A site whose values are larger than expected says by how many such steps, and no more exactly.
EXCESS_BITS = 4
SMALLEST_EXPECTED = 2.0**-60


@dataclass(frozen=True)
class Addend:
    """The total gains each tensor times its weight. The arrays have one entry for each tensor.

    Attributes:
        weights: 0 marks a tensor that this site does not send.
        images: How many of the site's images each tensor describes.
        expected: A size that its values rarely exceed. It must follow from what the coordinator
            already knows, since it sets the scale at which masked values become integers.
    """

    tensors: Tensors
    weights: np.ndarray
    images: np.ndarray
    expected: np.ndarray

    @classmethod
    def of(
        cls,
        tensors: Tensors,
        images: ArrayLike,
        weights: ArrayLike = 1.0,
        expected: ArrayLike = SMALLEST_EXPECTED,
    ) -> Self:
        """Make one from numbers that hold for all tensors, or from one for each."""
        count = len(tensors)
        return cls(
            tensors,
            np.full(count, weights, np.float64),
            np.full(count, images, np.int64),
            np.full(count, expected, np.float64),
        )

    def exponents(self) -> np.ndarray:
        """Give for each tensor an e such that its weighted values lie within ±2 ** e."""
        expected = np.maximum(self.weights * self.expected, SMALLEST_EXPECTED)
        public = np.ceil(np.log2(expected))
        actual = np.maximum(self.weights * self.tensors.largest(), SMALLEST_EXPECTED)
        excess = np.ceil((np.log2(actual) - public) / EXCESS_BITS).clip(0)
        return (public + EXCESS_BITS * excess).astype(np.int16)
