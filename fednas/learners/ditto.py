"""Ditto (Li et al., 2021) and training alone: each client keeps a model v from round to round.

A `Visit` is one client's turn in a round. It has the server's tensors as `shared`, and those that
the client kept as `personal`. The `Outcome` says what the client sends and what it keeps.
"""

import torch
from torch import Tensor, nn

from fednas.learners.supervised import Learner, Outcome, Visit
from fednas.learners.training import Training
from fednas.options import NonNegative
from fednas.tensors import Tensors


class Local(Learner):
    """The baseline in which each client trains its own model v, and sends nothing."""

    has_global_model = False
    only_personalized = True
    serves_new_clients = False

    def __init__(self, network: nn.Module, settings: Training) -> None:
        """Remember the network's initial tensors, from which every client's v starts."""
        super().__init__(network, settings)
        self.initial = Tensors.of(network.state_dict())

    def initial_shared(self) -> Tensors:
        """Return no tensors, since the server has no model."""
        return Tensors.of({})

    def initial_personal(self) -> Tensors:
        """Return the network's initial tensors, as a client's first v."""
        return self.initial

    def personalize(self, visit: Visit) -> None:
        """Load the client's v into the network, or the initial model if it has never trained."""
        self.load(self.initial if visit.personal is None else visit.personal)

    def train_round(self, visit: Visit) -> Outcome:
        """Train the client's v for one round, and keep it at the client."""
        self.personalize(visit)
        loss = self.fit(visit)
        return Outcome(visit.shared, self.dump(), loss)


class Ditto(Local):
    """FedAvg on a global model w, beside each client's steps v ← v − η(∇F(v) + λ(v − wᵗ)).

    F is the client's loss, η the learning rate, and wᵗ the global model at the round's start.
    """

    has_global_model = True

    def __init__(self, network: nn.Module, settings: Training, pull: NonNegative = 1.0) -> None:
        """Set up Ditto's client. `pull` is λ, the strength with which v is pulled towards wᵗ."""
        super().__init__(network, settings)
        self.pull = pull
        self.anchor: list[Tensor] = []  # wᵗ while v trains, and empty while w trains

    def initial_shared(self) -> Tensors:
        """Return the network's initial tensors, as the server's first global model."""
        return self.initial

    def trains_global_model(self) -> bool:
        """Tell whether the fit that is starting trains the global model w, and not v."""
        return not self.anchor

    def train_round(self, visit: Visit) -> Outcome:
        """Train the global model, which the client sends, and then its own v, which it keeps."""
        self.receive(visit)
        start_of_round = [weight.detach().clone() for weight in self.weights]
        self.anchor = []
        self.fit(visit)
        trained_global = self.dump()
        self.anchor = start_of_round
        return super().train_round(visit)._replace(shared=trained_global)

    def step(self, loss: Tensor) -> None:
        """Take the optimizer's step. While v trains, first add λ(v − wᵗ) to its gradient."""
        with torch.no_grad():
            for v, w in zip(self.weights, self.anchor, strict=False):
                if v.grad is not None:
                    v.grad.add_(v - w, alpha=self.pull)
        super().step(loss)
