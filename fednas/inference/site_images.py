"""The images that a model's own site has for it, by split."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fednas.data.images import ImageSet, Shard
from fednas.data.splits import Client, Federation
from fednas.evaluation.cases import patient_numbers
from fednas.evaluation.page import Cohort
from fednas.site.storage import groups_of


@dataclass(frozen=True)
class SiteImages:
    images: ImageSet
    train: Shard
    val: Shard
    test: Shard

    @classmethod
    def of_client(cls, images: ImageSet, client: Client) -> Self:
        return cls(images, *client.shards)

    @classmethod
    def of_all(cls, federation: Federation, unseen: Collection[int]) -> Self:
        """Pool a simulation's images for its global model, less those of the unseen clients."""
        clients = [client for client in federation.clients if client.index not in unseen]
        train, val, test = map(_joined, zip(*(client.shards for client in clients), strict=True))
        return cls(federation.images, train, val, federation.test + test)

    def patients(self, shard: Shard) -> np.ndarray:
        return patient_numbers(groups_of(self.images, shard.rows))

    def cohort(self, shard: Shard) -> Cohort:
        return Cohort(shard.labels, self.patients(shard))


def _joined(shards: Sequence[Shard]) -> Shard:
    return sum(shards, Shard.empty())
