"""Clients, each with its own training, validation and test images."""

import hashlib
from dataclasses import dataclass

import numpy as np

from fednas.data.images import ImageSet, Shard
from fednas.data.partition import Partition
from fednas.errors import FedNASError
from fednas.seeding import stream

VAL_SHARE, TEST_SHARE = 0.1, 0.2


@dataclass(frozen=True)
class Client:
    index: int
    id: str
    train: Shard
    val: Shard
    test: Shard

    @property
    def shards(self) -> tuple[Shard, Shard, Shard]:
        return self.train, self.val, self.test

    def class_counts(self, classes: int) -> np.ndarray:
        labels = np.concatenate([shard.labels for shard in self.shards])
        return np.bincount(labels, minlength=classes)


@dataclass(frozen=True)
class Federation:
    images: ImageSet
    clients: tuple[Client, ...]
    test: Shard  # the dataset's own test images, or none if the clients hold theirs

    def fingerprint(self) -> str:
        """Equal for two runs only if they have the same images in the same splits."""
        digest = hashlib.sha256(self.images.fingerprint().encode())
        for shard in (*(shard for client in self.clients for shard in client.shards), self.test):
            digest.update(np.append(shard.rows, -1).astype("<i8").tobytes())
        return digest.hexdigest()


def make_federation(
    images: ImageSet, partition: Partition, seed: int, personalized: bool
) -> Federation:
    central_test = Shard.empty() if personalized else images.test
    shares = partition.assign(images, stream(seed, "partition"))
    clients = tuple(
        _split(index, name, images.train[positions], seed, holds_test=not len(central_test))
        for index, (name, positions) in enumerate(shares.items())
    )
    return Federation(images, clients, central_test)


def _split(index: int, name: str, held: Shard, seed: int, holds_test: bool) -> Client:
    val = max(1, round(VAL_SHARE * len(held)))
    test = max(1, round(TEST_SHARE * len(held))) if holds_test else 0
    if val + test >= len(held):
        raise FedNASError(
            f"Client {name!r} has {len(held)} images, too few to split: it needs "
            f"{val + test + 1}. Raise partition.min_images."
        )
    held = held[stream(seed, "split", index).permutation(len(held))]
    return Client(index, name, held[val + test :], held[:val], held[val : val + test])
