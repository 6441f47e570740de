"""FedALA (Zhang et al., 2023): a client learns how much of the global model to take over."""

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

LOCAL, MIX = "local:", "mix:"  # before the names of a client's personal tensors
# A client's first W trains until the loss of the latest epochs has settled.
SETTLED_EPOCHS, SETTLED_DEVIATION, MAX_EPOCHS = 10, 0.1, 100


class FedAla(Learner):
    """FedAvg, where a client's top layers start from θ = local + W ⊙ (global − local).

    W starts at 1. Before a round it takes steps W ← clip(W − η·∇θ ⊙ (global − local), 0, 1) on a
    `sample_share` of the client's images. `mix_lr` is η.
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
        super().__init__(network, settings)
        self.sample_share, self.mix_lr = sample_share, mix_lr
        self.top = self._top_layers(layers)
        self.is_mixing = False

    def train_round(self, visit: Visit) -> Outcome:
        mix = self.start_from_mix(visit)
        loss = self.fit(visit)
        personal = {LOCAL + name: weight.detach() for name, weight in self.top.items()}
        personal |= {MIX + name: mix[name] for name in mix}
        return Outcome(self.dump(), Tensors.of(personal), loss)

    def personalize(self, visit: Visit) -> None:
        if visit.personal:
            self.start_from_mix(visit)
        else:  # it has never trained, so it fine-tunes the global model
            super().personalize(visit)

    def start_from_mix(self, visit: Visit) -> dict[str, Tensor]:
        """Learn W and load θ. Gives W by name, which is empty in a client's first round."""
        self.receive(visit)
        if not visit.personal:
            return {}
        kept = {name: tensor.to(self.device, copy=True) for name, tensor in visit.personal.items()}
        self.local = {name: kept[LOCAL + name] for name in self.top}
        self.gap = {name: self.top[name].detach() - self.local[name] for name in self.top}
        self.mix = {x: kept.get(MIX + x, torch.ones_like(self.gap[x])) for x in self.top}
        self._load_mix()

        feed, losses = visit.feed.keyed("mix"), list[float]()
        order = feed.keyed(visit.round).rng("sample").permutation(len(feed.shard))
        sample = feed.shard[order[: max(1, int(self.sample_share * len(order)))]]
        is_first = not any(name.startswith(MIX) for name in kept)
        while not losses or (is_first and not _has_settled(losses)):
            epoch = replace(feed.keyed(len(losses)), shard=sample)
            losses.append(self._mix_epoch(replace(visit, feed=epoch)))
        return self.mix

    def step(self, loss: Tensor) -> None:
        if not self.is_mixing:
            super().step(loss)
            return
        for name, weight in self.top.items():
            if weight.grad is not None:
                self.mix[name].sub_(weight.grad * self.gap[name], alpha=self.mix_lr).clamp_(0, 1)
        self._load_mix()
        self.mix_losses.append(loss.detach())

    def _mix_epoch(self, visit: Visit) -> float:
        self.is_mixing, self.mix_losses = True, list[Tensor]()
        try:
            with self.training_only(list(self.top.values())):
                self.fit(visit, adapting=True, epochs=1)
        finally:
            self.is_mixing = False
        return torch.stack(self.mix_losses).mean().item()

    @torch.no_grad()
    def _load_mix(self) -> None:
        for name, weight in self.top.items():
            weight.copy_(self.local[name] + self.mix[name] * self.gap[name])

    def _top_layers(self, count: int) -> dict[str, nn.Parameter]:
        """The head is the first, and the body's modules that train follow from the last."""
        head, body = set(self.head_weights), set(self.body_weights)
        if not head:
            raise FedNASError("baseline=fedala needs a linear head. Use another model.")
        layers = [body & set(module.parameters(recurse=False)) for module in self.network.modules()]
        top = head.union(*[layer for layer in reversed(layers) if layer][: count - 1])
        return {name: weight for name, weight in self.network.named_parameters() if weight in top}


def _has_settled(losses: list[float]) -> bool:
    if len(losses) <= SETTLED_EPOCHS:
        return False
    deviation = torch.tensor(losses[-SETTLED_EPOCHS:]).std(correction=0)
    return len(losses) >= MAX_EPOCHS or not deviation >= SETTLED_DEVIATION  # or it is not finite
