"""Reads scikit-learn's 1,797 handwritten digits of 8×8 pixels (Alpaydin and Kaynak, 1998)."""

import numpy as np

from fednas.data.files.cache import cached_pixels
from fednas.data.files.decode import resized
from fednas.data.images import ImageSet, Shard, array_ids
from fednas.data.reader import Reader
from fednas.errors import FedNASError

BRIGHTEST = 16  # the largest pixel value in scikit-learn's arrays


class Digits(Reader):
    """The reader of `dataset=digits`."""

    is_benchmark = True

    def read(self) -> ImageSet:
        """Resize the digits into the cache, and return up to `limit` of them as training images.

        The dataset has no test set of its own.
        """
        from sklearn.datasets import load_digits  # takes a second to import

        if self.root is not None:
            raise FedNASError(
                "dataset=digits comes with scikit-learn and reads no dataset.root. "
                "Say what the folder holds, such as dataset=cifar10 or dataset=folder."
            )
        digits = load_digits()
        images = np.round(digits.images[:, None] * 255 / BRIGHTEST).astype(np.uint8)
        pixels = cached_pixels(
            "digits",
            key=None,
            shape=(len(images), 1, *self.size),
            decode=lambda: (resized(image, self.size) for image in images),
        )
        everything = Shard(np.arange(len(images)), digits.target.astype(np.int64))
        train = everything[self.within_limit(everything.labels)]
        return ImageSet(pixels, tuple("0123456789"), train, Shard.empty(), ids=array_ids(images))
