"""SCAFFOLD (Karimireddy et al., 2020): control variates against the drift of clients."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fednas.learners.supervised import Learner, Outcome, Visit
from fednas.learners.training import Training
from fednas.tensors import Tensors

CONTROL = "control:"


class Scaffold(Learner):
    """Each step adds c − cᵢ to the gradient. c travels with w, and each client keeps its cᵢ."""

    allows_privacy = False

    def __init__(self, network: nn.Module, settings: Training) -> None:
        super().__init__(network, settings)
        self.names = [name for name, each in network.named_parameters() if each.requires_grad]
        self.correction: list[Tensor] = []
        self.summed_rates = 0.0  # Kη

    @classmethod
    def objections(cls, settings: Training) -> Iterator[str]:
        if settings.momentum or settings.optimizer != "sgd":
            yield "its control variates hold for plain SGD only. Use optimizer=sgd momentum=0"
        if settings.keep_local:
            yield "it has a control variate for every weight. Remove keep_local"

    def initial_shared(self) -> Tensors:
        start = self.dump()
        return Tensors.of(
            {**start, **{CONTROL + n: torch.zeros_like(start[n]) for n in self.names}}
        )

    def is_increment(self, name: str) -> bool:
        return name.startswith(CONTROL)

    def train_round(self, visit: Visit) -> Outcome:
        self.receive(visit)
        c = {name: visit.shared[CONTROL + name] for name in self.names}
        own = visit.personal or {name: torch.zeros_like(c[name]) for name in c}
        self.correction = [(c[name] - own[name]).to(self.device) for name in c]
        self.summed_rates = 0.0
        loss, trained = self.fit(visit), self.dump()
        change = {n: (visit.shared[n] - trained[n]) / self.summed_rates - c[n] for n in c}
        sent = Tensors.of({**trained, **{CONTROL + name: change[name] for name in c}})
        return Outcome(sent, Tensors.of({name: own[name] + change[name] for name in c}), loss)

    def step(self, loss: Tensor) -> None:
        """The correction is not clipped, so that cᵢ comes out as the mean of the gradients."""
        super().step(loss)
        if not self.adapting:
            rate = self.sgd.param_groups[0]["lr"]
            with torch.no_grad():
                for weight, correction in zip(self.weights, self.correction, strict=True):
                    weight.sub_(correction, alpha=rate)
            self.summed_rates += rate
