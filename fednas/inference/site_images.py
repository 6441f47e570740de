"""The training, validation and test images that belong to one model.

A site is one hospital of a real study, or one client of a simulation. A `Shard` is some images of
a dataset: their rows in its pixel file, and their labels.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np

from fednas.data.images import ImageSet, Shard
from fednas.data.splits import Client, Federation
from fednas.evaluation.cases import patient_numbers
from fednas.site.storage import groups_of


@dataclass(frozen=True)
class SiteImages:
    """A dataset, and the three splits of it that one site has, or that all sites have together."""

    images: ImageSet
    train: Shard
    val: Shard
    test: Shard

    @classmethod
    def of_client(cls, images: ImageSet, client: Client) -> Self:
        """Take the splits that one `client` has of the dataset `images`."""
        return cls(images, *client.shards)

    @classmethod
    def of_all(cls, federation: Federation, unseen: Collection[int]) -> Self:
        """Pool the splits of a simulation's clients, for its global model.

        Args:
            federation: The dataset as it was dealt to the clients. Its own test set is added.
            unseen: The numbers of the clients that were held out of training, and are left out.
        """
        clients = [client for client in federation.clients if client.index not in unseen]
        train = sum((client.train for client in clients), Shard.empty())
        val = sum((client.val for client in clients), Shard.empty())
        test = sum((client.test for client in clients), federation.test)
        return cls(federation.images, train, val, test)

    def patients(self, shard: Shard) -> np.ndarray:
        """Return a number from 0 for each of a shard's images, equal for one patient's."""
        return patient_numbers(groups_of(self.images, shard.rows))
