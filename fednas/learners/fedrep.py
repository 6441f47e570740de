"""FedRep (Collins et al., 2021): one body for all, and a head for each client."""

from dataclasses import replace

from torch import nn

from fednas.errors import FedNASError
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
        if not (self.head_weights and self.body_weights):
            raise FedNASError("baseline=fedrep needs a linear head and a body. Use another model.")

    def train_round(self, visit: Visit) -> Outcome:
        self.receive(visit)
        with self.training_only(self.head_weights):
            for_head = replace(visit, feed=visit.feed.keyed("head"))
            self.fit(for_head, adapting=True, epochs=self.head_epochs)
        with self.training_only(self.body_weights):
            loss = self.fit(visit)
        return Outcome(self.dump(), None, loss)

    def personalize(self, visit: Visit) -> None:
        self.receive(visit)
        with self.training_only(self.head_weights):
            self.fit(visit, adapting=True)
