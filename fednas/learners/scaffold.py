"""SCAFFOLD (Karimireddy et al., 2020): control variates that correct the drift of clients.

A client's control variate cᵢ estimates its mean gradient, and the server's c is the mean of all
cᵢ. A `Visit` is one client's turn in a round. It has the global weights and c as `shared`, and cᵢ
as `personal`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fednas.learners.supervised import Learner, Outcome, Visit
from fednas.learners.training import Training
from fednas.tensors import Tensors

CONTROL = "control:"  # a weight's part of c has this prefix before the weight's name


class Scaffold(Learner):
    """FedAvg, where each local step adds c − cᵢ to the gradient."""

    allows_privacy = False

    def __init__(self, network: nn.Module, settings: Training) -> None:
        """Set up SCAFFOLD's client, which has a control variate for each trainable weight."""
        super().__init__(network, settings)
        self.weight_names = [
            name for name, weight in network.named_parameters() if weight.requires_grad
        ]
        self.corrections: list[Tensor] = []  # c − cᵢ, for each weight
        self.summed_lr = 0.0  # over the round's steps so far: the paper's Kη

    @classmethod
    def objections(cls, settings: Training) -> Iterator[str]:
        """Yield an error message for each training setting that SCAFFOLD cannot work with."""
        if settings.momentum or settings.optimizer != "sgd":
            yield "its control variates hold for plain SGD only. Use optimizer=sgd momentum=0"
        if settings.keep_local:
            yield "it has a control variate for every weight. Remove keep_local"

    def initial_shared(self) -> Tensors:
        """Return the server's first tensors: the network's, and a control variate c of zeros."""
        start = self.dump()
        controls = {CONTROL + name: torch.zeros_like(start[name]) for name in self.weight_names}
        return Tensors.of({**start, **controls})

    def is_increment(self, name: str) -> bool:
        """Tell whether the tensor `name` is part of c, for which clients send only a change."""
        return name.startswith(CONTROL)

    def train_round(self, visit: Visit) -> Outcome:
        """Train with corrected steps. Send the weights and cᵢ's change, and keep the new cᵢ."""
        self.receive(visit)
        names = self.weight_names
        c = {name: visit.shared[CONTROL + name] for name in names}
        c_i = visit.personal or {name: torch.zeros_like(c[name]) for name in names}
        self.corrections = [(c[name] - c_i[name]).to(self.device) for name in names]
        self.summed_lr = 0.0
        loss = self.fit(visit)
        trained = self.dump()
        change = {
            name: (visit.shared[name] - trained[name]) / self.summed_lr - c[name] for name in names
        }
        sent = Tensors.of({**trained, **{CONTROL + name: change[name] for name in names}})
        new_c_i = Tensors.of({name: c_i[name] + change[name] for name in names})
        return Outcome(sent, new_c_i, loss)

    def step(self, loss: Tensor) -> None:
        """Take the SGD step for a batch's `loss`, and then move the weights by −lr·(c − cᵢ).

        The correction is not clipped, so that cᵢ comes out as the mean of the gradients.
        Fine-tuning before a client is scored gets no correction.
        """
        super().step(loss)
        if not self.adapting:
            lr = self.sgd.param_groups[0]["lr"]
            with torch.no_grad():
                for weight, correction in zip(self.weights, self.corrections, strict=True):
                    weight.sub_(correction, alpha=lr)
            self.summed_lr += lr
