"""Client-level differential privacy: DP-FedAvg (McMahan et al., 2018), over w and α together."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from fednas.federation.roster import Member
from fednas.federation.server import Server
from fednas.federation.total import Total
from fednas.options import Options, Positive
from fednas.seeding import stream
from fednas.site.training import Clipping


class Privacy(Options):
    """The `privacy.*` keys."""

    name: Literal["none", "dp"] = "none"
    noise: Annotated[Positive, Field(ge=1e-3, le=1e5)] | None = None
    epsilon: Annotated[Positive, Field(ge=0.01, le=1e4)] | None = None
    delta: Annotated[Positive, Field(ge=1e-12, le=0.5)] = 1e-5
    clip: Positive = 1.0
    alpha_share: Annotated[Positive, Field(lt=1)] = 0.3
    local_alpha: bool = False
    repeatable: bool = False

    @property
    def private(self) -> bool:
        return self.name == "dp"

    @model_validator(mode="after")
    def _one_way_to_set_the_noise(self) -> Self:
        given = (self.noise is not None) + (self.epsilon is not None)
        if self.private and given != 1:
            raise ValueError(
                "give either a noise multiplier, such as privacy.noise=1, "
                "or a target, such as privacy.epsilon=8"
            )
        if given and not self.private:
            raise ValueError("privacy.noise and epsilon need privacy=dp")
        return self


@dataclass(frozen=True)
class PrivateServer(Server):
    """`clients_per_round` is the expected number, qK, and the fixed denominator."""

    hides_senders = True

    noise: float  # z
    clip: float  # S
    alpha_share: float  # S_α / S
    stage: str  # composition needs each stage's draws to be independent of the others'
    repeatable: bool = False  # whether to draw from the seed, and not from the system
    key: str | None = None  # keeps repeatable runs from sharing noise, which would cancel

    @property
    def clipping(self) -> Clipping:
        return Clipping(norm=self.clip, alpha_share=self.alpha_share)

    def sample(self, clients: Sequence[Member], round: int) -> list[Member]:
        seeded = stream(self.seed, "poisson sampling", self.stage, round).random
        draws = (seeded if self.repeatable else secure_uniform)(len(clients))
        rate = self.clients_per_round / len(clients)
        return [client for client, draw in zip(clients, draws, strict=True) if draw < rate]

    def average(self, previous: Tensor, total: Total, of_changes: bool, round: int) -> Tensor:
        """Add noise to the total of clipped changes. A round that nobody joined gets it too."""
        noise = self._normal(len(previous), round) * (self.noise * self.clip)
        return previous.double() + (total.sums + noise) / self.clients_per_round

    def _normal(self, count: int, round: int) -> Tensor:
        if not self.repeatable:
            return torch.special.ndtri(torch.from_numpy(secure_uniform(count)))
        keys = [int(self.key, 16)] if self.key else []
        rng = stream(self.seed, "noise", self.stage, round, *keys)
        return torch.from_numpy(rng.standard_normal(count))


def secure_uniform(count: int) -> np.ndarray:
    """Strictly between 0 and 1, from the system's secure source. No seed can tell them."""
    return ((np.frombuffer(os.urandom(8 * count), np.uint64) >> 12) + 0.5) / 2**52
