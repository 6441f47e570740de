"""Client-level differential privacy by DP-FedAvg (McMahan et al., 2018).

Clients are sampled independently, each update is clipped, and Gaussian noise is added to their sum.
This covers the network's weights w and the architecture parameters α together.
"""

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
    """The `privacy.*` settings."""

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
        """Whether the run uses differential privacy."""
        return self.name == "dp"

    @model_validator(mode="after")
    def _require_noise_or_epsilon(self) -> Self:
        """Check that a private run sets exactly one of the two, and any other run neither."""
        has_noise, has_epsilon = self.noise is not None, self.epsilon is not None
        if self.private and has_noise == has_epsilon:
            raise ValueError(
                "give either a noise multiplier, such as privacy.noise=1, "
                "or a target, such as privacy.epsilon=8"
            )
        if (has_noise or has_epsilon) and not self.private:
            raise ValueError("privacy.noise and epsilon need privacy=dp")
        return self


@dataclass(frozen=True)
class PrivateServer(Server):
    """A server that samples and averages as DP-FedAvg does.

    Its `clients_per_round` is the expected number of sampled clients, and the average's fixed
    denominator.

    Attributes:
        noise: The noise multiplier z. The noise on the sum has the standard deviation z × S.
        clip: The bound S on the norm of a client's update.
        alpha_share: The bound on the norm of α's update, as a fraction of S.
        stage: The stage's name. It keys the draws, which must be independent between stages.
        repeatable: Whether to draw from the run's seed, rather than from the operating system.
        key: Hexadecimal digits that also key repeatable noise. Two different runs that shared
            their noise could be compared to cancel it.
    """

    hides_senders = True

    noise: float
    clip: float
    alpha_share: float
    stage: str
    repeatable: bool = False
    key: str | None = None

    @property
    def clipping(self) -> Clipping:
        """The bound that each client's update is clipped to."""
        return Clipping(norm=self.clip, alpha_share=self.alpha_share)

    def sample(self, clients: Sequence[Member], round: int) -> list[Member]:
        """Choose that round's participants by Poisson sampling: each client joins independently."""
        if self.repeatable:
            draws = stream(self.seed, "poisson sampling", self.stage, round).random(len(clients))
        else:
            draws = secure_uniform(len(clients))
        rate = self.clients_per_round / len(clients)
        return [client for client, draw in zip(clients, draws, strict=True) if draw < rate]

    def average(self, previous: Tensor, total: Total, of_changes: bool, round: int) -> Tensor:
        """Return `previous` plus the noisy mean of the clipped changes.

        A round that nobody joined gets its noise too.

        Args:
            previous: The global tensors that the round began with, as a flat vector.
            total: The sum of the clients' clipped changes.
            of_changes: Ignored, because a private total always sums changes.
            round: The round's number, which keys repeatable noise.
        """
        noise = self._standard_normal(len(previous), round) * (self.noise * self.clip)
        return previous.double() + (total.sums + noise) / self.clients_per_round

    def _standard_normal(self, count: int, round: int) -> Tensor:
        """Draw `count` standard normal values for that round's noise."""
        if not self.repeatable:
            return torch.special.ndtri(torch.from_numpy(secure_uniform(count)))
        keys = [int(self.key, 16)] if self.key else []
        rng = stream(self.seed, "noise", self.stage, round, *keys)
        return torch.from_numpy(rng.standard_normal(count))


def secure_uniform(count: int) -> np.ndarray:
    """Draw `count` uniform values strictly between 0 and 1, from the system's secure source."""
    random_52_bits = np.frombuffer(os.urandom(8 * count), np.uint64) >> 12
    return (random_52_bits + 0.5) / 2**52
