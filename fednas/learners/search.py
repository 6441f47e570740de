"""FedNAS's client: MiLeNAS steps (He et al., 2020) on a supernet's α and w in turn."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fednas.collector import collector_paused
from fednas.data.batches import Batch, Feed
from fednas.learners.supervised import Learner
from fednas.learners.training import Training
from fednas.models.architecture import SearchNetwork
from fednas.models.space import CELL_KINDS
from fednas.on_device import thread_count
from fednas.spaces import genotype_text
from fednas.spaces.genotype import Genotype
from fednas.spaces.limits import Limits
from fednas.tensors import Tensors

ADAM_BETAS = (0.5, 0.999)


@dataclass(frozen=True)
class SearchRules:
    alpha_lr: float = 3e-4
    alpha_weight_decay: float = 1e-3
    train_weight: float = 1.0  # MiLeNAS's λ
    warmup_rounds: int = 0
    limits: Limits = field(default_factory=Limits)
    cost_weight: float = 1.0
    halves: bool = True
    simultaneous: bool = False


class SearchLearner(Learner):
    network: SearchNetwork

    def __init__(self, network: SearchNetwork, settings: Training, search: SearchRules) -> None:
        super().__init__(network, settings)
        self.rules = search

    @cached_property
    def architecture_parameters(self) -> list[nn.Parameter]:
        return [each for each in self.network.architecture.parameters() if each.requires_grad]

    @cached_property
    def weights(self) -> list[nn.Parameter]:
        return [weight for weight in self.network.supernet.parameters() if weight.requires_grad]

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        rules, alpha = self.rules, self.network.architecture.parameters()
        decay = rules.alpha_weight_decay
        self.adam = torch.optim.Adam(alpha, rules.alpha_lr, ADAM_BETAS, weight_decay=decay)
        return [*super().configure_optimizers(), self.adam]

    def batches(self, feed: Feed) -> Iterator[tuple[Batch, Batch]]:
        for_w, for_alpha = feed.halves() if self.rules.halves else (feed, feed.keyed("alpha"))
        return zip(for_w.shuffled(), for_alpha.cycled(), strict=False)

    @collector_paused()
    def training_step(self, batches: tuple[Batch, Batch]) -> None:
        w_batch, alpha_batch = self._paired(*batches) if self.under_users_trainer else batches
        self.network.architecture.begin_step(self.settings.progress(self.round))
        moves = self.rules.alpha_lr > 0 and self.architecture_parameters
        if not moves or self.round <= self.rules.warmup_rounds:
            self.descend(self.objective(w_batch))
        elif self.rules.simultaneous:
            self.step_both(w_batch, alpha_batch)
        else:
            self.step_alpha(w_batch, alpha_batch)
            self.descend(self.objective(w_batch))

    def _paired(self, first: Any, second: Any) -> tuple[Batch, Batch]:
        """A user's Trainer gives the batches of two loaders, or one batch to be halved."""
        if not isinstance(first, Tensor):
            return Batch(*first), Batch(*second)
        if not self.rules.halves or len(first) < 4:  # BN needs two images in each half
            return Batch(first, second), Batch(first, second)
        w_batch, alpha_batch = map(Batch, first.chunk(2), second.chunk(2))
        return w_batch, alpha_batch

    def step_alpha(self, w_batch: Batch, alpha_batch: Batch) -> None:
        self.adam.zero_grad()
        with self.network.weights_frozen():
            # One backward pass each, so that only one batch's activations are held at a time.
            self._add_alpha_gradient(self.objective(alpha_batch))
            if self.rules.train_weight > 0:
                self._add_alpha_gradient(self.rules.train_weight * self.objective(w_batch))
        self._steer_within_budget()
        self.step_optimizer(self.adam)

    def step_both(self, w_batch: Batch, alpha_batch: Batch) -> None:
        """w's gradient is taken before α's step, in the pass that α needs anyway."""
        self.adam.zero_grad()
        self.sgd.zero_grad()
        loss = self.objective(w_batch)
        self.backpropagate(loss, [*self.weights, *self.architecture_parameters])
        for each in self.architecture_parameters:
            if each.grad is not None:
                each.grad.mul_(self.rules.train_weight)
        with self.network.weights_frozen():
            self._add_alpha_gradient(self.objective(alpha_batch))
        self._steer_within_budget()
        self.step_optimizer(self.adam)
        self.step(loss)

    def step_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Step on one thread, which gives the same bits.

        torch's fused optimizers make all threads meet after each tensor, and the paper's supernet
        has 1,400 small ones. If another program takes a core, each meeting can wait milliseconds.
        """
        with thread_count(1) if torch.get_num_threads() > 1 else nullcontext():
            super().step_optimizer(optimizer)

    def _steer_within_budget(self) -> None:
        """Penalise expected cost for as long as α's favourite genotype is over budget.

        A penalty that never let go would end at the cheapest network, far below the budget.
        """
        limits, architecture = self.rules.limits, self.network.architecture
        prices, candidates = limits.prices, architecture.candidates
        if prices and not limits.affords(limits.capped(self._strengths(), candidates)):
            expected = prices.expected(architecture.alpha, candidates)
            self._add_alpha_gradient(self.rules.cost_weight * expected / limits.most)

    def _add_alpha_gradient(self, loss: Tensor) -> None:
        self.backpropagate(loss, self.architecture_parameters)

    @torch.no_grad()
    def _strengths(self) -> np.ndarray:
        return self.network.architecture.strengths().cpu().numpy()

    def genotype(self) -> Genotype:
        """The genotype of the loaded α."""
        return self.rules.limits.derive(self._strengths(), self.network.architecture.candidates)

    def describe_client(self) -> dict[str, Any]:
        entropy = self.network.architecture.entropy().item()
        description: dict[str, Any] = {"genotype": genotype_text.to_json(self.genotype())}
        if math.isfinite(entropy):  # an adaptation may have diverged, and JSON has no NaN
            description["alpha_entropy"] = entropy
        return description

    @torch.no_grad()
    def describe_shared(self, shared: Tensors) -> dict[str, float]:
        self.load(shared)
        architecture = self.network.architecture
        mean_weights = architecture.alpha.softmax(-1).mean(1).tolist()
        return {
            "alpha_entropy": architecture.entropy().item(),
            "alpha_spread": architecture.alpha.std(-1).mean().item(),
            "identities": self.genotype().identities(),
        } | {
            f"{kind}/{name}": weight
            for kind, weights in zip(CELL_KINDS, mean_weights, strict=True)
            for name, weight in zip(architecture.candidates, weights, strict=True)
        }
