"""The server's two decisions: who takes part in a round, and what their total becomes."""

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
    """FedAvg (McMahan et al., 2017)."""

    hides_senders: ClassVar[bool] = False  # whether the result must not tell who sent anything

    seed: int
    clients_per_round: int

    @property
    def clipping(self) -> Clipping | None:
        return None

    def sample(self, clients: Sequence[Member], round: int) -> list[Member]:
        rng = stream(self.seed, "sampling", round)
        return [clients[i] for i in rng.choice(len(clients), self.clients_per_round, replace=False)]

    def average(self, previous: Tensor, total: Total, of_changes: bool, round: int) -> Tensor:
        """Average each element over the clients that sent it. One that nobody sent stays.

        Args:
            previous: The global tensors that the round began with, as a flat vector.
            of_changes: Whether the total is of changes from those, or of the trained values.
        """
        return previous + total.mean() if of_changes else total.mean(otherwise=previous)
