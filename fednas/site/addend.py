"""One site's contribution to a sum over sites, such as its model update or its feature sums.

Under secure aggregation the values become integers before they are masked, so each tensor also
needs a scale. That is given as an exponent of two.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from fednas.tensors import Tensors

# A site whose values are larger than expected says so only in steps of this many bits.
EXCESS_BITS = 4
SMALLEST_EXPECTED = 2.0**-60


@dataclass(frozen=True)
class Addend:
    """Named tensors that one site adds to a sum. Each array has one entry for each tensor.

    Attributes:
        tensors: The site's values.
        weights: The factor by which each tensor enters the total. 0 marks one that is not sent.
        images: How many of the site's images each tensor describes.
        expected: A magnitude that each tensor's values rarely exceed. It must follow from what the
            coordinator already knows, since it sets the scale of the masked integers.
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
        """Make an addend, where each array may be one number that holds for all tensors.

        Args:
            tensors: The site's values.
            images: How many of the site's images each tensor describes.
            weights: The factor by which each tensor enters the total.
            expected: A magnitude that each tensor's values rarely exceed.
        """
        count = len(tensors)
        return cls(
            tensors,
            np.full(count, weights, np.float64),
            np.full(count, images, np.int64),
            np.full(count, expected, np.float64),
        )

    def exponents(self) -> np.ndarray:
        """Return for each tensor an e such that its weighted values lie within ±2 ** e.

        It is the exponent of the expected magnitude, raised in coarse steps only where the values
        are larger. So it tells the coordinator little about them.
        """
        expected = np.maximum(self.weights * self.expected, SMALLEST_EXPECTED)
        expected_exponents = np.ceil(np.log2(expected))
        actual = np.maximum(self.weights * self.tensors.largest(), SMALLEST_EXPECTED)
        excess_steps = np.ceil((np.log2(actual) - expected_exponents) / EXCESS_BITS).clip(0)
        return (expected_exponents + EXCESS_BITS * excess_steps).astype(np.int16)
