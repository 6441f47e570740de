"""Partitions into the data's own clients: its sites or users."""

import logging
from dataclasses import replace

import numpy as np

from fednas.data.images import ImageSet, Shard, natural_order, positions_by_name
from fednas.data.partition import Lda, Partition, Rng
from fednas.errors import FedNASError
from fednas.options import Count, Positive

SIMULATED_CLIENTS = 4

log = logging.getLogger(__name__)


def _owners(images: ImageSet, partition: str) -> np.ndarray:
    if images.owners is None:
        raise FedNASError(
            f"partition={partition} needs data with its own clients, such as site/class/image "
            "folders or a table with a client column. This data has none: use partition=lda."
        )
    return images.owners


class Natural(Partition):
    clients: Count | None = None  # if given, it must be what the data has

    def follows_owners(self, images: ImageSet) -> bool:
        return images.owners is not None

    def assign(self, images: ImageSet, rng: Rng) -> dict[str, np.ndarray]:
        shares = positions_by_name(_owners(images, "natural")[images.train.rows])
        if self.clients not in (None, len(shares)):
            raise FedNASError(
                f"partition.clients={self.clients}, but the data has {len(shares)} clients of its "
                "own. Remove partition.clients, or add partition=lda to deal the images afresh."
            )
        if len(shares) == 1:
            log.warning("%r is the only client. partition=lda would simulate several.", *shares)
        return {name: shares[name] for name in sorted(shares, key=natural_order)}


class SplitSites(Natural):
    """Each of the data's own clients becomes several, named SITE-1, SITE-2 and so on."""

    parts: Count = 3

    def with_owners(self, images: ImageSet, rng: Rng) -> ImageSet:
        sites = _owners(images, "split")
        owners = sites.astype(object)
        for shard in (images.train, images.val, images.test):
            for site, positions in positions_by_name(sites[shard.rows]).items():
                units = images.units(own := shard[positions])
                if shard is images.train and len(units) < self.parts:
                    raise FedNASError(
                        f"{site!r} has too few images or groups for partition.parts={self.parts}. "
                        "Lower it."
                    )
                for unit, part in zip(units, self._dealt(own, units, rng), strict=True):
                    owners[own.rows[unit]] = site and f"{site}-{part + 1}"
        return replace(images, owners=owners.astype(str))

    def _dealt(self, shard: Shard, units: list[np.ndarray], rng: Rng) -> np.ndarray:
        """Each unit's part. Dealt class by class, so that all parts have the site's own mix."""
        order = np.lexsort((rng.permutation(len(units)), shard.commonest_labels(units)))
        return order.argsort() % self.parts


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
