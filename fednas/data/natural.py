"""Partitions that make clients of the data's owners: the sites or users that the data names.

A partition divides a dataset's training images among clients. Its fields are the `partition.*`
settings. A group is a set of images, such as a patient's, that must stay together.
"""

import logging
from dataclasses import replace

import numpy as np

from fednas.data.images import ImageSet, Shard, natural_order, positions_by_name
from fednas.data.partition import Lda, Partition, Rng
from fednas.errors import FedNASError
from fednas.options import Count, Positive

SIMULATED_CLIENTS = 4

log = logging.getLogger(__name__)


def _require_owners(images: ImageSet, partition_name: str) -> np.ndarray:
    """Return each image's owner, or raise an error that the named partition needs owners."""
    if images.owners is None:
        raise FedNASError(
            f"partition={partition_name} needs data with its own clients, such as site/class/image "
            "folders or a table with a client column. This data has none: use partition=lda."
        )
    return images.owners


class Natural(Partition):
    """The partition with one client for each of the data's owners."""

    clients: Count | None = None  # if given, it must be what the data has

    def follows_owners(self, images: ImageSet) -> bool:
        """Tell whether the clients are the data's owners, which they are if the data names any."""
        return images.owners is not None

    def assign(self, images: ImageSet, rng: Rng) -> dict[str, np.ndarray]:
        """Map each owner's name to its images' positions in `images.train`. `rng` is not used."""
        shares = positions_by_name(_require_owners(images, "natural")[images.train.rows])
        if self.clients not in (None, len(shares)):
            raise FedNASError(
                f"partition.clients={self.clients}, but the data has {len(shares)} clients of its "
                "own. Remove partition.clients, or add partition=lda to divide the images anew."
            )
        if len(shares) == 1:
            log.warning("%r is the only client. partition=lda would simulate several.", *shares)
        return {name: shares[name] for name in sorted(shares, key=natural_order)}


class SplitSites(Natural):
    """A partition that divides each owner into `parts` clients, named SITE-1, SITE-2 and so on."""

    parts: Count = 3

    def rename_owners(self, images: ImageSet, rng: Rng) -> ImageSet:
        """Return the dataset with each site's images divided at random among `parts` owners."""
        sites = _require_owners(images, "split")
        owners = sites.astype(object)
        for shard in (images.train, images.val, images.test):
            for site, positions in positions_by_name(sites[shard.rows]).items():
                site_shard = shard[positions]
                groups = images.group_positions(site_shard)
                if shard is images.train and len(groups) < self.parts:
                    raise FedNASError(
                        f"{site!r} has too few images or groups for partition.parts={self.parts}. "
                        "Lower it."
                    )
                parts = self._assign_parts(site_shard, groups, rng)
                for group, part in zip(groups, parts, strict=True):
                    owners[site_shard.rows[group]] = f"{site}-{part + 1}" if site else ""
        return replace(images, owners=owners.astype(str))

    def _assign_parts(self, shard: Shard, groups: list[np.ndarray], rng: Rng) -> np.ndarray:
        """Give each of a site's groups a part number, so that all parts have its class mix.

        Args:
            shard: The site's images.
            groups: For each group, its images' positions in the shard.
            rng: Shuffles the groups within each class, before they are dealt in turn.
        """
        order = np.lexsort((rng.permutation(len(groups)), shard.majority_labels(groups)))
        return order.argsort() % self.parts


class Auto(Natural):
    """A partition that is `natural` if the data names its owners, and otherwise `lda`."""

    alpha: Positive = 0.5
    min_images: Count = 10

    def assign(self, images: ImageSet, rng: Rng) -> dict[str, np.ndarray]:
        """Map each client's id to its images' positions in `images.train`.

        The clients are the owners if there are any, and else simulated by a Dirichlet draw.
        """
        if self.follows_owners(images):
            return super().assign(images, rng)
        clients = self.clients or SIMULATED_CLIENTS
        lda = Lda(clients=clients, alpha=self.alpha, min_images=self.min_images)
        return lda.assign(images, rng)
