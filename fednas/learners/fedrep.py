"""FedRep (Collins et al., 2021): all clients share one body, and each keeps its own head.

The head is a network's last linear layer, and the body is the rest. A `Visit` is one client's turn
in a round, with the global body, the client's own head, and its training images.
"""

from dataclasses import replace

from torch import nn

from fednas.errors import FedNASError
from fednas.learners.supervised import Learner, Outcome, Visit
from fednas.learners.training import Training
from fednas.options import Count


class FedRep(Learner):
    """A client that trains its head with the body frozen, then the body with the head frozen."""

    only_personalized = True
    always_local = ("head",)

    def __init__(self, network: nn.Module, settings: Training, head_epochs: Count = 10) -> None:
        """Set up FedRep's client, which begins each round with `head_epochs` on its head alone."""
        super().__init__(network, settings)
        self.head_epochs = head_epochs
        if not (self.head_weights and self.body_weights):
            raise FedNASError("baseline=fedrep needs a linear head and a body. Use another model.")

    def train_round(self, visit: Visit) -> Outcome:
        """Train the head and then the body. Only the body is sent, as the head is always local."""
        self.receive(visit)
        with self.training_only(self.head_weights):
            head_visit = replace(visit, feed=visit.feed.keyed("head"))
            self.fit(head_visit, adapting=True, epochs=self.head_epochs)
        with self.training_only(self.body_weights):
            loss = self.fit(visit)
        return Outcome(self.dump(), None, loss)

    def personalize(self, visit: Visit) -> None:
        """Load the global body with the client's head, and fine-tune only that head."""
        self.receive(visit)
        with self.training_only(self.head_weights):
            self.fit(visit, adapting=True)
