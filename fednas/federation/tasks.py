"""What goes to a client and what comes back. All of it can be pickled."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal
from uuid import uuid4

import numpy as np
import torch
from torch import nn

from fednas.data.augment import Augmentation
from fednas.data.images import Pixels
from fednas.data.splits import Client
from fednas.federation.ridge import Sums
from fednas.learners.supervised import Learner
from fednas.learners.training import Training
from fednas.seeding import CPU, seeded_torch, stream
from fednas.tensors import Tensors

Criterion = Literal["accuracy", "balanced_accuracy", "last"]
# Puts other weights than random ones into a new network. It runs on the server alone.
Start = Callable[["Blueprint", nn.Module], None]


@dataclass(frozen=True)
class Blueprint:
    """How to build a learner. Workers keep what they built for as long as `key` stays the same."""

    network: Callable[[], nn.Module]
    learner: Callable[[Any, Training], Learner]
    settings: Training
    seed: int
    key: str = field(default_factory=lambda: uuid4().hex)
    mark: str = ""  # networks with different marks share no head and no BN statistics

    def build(self, device: torch.device = CPU, start: Start | None = None) -> Learner:
        """Every build starts from the same initial weights."""
        with seeded_torch(stream(self.seed, "initial weights")):
            network = self.network()
            if start:
                start(self, network)
            learner = self.learner(network.to(device), self.settings).to(device)
            learner.settle_sharing()
        return learner


@dataclass(frozen=True)
class Task:
    """Names a client's data, and carries no images."""

    blueprint: Blueprint
    pixels: Pixels
    augmentation: Augmentation
    client: Client
    round: int
    shared: Tensors
    personal: Tensors | None


@dataclass(frozen=True)
class Train(Task):
    """Answered by an `Update`."""


@dataclass(frozen=True)
class Score(Task):
    """Answered by `Predictions`."""

    personalize: bool
    keep_better: Criterion | None = None  # by which the global model may win over the adapted one


@dataclass(frozen=True)
class Probe(Task):
    """Answered by `FeatureSums`."""

    measures_norms: bool


@dataclass(frozen=True)
class Update:
    client: int
    images: int
    shared: Tensors
    personal: Tensors | None
    loss: float
    logged: dict[str, float] = field(default_factory=dict)  # the learner's `self.log`
    macs: int = 0  # that the task took

    @property
    def nbytes(self) -> int:
        return self.shared.layout.nbytes

    def is_finite(self) -> bool:
        parts = (self.shared, self.personal)
        return bool(np.isfinite(self.loss)) and all(p is None or p.is_finite() for p in parts)


@dataclass(frozen=True)
class Predictions:
    """Logits, a row per image."""

    val: np.ndarray
    test: np.ndarray
    unadapted_test: np.ndarray | None = None
    description: dict[str, Any] = field(default_factory=dict)
    macs: int = 0

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.val, self.test, self.unadapted_test) if x is not None)


@dataclass(frozen=True)
class FeatureSums:
    """Of one client, or added up over several."""

    images: int
    train: Sums
    val: Sums | None
    statistics: dict[str, np.ndarray]  # BN's, times `images`, if they were measured
    macs: int = 0

    def __add__(self, other: "FeatureSums") -> "FeatureSums":
        val = self.val + other.val if self.val and other.val else self.val or other.val
        statistics = {name: each + other.statistics[name] for name, each in self.statistics.items()}
        return FeatureSums(self.images + other.images, self.train + other.train, val, statistics)

    @property
    def nbytes(self) -> int:
        parts: list[Any] = [self.train, self.val, *self.statistics.values()]
        return sum(part.nbytes for part in parts if part is not None)


# Gives each task's answer in the order of the tasks, and takes tasks only as it needs them.
Execute = Callable[[Iterable[Task]], Iterator[Any]]
