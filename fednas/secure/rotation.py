"""A secret rotation of feature space (as in FedSVD, Chai et al., 2022).

The coordinator could match a pooled sum of features against images that it holds. Of a rotated
sum, it sees only what no rotation changes. Ridge regression gives the rotated head all the same.
"""

from functools import lru_cache

import numpy as np
from scipy.linalg.lapack import dormqr
from scipy.special import ndtri

from fednas.secure.masks import WORD, add_mask

LAPACK_BLOCK = 64


class Rotation:
    """A uniformly random orthogonal matrix R, kept as Householder reflections (Stewart, 1980).

    These are the reflections that the QR decomposition of a Gaussian matrix would find, drawn
    directly. That takes width² steps, where the decomposition takes width³.
    """

    def __init__(self, seed: bytes, width: int) -> None:
        """Draw the width × width rotation that a 32-byte seed determines."""
        words = np.zeros(width * (width + 1) // 2, WORD)
        add_mask(words, seed, 1)
        gaussians = ndtri((words + 0.5) / 2**32)
        self._reflections = np.zeros((width, width), order="F")
        self._factors = np.empty(width)
        self._signs = np.empty(width)
        start = 0
        for column in range(width):
            vector = gaussians[start : start + width - column]
            start += len(vector)
            length = np.copysign(np.linalg.norm(vector), vector[0])
            self._reflections[column + 1 :, column] = vector[1:] / (vector[0] + length)
            self._factors[column] = (vector[0] + length) / length
            # The sign of QR's diagonal. Without it, R would not be uniform (Mezzadri, 2007).
            self._signs[column] = -np.sign(length)

    def rotate(self, rows: np.ndarray) -> np.ndarray:
        """Return Rf for each row f of an images × width array of features."""
        return self._reflect("N", (rows * self._signs).T).T

    def rotate_back(self, columns: np.ndarray) -> np.ndarray:
        """Return Rᵀw for each column w of a width × classes array of weights.

        Weights that were fitted to rotated features then suit the plain ones.
        """
        return self._signs[:, None] * self._reflect("T", columns.astype(np.float64))

    def _reflect(self, transposed: str, columns: np.ndarray) -> np.ndarray:
        """Multiply a width × n array by the product of the reflections, from the left.

        Args:
            transposed: LAPACK's flag: "N" for the product itself, and "T" for its transpose.
            columns: The array.
        """
        workspace_size = LAPACK_BLOCK * (columns.shape[1] + LAPACK_BLOCK + 1)
        return dormqr("L", transposed, self._reflections, self._factors, columns, workspace_size)[0]


@lru_cache(maxsize=1)
def rotation_of(seed: bytes, width: int) -> Rotation:
    """Return the width × width rotation of that seed.

    The latest one is cached, since a site needs it for its sums and again for the head.
    """
    return Rotation(seed, width)
