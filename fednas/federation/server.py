"""The server's two decisions: who takes part in a round, and what their updates average to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from fednas.federation.roster import Member
from fednas.seeding import stream
from fednas.tensors import Tensors

PIECE = 2**15  # values widened to float64 at a time, so that the copy stays in the CPU's cache


class Sent(NamedTuple):
    images: int
    tensors: Tensors


@dataclass(frozen=True)
class Server:
    """FedAvg (McMahan et al., 2017)."""

    hides_senders: ClassVar[bool] = False  # whether the result must not tell who sent anything

    seed: int
    clients_per_round: int

    def sample(self, clients: Sequence[Member], round: int) -> list[Member]:
        rng = stream(self.seed, "sampling", round)
        return [clients[i] for i in rng.choice(len(clients), self.clients_per_round, replace=False)]

    def aggregate(self, previous: Tensors, updates: Iterable[Sent], round: int) -> Tensors:
        """Average each element over the clients that sent it, weighted by their training images.

        Updates are added one at a time, in float64. An element that nobody sent stays as it was.
        """
        total = torch.zeros_like(previous.flat, dtype=torch.float64)
        images = torch.zeros_like(total)
        images_everywhere = 0
        for update in updates:
            sent = update.tensors
            if sent.layout == previous.layout:
                for sums, values in zip(total.split(PIECE), sent.flat.split(PIECE), strict=True):
                    sums.add_(values, alpha=update.images)
                images_everywhere += update.images
            elif sent:
                weighted = sent.layout.views(sent.flat.double() * update.images)
                torch._foreach_add_(previous.layout.regions(total, sent.layout), weighted)
                torch._foreach_add_(previous.layout.regions(images, sent.layout), update.images)
        images += images_everywhere
        return previous.with_values(torch.where(images > 0, total / images, previous.flat))
