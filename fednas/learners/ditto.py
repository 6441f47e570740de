"""Personal models that last from round to round: Ditto (Li et al., 2021), and training alone."""

import torch
from torch import Tensor, nn

from fednas.learners.supervised import Learner, Outcome, Visit
from fednas.learners.training import Training
from fednas.options import NonNegative
from fednas.tensors import Tensors


class Local(Learner):
    """Each client trains its own model v, and nothing is sent."""

    has_global_model = False
    only_personalized = True
    serves_new_clients = False

    def __init__(self, network: nn.Module, settings: Training) -> None:
        super().__init__(network, settings)
        self.initial = Tensors.of(network.state_dict())

    def initial_shared(self) -> Tensors:
        return Tensors.of({})

    def initial_personal(self) -> Tensors:
        return self.initial

    def personalize(self, visit: Visit) -> None:
        self.load(self.initial if visit.personal is None else visit.personal)

    def train_round(self, visit: Visit) -> Outcome:
        self.personalize(visit)
        loss = self.fit(visit)
        return Outcome(visit.shared, self.dump(), loss)


class Ditto(Local):
    """FedAvg for the global w, and v ← v − η(∇F(v) + λ(v − wᵗ)), where `pull` is λ."""

    has_global_model = True

    def __init__(self, network: nn.Module, settings: Training, pull: NonNegative = 1.0) -> None:
        super().__init__(network, settings)
        self.pull = pull
        self.anchor: list[Tensor] = []

    def initial_shared(self) -> Tensors:
        return self.initial

    def trains_global_model(self) -> bool:
        return not self.anchor

    def train_round(self, visit: Visit) -> Outcome:
        self.receive(visit)
        start_of_round = [weight.detach().clone() for weight in self.weights]
        self.anchor = []
        self.fit(visit)
        trained = self.dump()
        self.anchor = start_of_round
        return super().train_round(visit)._replace(shared=trained)

    def step(self, loss: Tensor) -> None:
        with torch.no_grad():
            for v, w in zip(self.weights, self.anchor, strict=False):
                if v.grad is not None:
                    v.grad.add_(v - w, alpha=self.pull)
        super().step(loss)
