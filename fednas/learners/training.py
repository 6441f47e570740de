"""The settings of one phase of training, and the learning rate that follows from them."""

import math
from typing import Any, Literal

from fednas.options import BelowOne, Count, CountOrZero, NonNegative, Options, Positive

Schedule = Literal["cosine", "constant", "cosine_rounds"]
Optimizer = Literal["sgd", "adamw"]
Precision = Literal["float32", "bfloat16"]
Tuning = Literal["auto", "head", "lora", "full"]


class Training(Options):
    rounds: CountOrZero
    local_epochs: Count
    batch_size: Count
    lr: Positive
    schedule: Schedule = "constant"
    min_lr: NonNegative = 0.001
    momentum: BelowOne = 0.9
    weight_decay: NonNegative = 3e-4
    clip: Positive | None = 5.0
    adapt_epochs: CountOrZero = 1
    refresh_norms: bool = False
    class_weights: bool = False
    precision: Precision = "float32"
    compile: bool = False
    optimizer: Optimizer = "sgd"
    proximal: NonNegative = 0.0
    keep_local: tuple[str, ...] = ()
    freeze_backbone: bool = False
    callbacks: dict[str, dict[str, Any]] | None = None
    adapt_lr: Positive | None = None
    tuning: Tuning = "full"

    @property
    def frozen_body(self) -> bool:
        """Whether the body's own weights and BN statistics stay as they came."""
        return self.freeze_backbone or self.tuning != "full"

    def progress(self, round: int) -> float:
        """0 in the first round and 1 in the last."""
        return (round - 1) / max(1, self.rounds - 1)

    def learning_rate(self, round: int, epoch: int) -> float:
        """Rounds count from 1 and local epochs from 0."""
        if self.schedule == "constant":
            return self.lr
        done = epoch / self.local_epochs if self.schedule == "cosine" else (round - 1) / self.rounds
        floor = min(self.min_lr, self.lr)
        return floor + (self.lr - floor) * (1 + math.cos(math.pi * done)) / 2
