"""FedRep (Collins et al., 2021): one body for all, and a head for each client."""

from dataclasses import replace

from torch import nn

from fednas.errors import FedNASError
from fednas.learners import sharing
from fednas.learners.supervised import Learner, Outcome, Visit
from fednas.learners.training import Training
from fednas.options import Count


class FedRep(Learner):
    """A client trains its head with the body frozen, then the body with the head frozen."""

    only_personalized = True
    always_local = ("head",)

    def __init__(self, network: nn.Module, settings: Training, head_epochs: Count = 10) -> None:
        super().__init__(network, settings)
        self.head_epochs = head_epochs
        names = set(sharing.head(network))
        trained = [pair for pair in network.named_parameters() if pair[1].requires_grad]
        self.head = [weight for name, weight in trained if name in names]
        self.body = [weight for name, weight in trained if name not in names]
        if not (self.head and self.body):
            raise FedNASError("baseline=fedrep needs a linear head and a body. Use another model.")

    def train_round(self, visit: Visit) -> Outcome:
        self.receive(visit)
        self._fit_only(self.head, replace(visit, feed=visit.feed.keyed("head")), self.head_epochs)
        loss = self._fit_only(self.body, visit, self.settings.local_epochs)
        return Outcome(self.dump(), None, loss)

    def personalize(self, visit: Visit) -> None:
        self.receive(visit)
        self._fit_only(self.head, visit, self.settings.adapt_epochs)

    def _fit_only(self, part: list[nn.Parameter], visit: Visit, epochs: int) -> float:
        everything, self.weights = self.weights, part
        for weight in self.body if part is self.head else self.head:
            weight.requires_grad = False
        try:
            return self.fit(visit, adapting=part is self.head, epochs=epochs)
        finally:
            self.weights = everything
            for weight in everything:
                weight.requires_grad = True
