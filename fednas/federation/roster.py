"""All that the coordinator knows of the sites: their ids, class counts and checksums."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fednas.data.files.scale import Decoding


@dataclass(frozen=True)
class Member:
    index: int
    id: str
    counts: np.ndarray  # images by split (training, validation, test) and class
    min_images: int = 1  # that each of its figures, and each total with its values, must cover
    decoding: Decoding | None = None  # a real site's own

    @property
    def sizes(self) -> list[int]:
        return self.counts.sum(1).tolist()

    @property
    def train(self) -> int:
        return int(self.counts[0].sum())


@dataclass(frozen=True)
class Roster:
    classes: tuple[str, ...]
    channels: int
    image_size: tuple[int, int]
    clients: tuple[Member, ...]
    # The dataset's own test set, in pieces that workers can share. They are numbered after clients.
    testers: tuple[Member, ...] = ()
    decoding: Decoding | None = None  # of all clients, as far as they agree
    facts: dict[str, Any] = field(default_factory=dict)  # for results.json, such as checksums
    warnings: tuple[str, ...] = ()
    simulated: bool = True
    absentees: tuple[str, ...] = ()  # the ids of the real sites that the study began without

    def training_clients(self, unseen: Collection[int]) -> list[Member]:
        """List the clients that have training images, and are not held out."""
        return [client for client in self.clients if client.train and client.index not in unseen]

    def member(self, index: int) -> Member:
        beyond = index - len(self.clients)
        return self.clients[index] if beyond < 0 else self.testers[beyond]


def largest_first(clients: Iterable[Member]) -> list[Member]:
    """The one order in which clients start and are summed, on every executor."""
    return sorted(clients, key=lambda client: (-client.train, client.index))
