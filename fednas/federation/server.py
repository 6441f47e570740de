"""The server's two decisions in a round: which clients take part, and how updates are averaged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from fednas.federation.roster import Member
from fednas.federation.total import Total
from fednas.seeding import stream
from fednas.site.training import Clipping


@dataclass(frozen=True)
class Server:
    """A server that samples and averages as FedAvg does (McMahan et al., 2017)."""

    hides_senders: ClassVar[bool] = False  # whether the result must not reveal who took part

    seed: int
    clients_per_round: int

    @property
    def clipping(self) -> Clipping | None:
        """The bound that each client's update is clipped to. Plain FedAvg has none."""
        return None

    def sample(self, clients: Sequence[Member], round: int) -> list[Member]:
        """Draw that round's participants from `clients`, uniformly and without replacement."""
        rng = stream(self.seed, "sampling", round)
        return [clients[i] for i in rng.choice(len(clients), self.clients_per_round, replace=False)]

    def average(self, previous: Tensor, total: Total, of_changes: bool, round: int) -> Tensor:
        """Return each element's weighted mean over the clients that sent it, as a flat vector.

        An element that nobody sent keeps its previous value.

        Args:
            previous: The global tensors that the round began with, as a flat vector.
            total: The weighted sum of the clients' updates, with the sum of their weights.
            of_changes: Whether `total` sums changes from `previous`, rather than trained values.
            round: The round's number, for subclasses that draw noise.
        """
        if of_changes:
            return previous + total.mean()
        return total.mean(otherwise=previous)
