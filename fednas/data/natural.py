"""Partitions into the data's own clients: its sites or users."""

import logging

import numpy as np

from fednas.data.images import ImageSet, natural_order, positions_by_name
from fednas.data.partition import Lda, Partition, Rng
from fednas.errors import FedNASError
from fednas.options import Count, Positive

SIMULATED_CLIENTS = 4

log = logging.getLogger(__name__)


class Natural(Partition):
    clients: Count | None = None  # if given, it must be what the data has

    def follows_owners(self, images: ImageSet) -> bool:
        return images.owners is not None

    def assign(self, images: ImageSet, rng: Rng) -> dict[str, np.ndarray]:
        if images.owners is None:
            raise FedNASError(
                "partition=natural needs data with its own clients, such as site/class/image "
                "folders or a table with a client column. This data has none: use partition=lda."
            )
        shares = positions_by_name(images.owners[images.train.rows])
        if self.clients not in (None, len(shares)):
            raise FedNASError(
                f"partition.clients={self.clients}, but the data has {len(shares)} clients of its "
                "own. Remove partition.clients, or add partition=lda to deal the images afresh."
            )
        if len(shares) == 1:
            log.warning("%r is the only client. partition=lda would simulate several.", *shares)
        return {name: shares[name] for name in sorted(shares, key=natural_order)}


class Auto(Natural):
    """`natural` if the data turns out to have its own clients, and `lda` if not."""

    alpha: Positive = 0.5
    min_images: Count = 10

    def assign(self, images: ImageSet, rng: Rng) -> dict[str, np.ndarray]:
        if self.follows_owners(images):
            return super().assign(images, rng)
        clients = self.clients or SIMULATED_CLIENTS
        lda = Lda(clients=clients, alpha=self.alpha, min_images=self.min_images)
        return lda.assign(images, rng)
