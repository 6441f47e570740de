"""FedALA (Zhang et al., 2023): each client learns how much of the global model to take over.

A client starts a round with its top layers at θ = local + W ⊙ (global − local). `local` is those
layers as it last trained them, and the "mix" W has a value in [0, 1] for each of their weights.

A `Visit` is one client's turn in a round. It has the server's tensors as `shared`, those that the
client kept as `personal`, and its training images as `feed`.
"""

from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from fednas.errors import FedNASError
from fednas.learners.supervised import Learner, Outcome, Visit
from fednas.learners.training import Training
from fednas.options import Count, Positive
from fednas.tensors import Tensors

# Prefixes of the names of the tensors that a client keeps.
LOCAL = "local:"
MIX = "mix:"
# A client's first W trains until the losses of the latest epochs have a small standard deviation.
SETTLED_EPOCHS = 10
SETTLED_DEVIATION = 0.1
MAX_EPOCHS = 100


class FedAla(Learner):
    """FedAvg, where a client's top layers start each round from the mix θ.

    W starts at 1. Before a round it takes steps W ← clip(W − η·∇θ ⊙ (global − local), 0, 1).
    """

    only_personalized = True

    def __init__(
        self,
        network: nn.Module,
        settings: Training,
        layers: Count = 1,
        sample_share: Annotated[Positive, Field(le=1)] = 0.8,
        mix_lr: Positive = 1.0,
    ) -> None:
        """Set up FedALA's client.

        Args:
            layers: How many layers are mixed, counted from the head down.
            sample_share: The share of a client's training images on which W trains.
            mix_lr: η, the learning rate of W.
        """
        super().__init__(network, settings)
        self.sample_share = sample_share
        self.mix_lr = mix_lr
        self.top_weights = self._find_top_weights(layers)
        self.is_training_mix = False

    def train_round(self, visit: Visit) -> Outcome:
        """Train from θ and send the whole model. The client keeps its top layers and W."""
        mix = self.start_from_mix(visit)
        loss = self.fit(visit)
        personal = {LOCAL + name: weight.detach() for name, weight in self.top_weights.items()}
        personal |= {MIX + name: mix[name] for name in mix}
        return Outcome(self.dump(), Tensors.of(personal), loss)

    def personalize(self, visit: Visit) -> None:
        """Load the model that scores the client: the global one, with θ as its top layers."""
        if visit.personal:
            self.start_from_mix(visit)
        else:  # it has never trained, so it fine-tunes the global model
            super().personalize(visit)

    def start_from_mix(self, visit: Visit) -> dict[str, Tensor]:
        """Load the global model, train the client's W, and leave θ in the top layers.

        Returns:
            W, by the weights' names. It is empty in a client's first round, which has no `local`.
        """
        self.receive(visit)
        if not visit.personal:
            return {}
        kept = {name: tensor.to(self.device, copy=True) for name, tensor in visit.personal.items()}
        self.local: dict[str, Tensor] = {}
        self.gap: dict[str, Tensor] = {}  # global − local
        self.mix: dict[str, Tensor] = {}
        for name, global_weight in self.top_weights.items():
            self.local[name] = kept[LOCAL + name]
            self.gap[name] = global_weight.detach() - self.local[name]
            self.mix[name] = kept.get(MIX + name, torch.ones_like(self.gap[name]))
        self._load_mixed_weights()
        self._train_mix(visit, until_settled=not any(name.startswith(MIX) for name in kept))
        return self.mix

    def step(self, loss: Tensor) -> None:
        """Apply the gradients of a batch's `loss`: to W while that trains, and else as usual."""
        if not self.is_training_mix:
            super().step(loss)
            return
        for name, weight in self.top_weights.items():
            if weight.grad is not None:
                self.mix[name].sub_(weight.grad * self.gap[name], alpha=self.mix_lr).clamp_(0, 1)
        self._load_mixed_weights()
        self.mix_losses.append(loss.detach())

    def _train_mix(self, visit: Visit, until_settled: bool) -> None:
        """Train W on a sample of the client's images, for one epoch or until its loss settles."""
        feed = visit.feed.keyed("mix")
        order = feed.keyed(visit.round).rng("sample").permutation(len(feed.shard))
        sample_size = max(1, int(self.sample_share * len(order)))
        sample = feed.shard[order[:sample_size]]
        epoch_losses: list[float] = []
        while not epoch_losses or (until_settled and not _has_settled(epoch_losses)):
            epoch_feed = replace(feed.keyed(len(epoch_losses)), shard=sample)
            epoch_losses.append(self._train_mix_epoch(replace(visit, feed=epoch_feed)))

    def _train_mix_epoch(self, visit: Visit) -> float:
        """Train W for one pass over the visit's feed, and return the mean loss."""
        self.is_training_mix = True
        self.mix_losses: list[Tensor] = []
        try:
            with self.training_only(list(self.top_weights.values())):
                self.fit(visit, adapting=True, epochs=1)
        finally:
            self.is_training_mix = False
        return torch.stack(self.mix_losses).mean().item()

    @torch.no_grad()
    def _load_mixed_weights(self) -> None:
        """Set the network's top layers to θ, for the current W."""
        for name, weight in self.top_weights.items():
            weight.copy_(self.local[name] + self.mix[name] * self.gap[name])

    def _find_top_weights(self, layer_count: int) -> dict[str, nn.Parameter]:
        """Return the trainable weights of the last `layer_count` layers, by name.

        The head counts as one layer, and so does each of the body's modules that has such weights.
        """
        head, body = set(self.head_weights), set(self.body_weights)
        if not head:
            raise FedNASError("baseline=fedala needs a linear head. Use another model.")
        modules = self.network.modules()
        weights_by_module = [body & set(module.parameters(recurse=False)) for module in modules]
        layers_from_top = [weights for weights in reversed(weights_by_module) if weights]
        top = head.union(*layers_from_top[: layer_count - 1])
        return {name: weight for name, weight in self.network.named_parameters() if weight in top}


def _has_settled(epoch_losses: list[float]) -> bool:
    """Tell whether W's first training may stop, given the mean loss of each epoch so far."""
    if len(epoch_losses) <= SETTLED_EPOCHS:
        return False
    deviation = torch.tensor(epoch_losses[-SETTLED_EPOCHS:]).std(correction=0)
    has_diverged = bool(deviation.isnan())
    return len(epoch_losses) >= MAX_EPOCHS or has_diverged or bool(deviation < SETTLED_DEVIATION)
