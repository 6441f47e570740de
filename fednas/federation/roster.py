"""All that the coordinator knows of the sites: their ids, class counts and checksums.

A site is whatever holds images and answers tasks: a client, or in a simulation also a piece of the
dataset's own test set (a "tester").
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fednas.data.files.scale import Decoding


@dataclass(frozen=True)
class Member:
    """One site, as the coordinator knows it.

    Attributes:
        index: Its number, by which tasks address it.
        id: Its name, as users see it.
        counts: Its numbers of images, as 3 splits (training, validation, test) × classes.
        min_images: The fewest images that any of its scores, or any sum with its values, may cover.
        decoding: How a real site turns its files into pixels.
    """

    index: int
    id: str
    counts: np.ndarray
    min_images: int = 1
    decoding: Decoding | None = None

    @property
    def sizes(self) -> list[int]:
        """Its numbers of training, validation and test images."""
        return self.counts.sum(1).tolist()

    @property
    def train(self) -> int:
        """Its number of training images."""
        return int(self.counts[0].sum())


@dataclass(frozen=True)
class Roster:
    """The sites of a run, and the form of their data.

    Attributes:
        classes: The classes' names.
        channels: The images' number of channels.
        image_size: Their height and width in pixels.
        clients: The clients, by index.
        testers: The dataset's own test set, in pieces that workers can score in parallel. Their
            indices follow the clients'.
        decoding: How files became pixels, as far as all clients agree.
        facts: Fields for results.json, such as the data's checksums.
        warnings: What reading the data has warned of.
        simulated: False if the clients are real sites.
        absentees: The ids of the invited real sites that the study began without.
    """

    classes: tuple[str, ...]
    channels: int
    image_size: tuple[int, int]
    clients: tuple[Member, ...]
    testers: tuple[Member, ...] = ()
    decoding: Decoding | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    simulated: bool = True
    absentees: tuple[str, ...] = ()

    def training_clients(self, unseen: Collection[int]) -> list[Member]:
        """List the clients that have training images, except the held-out indices in `unseen`."""
        return [client for client in self.clients if client.train and client.index not in unseen]

    def member(self, index: int) -> Member:
        """Return the client or tester with that index."""
        if index < len(self.clients):
            return self.clients[index]
        return self.testers[index - len(self.clients)]


def largest_first(clients: Iterable[Member]) -> list[Member]:
    """Sort clients by their number of training images, descending, and then by index.

    Clients are started and summed in this order on every executor, so the bits are the same.
    """
    return sorted(clients, key=lambda client: (-client.train, client.index))
