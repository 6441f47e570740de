"""What goes to a client and what comes back. All of it can be pickled."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from torch import nn

from fednas.data.augment import Augmentation
from fednas.data.images import Pixels
from fednas.data.splits import Client
from fednas.learners.supervised import Learner
from fednas.learners.training import Training
from fednas.seeding import CPU, seeded_torch, stream
from fednas.tensors import Tensors


@dataclass(frozen=True)
class Blueprint:
    """How to build a learner. Workers keep what they built for as long as `key` stays the same."""

    network: Callable[[], nn.Module]
    learner: Callable[[Any, Training], Learner]
    settings: Training
    seed: int
    key: str = field(default_factory=lambda: uuid4().hex)

    def build(self, device: torch.device = CPU) -> Learner:
        """Every build starts from the same initial weights."""
        with seeded_torch(stream(self.seed, "initial weights")):
            learner = self.learner(self.network().to(device), self.settings).to(device)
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


@dataclass(frozen=True)
class Update:
    client: int
    images: int
    shared: Tensors
    personal: Tensors | None
    loss: float
    logged: dict[str, float] = field(default_factory=dict)  # the learner's `self.log`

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

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.val, self.test, self.unadapted_test) if x is not None)


# Gives each task's answer in the order of the tasks, and takes tasks only as it needs them.
Execute = Callable[[Iterable[Task]], Iterator[Any]]
