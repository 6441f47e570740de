"""FedNAS's client, which takes MiLeNAS steps (He et al., 2020) on a supernet's α and w in turn.

A supernet has every candidate operation on every edge of its cells. Its architecture parameters α
weigh those candidates, and w is all its other weights. A genotype is the discrete architecture that
α favours. A step takes two batches: w trains on the w-batch, and α on both that and the α-batch.
A `Feed` gives a client's training images in batches.
"""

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
    """The settings of α's training."""

    alpha_lr: float = 3e-4  # 0 freezes α
    alpha_weight_decay: float = 1e-3
    train_weight: float = 1.0  # MiLeNAS's λ: the weight of the w-batch in α's loss
    warmup_rounds: int = 0  # the first rounds, which train w alone
    limits: Limits = field(default_factory=Limits)  # on the genotype's cost and identity edges
    cost_weight: float = 1.0  # of the penalty on α while its genotype is over budget
    halves: bool = True  # whether w-batches and α-batches come from separate halves of the images
    simultaneous: bool = False  # whether w and α share one pass over the w-batch


class SearchLearner(Learner):
    """A client that trains a supernet's w and α, and sends both to be averaged."""

    network: SearchNetwork

    def __init__(self, network: SearchNetwork, settings: Training, search: SearchRules) -> None:
        """Set up the search of a supernet. `settings` govern w's training, and `search` α's."""
        super().__init__(network, settings)
        self.rules = search

    @cached_property
    def architecture_parameters(self) -> list[nn.Parameter]:
        """The trainable parameters that make up α."""
        return [alpha for alpha in self.network.architecture.parameters() if alpha.requires_grad]

    @cached_property
    def weights(self) -> list[nn.Parameter]:
        """The trainable parameters that make up w, which leaves out α."""
        return [weight for weight in self.network.supernet.parameters() if weight.requires_grad]

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        """Make new optimizers: the usual one for w, as `self.sgd`, and `self.adam` for α."""
        self.adam = torch.optim.Adam(
            self.network.architecture.parameters(),
            lr=self.rules.alpha_lr,
            betas=ADAM_BETAS,
            weight_decay=self.rules.alpha_weight_decay,
        )
        return [*super().configure_optimizers(), self.adam]

    def batches(self, feed: Feed) -> Iterator[tuple[Batch, Batch]]:
        """Yield one epoch of (w-batch, α-batch). An epoch is one pass over w's images."""
        if self.rules.halves:
            w_feed, alpha_feed = feed.halves()
        else:
            w_feed, alpha_feed = feed, feed.keyed("alpha")  # the same images, in another order
        return zip(w_feed.shuffled(), alpha_feed.cycled(), strict=False)

    @collector_paused()
    def training_step(self, batches: tuple[Batch, Batch]) -> None:
        """Step α and w on a (w-batch, α-batch), or w alone while α is frozen or warming up."""
        w_batch, alpha_batch = self._pair_batches(*batches) if self.under_users_trainer else batches
        self.network.architecture.begin_step(self.settings.progress(self.round))
        trains_alpha = self.rules.alpha_lr > 0 and bool(self.architecture_parameters)
        if not trains_alpha or self.round <= self.rules.warmup_rounds:
            self.descend(self.objective(w_batch))
        elif self.rules.simultaneous:
            self.step_both(w_batch, alpha_batch)
        else:
            self.step_alpha(w_batch, alpha_batch)
            self.descend(self.objective(w_batch))

    def _pair_batches(self, first: Any, second: Any) -> tuple[Batch, Batch]:
        """Make a (w-batch, α-batch) from the two things that a user's own Trainer gives a step.

        With two data loaders, `first` and `second` are a batch of each. With one loader they are
        its images and labels, and that batch is cut in half.
        """
        if not isinstance(first, Tensor):
            return Batch(*first), Batch(*second)
        images, labels = first, second
        if not self.rules.halves or len(images) < 4:  # batch norm needs two images in each half
            return Batch(images, labels), Batch(images, labels)
        w_batch, alpha_batch = map(Batch, images.chunk(2), labels.chunk(2))
        return w_batch, alpha_batch

    def step_alpha(self, w_batch: Batch, alpha_batch: Batch) -> None:
        """Take one Adam step on α, for the loss L(α-batch) + λ·L(w-batch). w stays as it is."""
        self.adam.zero_grad()
        with self.network.weights_frozen():
            # One backward pass each, so that only one batch's activations are held at a time.
            self._add_alpha_gradient(self.objective(alpha_batch))
            if self.rules.train_weight > 0:
                self._add_alpha_gradient(self.rules.train_weight * self.objective(w_batch))
        self._add_budget_penalty()
        self.step_optimizer(self.adam)

    def step_both(self, w_batch: Batch, alpha_batch: Batch) -> None:
        """Step α as `step_alpha` does, and step w with its gradient from before α has moved.

        One pass over the w-batch serves both, so a step takes two passes and not three.
        """
        self.adam.zero_grad()
        self.sgd.zero_grad()
        loss = self.objective(w_batch)
        self.backpropagate(loss, [*self.weights, *self.architecture_parameters])
        for alpha in self.architecture_parameters:
            if alpha.grad is not None:
                alpha.grad.mul_(self.rules.train_weight)
        with self.network.weights_frozen():
            self._add_alpha_gradient(self.objective(alpha_batch))
        self._add_budget_penalty()
        self.step_optimizer(self.adam)
        self.step(loss)

    def step_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Take the optimizer's step on a single thread, which gives the same bits.

        torch's fused optimizers synchronise all threads after each tensor, and the paper's supernet
        has 1,400 small ones. If another program takes a core, each wait can last milliseconds.
        """
        with thread_count(1) if torch.get_num_threads() > 1 else nullcontext():
            super().step_optimizer(optimizer)

    def _add_budget_penalty(self) -> None:
        """Add the gradient of the expected cost to α's, if α's genotype is over the budget.

        A penalty that always applied would end at the cheapest network, far below the budget.
        """
        limits = self.rules.limits
        if not limits.prices:  # there is no budget
            return
        architecture = self.network.architecture
        favourite = limits.capped(self._candidate_strengths(), architecture.candidates)
        if not limits.affords(favourite):
            expected_cost = limits.prices.expected(architecture.alpha, architecture.candidates)
            self._add_alpha_gradient(self.rules.cost_weight * expected_cost / limits.max_cost)

    def _add_alpha_gradient(self, loss: Tensor) -> None:
        """Add the loss's gradient to the `.grad` of α, and leave that of w alone."""
        self.backpropagate(loss, self.architecture_parameters)

    @torch.no_grad()
    def _candidate_strengths(self) -> np.ndarray:
        """Return the weight that α gives each candidate, as cell kinds × edges × candidates."""
        return self.network.architecture.strengths().cpu().numpy()

    def genotype(self) -> Genotype:
        """Derive the genotype of the loaded α, within the search's limits."""
        candidates = self.network.architecture.candidates
        return self.rules.limits.derive(self._candidate_strengths(), candidates)

    def describe_client(self) -> dict[str, Any]:
        """Return the genotype and the entropy of the loaded α, as JSON for a client's results."""
        entropy = self.network.architecture.entropy().item()
        description: dict[str, Any] = {"genotype": genotype_text.to_json(self.genotype())}
        if math.isfinite(entropy):  # an adaptation may have diverged, and JSON has no NaN
            description["alpha_entropy"] = entropy
        return description

    @torch.no_grad()
    def describe_shared(self, shared: Tensors) -> dict[str, float]:
        """Load the server's tensors, `shared`, and describe their α for the round's metrics.

        Returns:
            α's entropy and spread, its genotype's identity edges, and for each kind of cell every
            candidate's softmax weight, averaged over the edges.
        """
        self.load(shared)
        architecture = self.network.architecture
        columns: dict[str, float] = {
            "alpha_entropy": architecture.entropy().item(),
            "alpha_spread": architecture.alpha.std(-1).mean().item(),
            "identities": self.genotype().identities(),
        }
        mean_weights = architecture.alpha.softmax(-1).mean(1).tolist()
        for kind, weights in zip(CELL_KINDS, mean_weights, strict=True):
            for candidate, weight in zip(architecture.candidates, weights, strict=True):
                columns[f"{kind}/{candidate}"] = weight
        return columns
