"""The settings with which clients train, and the learning rate that follows from them.

A run has one set for each of its phases, such as the search and the retraining. docs/settings.md
explains every key.
"""

import math
from typing import Any, Literal

from fednas.options import BelowOne, Count, CountOrZero, NonNegative, Options, Positive

# The cosine of "cosine" restarts in every round. That of "cosine_rounds" spans all rounds.
Schedule = Literal["cosine", "constant", "cosine_rounds"]
Optimizer = Literal["sgd", "adamw"]
Precision = Literal["float32", "bfloat16"]
Tuning = Literal["auto", "head", "lora", "full"]  # which weights of a pretrained network train


class Training(Options):
    """The training settings of one phase of a run."""

    rounds: CountOrZero
    local_epochs: Count
    batch_size: Count
    lr: Positive
    schedule: Schedule = "constant"
    min_lr: NonNegative = 0.001  # where a cosine schedule ends
    momentum: BelowOne = 0.9
    weight_decay: NonNegative = 3e-4
    clip: Positive | None = 5.0  # the largest norm of a gradient
    adapt_epochs: CountOrZero = 1  # of a client's fine-tuning before it is scored
    refresh_norms: bool = False  # whether batch norm's statistics are then measured again
    class_weights: bool = False
    precision: Precision = "float32"
    compile: bool = False
    optimizer: Optimizer = "sgd"
    proximal: NonNegative = 0.0  # FedProx's μ
    keep_local: tuple[str, ...] = ()  # names the tensors that stay with each client
    freeze_backbone: bool = False
    callbacks: dict[str, dict[str, Any]] | None = None
    adapt_lr: Positive | None = None  # of the fine-tuning; None is `lr`
    tuning: Tuning = "full"

    @property
    def frozen_body(self) -> bool:
        """Whether the layers below the head keep their initial weights and norm statistics."""
        return self.freeze_backbone or self.tuning != "full"

    def progress(self, round: int) -> float:
        """Return how far the phase has come: 0 in round 1, and 1 in the last round."""
        return (round - 1) / max(1, self.rounds - 1)

    def learning_rate(self, round: int, epoch: int) -> float:
        """Return the schedule's learning rate in a round, from 1, and a local epoch, from 0."""
        if self.schedule == "constant":
            return self.lr
        if self.schedule == "cosine":
            share_done = epoch / self.local_epochs
        else:
            share_done = (round - 1) / self.rounds
        floor = min(self.min_lr, self.lr)
        return floor + (self.lr - floor) * (1 + math.cos(math.pi * share_done)) / 2
